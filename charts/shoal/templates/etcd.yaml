{{- if not .Values.etcd.endpoints }}
{{- $name := printf "%s-etcd" (include "shoal.name" .) }}
{{- $etcd := list . "etcd" }}
{{- $metadata := include "shoal.labelled" (list . dict "etcd") }}
{{- $count := int .Values.etcd.replicas }}
{{- $peers := printf "%s-peers.%s.svc:2380" $name .Release.Namespace }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- $metadata | nindent 2 }}
spec:
  replicas: {{ $count }}
  serviceName: {{ $name }}-peers
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "shoal.selector" $etcd | nindent 6 }}
  template:
    {{- include "shoal.pod" (list . "2381" "etcd") | nindent 4 }}
      automountServiceAccountToken: false
      securityContext: {runAsUser: 65532, runAsGroup: 65532, fsGroup: 65532, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: etcd
          image: {{ include "shoal.image" (list . .Values.etcd.image) | quote }}
          command:
            - etcd
            - --name=$(POD_NAME)
            - --data-dir=/data/of-{{ $count }}
            # A record may have 1.5 MiB, and nothing reads old ones. By default etcd would keep thousands,
            # in its memory and in its log on disk.
            - --auto-compaction-retention=1m
            - --snapshot-count=100
            - --listen-client-urls=https://0.0.0.0:2379
            - --advertise-client-urls=https://{{ $name }}.{{ .Release.Namespace }}.svc:2379
            - --listen-metrics-urls=http://0.0.0.0:2381
            {{- range list "" "peer-" }}
            - --{{ . }}client-cert-auth
            - --{{ . }}trusted-ca-file=/tls/ca.crt
            - --{{ . }}cert-file=/tls/tls.crt
            - --{{ . }}key-file=/tls/tls.key
            {{- end }}
            {{- if eq $count 1 }}
            - --listen-peer-urls=https://127.0.0.1:2380
            - --initial-advertise-peer-urls=https://127.0.0.1:2380
            - --initial-cluster=$(POD_NAME)=https://127.0.0.1:2380
            {{- else }}
            {{- $members := list }}
            {{- range until $count }}
            {{- $members = append $members (printf "%s-%d=https://%s-%d.%s" $name . $name . $peers) }}
            {{- end }}
            - --listen-peer-urls=https://0.0.0.0:2380
            - --initial-advertise-peer-urls=https://$(POD_NAME).{{ $peers }}
            - --initial-cluster={{ join "," $members }}
            {{- end }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {apiVersion: v1, fieldPath: metadata.name}}}
            # Not a flag, since an etcd older than 3.6 would refuse that.
            - {name: ETCD_SNAPSHOT_CATCHUP_ENTRIES, value: "100"}
            # A peer's certificate is proof enough. A new pod's address has no reverse name yet.
            - {name: ETCD_EXPERIMENTAL_PEER_SKIP_CLIENT_SAN_VERIFICATION, value: "true"}
          ports:
            - {name: client, containerPort: 2379}
            - {name: peer, containerPort: 2380}
            - {name: health, containerPort: 2381}
          readinessProbe:
            # A member that is full stays in the Service, to tell the operator so.
            httpGet: {path: "/health?exclude=NOSPACE", port: health}
            periodSeconds: 2
            timeoutSeconds: 5
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: tls, mountPath: /tls, readOnly: true}
          resources: {{ toJson .Values.etcd.resources }}
          {{- include "shoal.restricted" . | nindent 10 }}
      volumes:
        # The operator writes it, and etcd reads the certificate afresh for each connection.
        - {name: tls, secret: {secretName: {{ $name }}-tls}}
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: data}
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
  {{- $metadata | nindent 2 }}
spec:
  # With one member, there is no other to send the operator to.
  publishNotReadyAddresses: {{ eq $count 1 }}
  selector:
    {{- include "shoal.selector" $etcd | nindent 4 }}
  ports:
    - {name: client, port: 2379, targetPort: client}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "shoal.labelled" (list . dict "etcd-peers") | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    {{- include "shoal.selector" $etcd | nindent 4 }}
  ports:
    - {name: peer, port: 2380, targetPort: peer}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- $metadata | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "shoal.selector" $etcd | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- range $from, $port := dict "operator" "client" "etcd" "peer" }}
    - from:
        - podSelector:
            matchLabels:
              {{- include "shoal.selector" (list $ $from) | nindent 14 }}
      ports:
        - {protocol: TCP, port: {{ $port }}}
    {{- end }}
    # It serves only health and metrics.
    - ports:
        - {protocol: TCP, port: health}
{{ include "shoal.budget" $etcd }}
{{- end }}
