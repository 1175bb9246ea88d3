# Five clients learn handwritten digits, and no server sees any one's update. On a cluster, it needs a
# claim named "training" that both servers can mount.
apiVersion: shoal.dev/v1alpha1
kind: FLInstance
metadata:
  name: sites
spec:
  iterations: 20
  servers: 2
  storage:
    claimName: training
  cohort:
    size: 5
    minUpdates: 4
  evaluation:
    everyIterations: 5
  clientConfig:
    epochs: "2"
  clients:
    replicas: 5
    template:
      spec:
        containers:
          - name: main
            args: [workload, fl-client]
