# Four pods learn to read handwritten digits. Delete one and the others go on.
apiVersion: shoal.dev/v1alpha1
kind: TrainingJob
metadata:
  name: digits
spec:
  workers:
    replicas: 4
    minReplicas: 2
    template:
      spec:
        containers:
          # With no image, the command runs in Shoal's own.
          - name: main
            command: [shoal, workload, classify]
            # Without the pause, the job is over before there is time to delete a pod.
            args: [--pause-ms=30]
