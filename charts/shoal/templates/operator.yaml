{{- $name := include "shoal.name" . }}
{{- $operator := list . "operator" }}
{{- $etcd := .Values.etcd.endpoints | default (list (printf "http://%s-etcd.%s.svc:2379" $name .Release.Namespace)) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "shoal.metadata" $operator | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  # Two operators would both create pods. Healthy jobs do not notice the gap.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "shoal.selector" $operator | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "shoal.selector" $operator | nindent 8 }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8080"
    spec:
      serviceAccountName: {{ $name }}-operator
      {{- include "shoal.placement" .Values.operator | nindent 6 }}
      containers:
        - name: operator
          image: {{ include "shoal.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [shoal-operator]
          args:
            - {{ printf "--image=%s" (include "shoal.image" .) | quote }}
            - --image-pull-policy={{ .Values.image.pullPolicy }}
            - {{ printf "--etcd=%s" (join "," $etcd) | quote }}
            - {{ printf "--etcd-prefix=%s" .Values.etcd.prefix | quote }}
            - --control-address={{ $name }}-operator.{{ .Release.Namespace }}.svc:7443
            - --root-key-secret={{ $name }}-root-key
          env:
            - {name: RUST_LOG, value: {{ .Values.operator.logLevel | quote }}}
          ports:
            - {name: control, containerPort: 7443}
            - {name: metrics, containerPort: 8080}
          startupProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 1
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
          resources: {{ toJson .Values.operator.resources }}
          {{- include "shoal.restricted" . | nindent 10 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "shoal.metadata" $operator | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  # A new operator waits only one heartbeat timeout for its agents, so they must reach it at once.
  publishNotReadyAddresses: true
  selector:
    {{- include "shoal.selector" $operator | nindent 4 }}
  ports:
    - {name: control, port: 7443, targetPort: control}
    - {name: metrics, port: 8080, targetPort: metrics}
