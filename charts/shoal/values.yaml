# Shoal's image runs the operator and the built-in workloads, and brings the agent to every pod.
image:
  registry: ""
  repository: shoal
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent

# Such as [{name: regcred}]. Jobs' pods get them too, for the agent, so each job's namespace needs
# Secrets of these names. A pod that lists any gets none from its service account.
imagePullSecrets: []

# The namespaces to serve, which must exist. The operator then has no rights in any other but its own.
# Empty means all.
watchNamespaces: []

operator:
  # One leads, and the others stand by.
  replicas: 2
  # How long a leader that has died keeps the others waiting.
  leaseSeconds: 15
  # A filter in the form of RUST_LOG.
  logLevel: info,kube_runtime=warn
  # text or json.
  logFormat: text
  resources:
    requests: {cpu: 100m, memory: 64Mi}
    limits: {memory: 2Gi}
  nodeSelector: {}
  tolerations: []
  # Empty means that replicas prefer different nodes.
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}

etcd:
  # Client URLs of an etcd of your own, such as https://etcd.example:2379. If empty, the chart runs
  # one, and the settings below `prefix` apply to it.
  endpoints: []
  # For those: a Secret with ca.crt and, if etcd asks for them, tls.crt and tls.key.
  tlsSecretName: ""
  # What this installation's keys begin with.
  prefix: /shoal
  # 1 or 3. A change starts an empty etcd, which running jobs fill again.
  replicas: 1
  image:
    registry: registry.k8s.io
    repository: etcd
    tag: 3.6.4-0
  # How often its certificate is replaced. Each is good for two more such periods.
  renewSeconds: 2592000
  storage:
    size: 2Gi
    # Empty means the cluster's default class.
    className: ""
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  priorityClassName: ""
  podAnnotations: {}

rbac:
  # Whether Kubernetes' view, edit and admin roles take in Shoal's viewer and editor.
  aggregate: true

# The first two need the Prometheus operator's CRDs. Each is found by its labels.
podMonitor:
  enabled: false
  labels: {}
  interval: 15s
alerts:
  enabled: false
  labels: {}
  # Where your copy of docs/runbook.md is.
  runbookUrl: docs/runbook.md
dashboard:
  # A ConfigMap for Grafana's sidecar.
  enabled: true
  labels:
    grafana_dashboard: "1"
