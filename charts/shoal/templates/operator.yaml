{{- $name := include "shoal.name" . }}
{{- $operator := list . "operator" }}
{{- $metadata := include "shoal.labelled" (list . dict "operator") }}
{{- $image := include "shoal.image" (list . .Values.image) }}
{{- $etcd := .Values.etcd }}
{{- $tls := and $etcd.endpoints $etcd.tlsSecretName }}
{{- if and $etcd.tlsSecretName (not $etcd.endpoints) }}
{{- fail "etcd.tlsSecretName goes with etcd.endpoints; the bundled etcd gets its certificates from the operator" }}
{{- end }}
{{- range $etcd.endpoints }}
{{- if ne (hasPrefix "https" .) (not (empty $tls)) }}
{{- fail "https:// endpoints need etcd.tlsSecretName, a Secret with their ca.crt, and http:// ones go without" }}
{{- end }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- $metadata | nindent 2 }}
spec:
  replicas: {{ .Values.operator.replicas }}
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  selector:
    matchLabels:
      {{- include "shoal.selector" $operator | nindent 6 }}
  template:
    {{- include "shoal.pod" (list . "8080" "operator") | nindent 4 }}
      serviceAccountName: {{ $name }}-operator
      containers:
        - name: operator
          image: {{ $image | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [shoal-operator]
          args:
            - {{ printf "--image=%s" $image | quote }}
            - --image-pull-policy={{ .Values.image.pullPolicy }}
            {{- range .Values.imagePullSecrets }}
            - {{ printf "--image-pull-secrets=%s" .name | quote }}
            {{- end }}
            {{- range .Values.watchNamespaces }}
            - --namespaces={{ . }}
            {{- end }}
            {{- if $etcd.endpoints }}
            - {{ printf "--etcd=%s" (join "," $etcd.endpoints) | quote }}
            {{- else }}
            - --etcd=https://{{ $name }}-etcd.{{ .Release.Namespace }}.svc:2379
            - --etcd-secret={{ $name }}-etcd-tls
            - --etcd-hosts={{ $name }}-etcd.{{ .Release.Namespace }}.svc,*.{{ $name }}-etcd-peers.{{ .Release.Namespace }}.svc
            - --etcd-renew-seconds={{ int $etcd.renewSeconds }}
            {{- end }}
            {{- if $tls }}
            - --etcd-tls=/etcd-tls
            {{- end }}
            - {{ printf "--etcd-prefix=%s" $etcd.prefix | quote }}
            - --control-address={{ $name }}-operator.{{ .Release.Namespace }}.svc:7443
            - --root-key-secret={{ $name }}-root-key
            - --lease={{ $name }}-operator
            - --lease-seconds={{ int .Values.operator.leaseSeconds }}
            {{- if eq .Values.operator.logFormat "json" }}
            - --log-json
            {{- end }}
          env:
            - {name: RUST_LOG, value: {{ .Values.operator.logLevel | quote }}}
            - {name: POD_NAME, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: metadata.name}}}
          ports:
            - {name: control, containerPort: 7443}
            - {name: metrics, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 1
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 10
          resources: {{ toJson .Values.operator.resources }}
          {{- include "shoal.restricted" . | nindent 10 }}
      {{- with $tls }}
          volumeMounts:
            - {name: etcd-tls, mountPath: /etcd-tls, readOnly: true}
      volumes:
        - {name: etcd-tls, secret: {secretName: {{ . | quote }}}}
      {{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- $metadata | nindent 2 }}
spec:
  # A new leader waits only one heartbeat timeout for its agents, so they must reach it at once.
  publishNotReadyAddresses: true
  selector:
    {{- include "shoal.selector" $operator | nindent 4 }}
    shoal.dev/leader: {{ $name }}-operator
  ports:
    - {name: control, port: 7443, targetPort: control}
    - {name: metrics, port: 8080, targetPort: metrics}
{{ include "shoal.budget" $operator }}
