{{/* Short enough for the suffixes that a StatefulSet adds. */}}
{{- define "shoal.name" -}}
{{- $name := ternary .Release.Name (printf "%s-shoal" .Release.Name) (contains "shoal" .Release.Name) -}}
{{- $name | trunc 44 | trimSuffix "-" -}}
{{- end }}

{{/* Takes (list $ IMAGE). */}}
{{- define "shoal.image" -}}
{{- $root := first . }}{{ $image := last . -}}
{{- $registry := $image.registry | trimSuffix "/" -}}
{{- $tag := $image.tag | default $root.Chart.AppVersion | toJson | trimAll "\"" -}}
{{- printf "%s:%s" (list $registry $image.repository | compact | join "/") $tag -}}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "shoal.selector" -}}
app.kubernetes.io/name: shoal
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* The name and labels of a component's objects. Takes (list $ COMPONENT). */}}
{{- define "shoal.metadata" -}}
{{- $root := first . -}}
name: {{ include "shoal.name" $root }}-{{ last . }}
labels:
  {{- include "shoal.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{/* Like shoal.metadata, in the release's namespace. Takes (list $ LABELS COMPONENT). */}}
{{- define "shoal.labelled" -}}
{{ include "shoal.metadata" . }}
  {{- range $label, $value := index . 1 }}
  {{ $label | quote }}: {{ $value | quote }}
  {{- end }}
namespace: {{ (first .).Release.Namespace | quote }}
{{- end }}

{{/* A pod template, up to what its component adds to the spec. Takes (list $ METRICS_PORT COMPONENT). */}}
{{- define "shoal.pod" -}}
{{- $values := get (first .).Values (last .) -}}
{{- $annotations := dict "prometheus.io/scrape" "true" "prometheus.io/port" (index . 1) "linkerd.io/inject" "disabled" -}}
metadata:
  labels:
    {{- include "shoal.selector" . | nindent 4 }}
    sidecar.istio.io/inject: "false"
    istio.io/dataplane-mode: none
  annotations: {{ merge (deepCopy $values.podAnnotations) $annotations | toJson }}
spec:
  enableServiceLinks: false
  {{- range $field, $value := set (pick $values "nodeSelector" "tolerations" "priorityClassName" "affinity") "imagePullSecrets" (first .).Values.imagePullSecrets }}
  {{- if $value }}
  {{ $field }}: {{ toJson $value }}
  {{- end }}
  {{- end }}
  {{- if not $values.affinity }}
  affinity:
    podAntiAffinity:
      preferredDuringSchedulingIgnoredDuringExecution:
        - weight: 100
          podAffinityTerm:
            topologyKey: kubernetes.io/hostname
            labelSelector:
              matchLabels:
                {{- include "shoal.selector" . | nindent 16 }}
  {{- end }}
{{- end }}

{{/* Takes (list $ COMPONENT). */}}
{{- define "shoal.budget" -}}
{{- if gt (int (get (first .).Values (last .)).replicas) 1 -}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "shoal.labelled" (list (first .) dict (last .)) | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "shoal.selector" . | nindent 6 }}
{{- end }}
{{- end }}

{{- define "shoal.restricted" -}}
securityContext:
  runAsNonRoot: true
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}
