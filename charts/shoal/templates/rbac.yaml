{{- $name := include "shoal.name" . }}
{{- $metadata := include "shoal.labelled" (list . dict "operator") }}
{{- $account := dict "kind" "ServiceAccount" "name" (printf "%s-operator" $name) "namespace" .Release.Namespace | toJson }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- $metadata | nindent 2 }}
---
# What the operator may do in its own namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- $metadata | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $name }}-root-key], verbs: [get]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ $name }}-etcd-tls], verbs: [patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, patch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $name }}-operator], verbs: [get, update]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-operator}
subjects: [{{ $account }}]
---
# What it may do in the namespaces that it serves.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "shoal.metadata" (list . "jobs") | nindent 2 }}
rules:
  # It deletes only for ttlSecondsAfterFinished.
  - {apiGroups: [shoal.dev], resources: [trainingjobs, flinstances], verbs: [list, watch, delete]}
  - {apiGroups: [shoal.dev], resources: [trainingjobs/status, flinstances/status], verbs: [update, patch]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, create, patch, delete]}
  - {apiGroups: [""], resources: [services], verbs: [create, patch]}
  # Each job's key is derived, so the operator never reads a job's Secret.
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [networking.k8s.io], resources: [networkpolicies], verbs: [create, patch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [create, patch, delete]}
  - {apiGroups: [scheduling.volcano.sh, scheduling.x-k8s.io], resources: [podgroups], verbs: [create, patch]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create, patch]}
{{- range $namespace := .Values.watchNamespaces | default (list "") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ if not $namespace }}Cluster{{ end }}RoleBinding
metadata:
  {{- include "shoal.metadata" (list $ "jobs") | nindent 2 }}
  {{- with $namespace }}
  namespace: {{ . | quote }}
  {{- end }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}-jobs}
subjects: [{{ $account }}]
{{- end }}
