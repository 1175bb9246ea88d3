{{- if not .Values.etcd.endpoints }}
{{- $name := printf "%s-etcd" (include "shoal.name" .) }}
{{- $etcd := list . "etcd" }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "shoal.metadata" $etcd | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  replicas: 1
  serviceName: {{ $name }}
  selector:
    matchLabels:
      {{- include "shoal.selector" $etcd | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "shoal.selector" $etcd | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsUser: 65532, runAsGroup: 65532, fsGroup: 65532}
      {{- include "shoal.placement" .Values.etcd | nindent 6 }}
      containers:
        - name: etcd
          image: {{ .Values.etcd.image | quote }}
          command:
            - etcd
            - --data-dir=/data/etcd
            - --listen-client-urls=http://0.0.0.0:2379
            - --advertise-client-urls=http://{{ $name }}.{{ .Release.Namespace }}.svc:2379
            - --listen-peer-urls=http://127.0.0.1:2380
            - --auto-compaction-retention=10m
          ports:
            - {name: client, containerPort: 2379}
          readinessProbe:
            httpGet: {path: /health, port: client}
            periodSeconds: 2
            timeoutSeconds: 5
          volumeMounts:
            - {name: data, mountPath: /data}
          resources: {{ toJson .Values.etcd.resources }}
          {{- include "shoal.restricted" . | nindent 10 }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.etcd.storage.className }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.etcd.storage.size | quote }}}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "shoal.metadata" $etcd | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  # There is no other member to send the operator to.
  publishNotReadyAddresses: true
  selector:
    {{- include "shoal.selector" $etcd | nindent 4 }}
  ports:
    - {name: client, port: 2379, targetPort: client}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "shoal.metadata" $etcd | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  podSelector:
    matchLabels:
      {{- include "shoal.selector" $etcd | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "shoal.selector" (list . "operator") | nindent 14 }}
      ports:
        - {port: client}
{{- end }}
