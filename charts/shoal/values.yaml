# Shoal's image runs the operator and the built-in workloads, and brings the agent to every pod.
image:
  repository: shoal
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent

operator:
  # A filter in the form of RUST_LOG.
  logLevel: info,kube_runtime=warn
  resources:
    requests: {cpu: 100m, memory: 64Mi}
    limits: {memory: 512Mi}
  nodeSelector: {}
  tolerations: []

etcd:
  # Client URLs of an etcd of your own, such as http://etcd.example:2379. If empty, the chart runs
  # one member, and the settings below `prefix` apply to it.
  endpoints: []
  # What this installation's keys begin with.
  prefix: /shoal
  image: registry.k8s.io/etcd:3.6.4-0
  storage:
    size: 2Gi
    # Empty means the cluster's default class.
    className: ""
  resources:
    requests: {cpu: 100m, memory: 128Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []

dashboard:
  # A ConfigMap that Grafana's sidecar finds by these labels.
  enabled: true
  labels:
    grafana_dashboard: "1"
