# Two workers learn made-up ratings, in tables on two servers. On a cluster, it needs a claim named
# "training" that all the pods can mount.
apiVersion: shoal.dev/v1alpha1
kind: TrainingJob
metadata:
  name: ratings
spec:
  workers:
    replicas: 2
    minReplicas: 1
    template:
      spec:
        containers:
          - name: main
            args: [workload, recommend, --cache-rows=200, --pause-ms=20]
  embedding:
    servers: 2
  storage:
    claimName: training
