# A Prometheus rule file. docs/runbook.md has an entry for each alert.
# A job's series change their instance with the leader, so each rule first drops the target's labels.
# Failures are counted without delta(), which extrapolates, and so makes three of a young job's two.
groups:
  - name: shoal
    rules:
      - alert: ShoalJobStalled
        expr: |
          max by (job_namespace, job_name, job_kind) (shoal_job_phase{phase="Running"}) == 1
          and (
            changes(max by (job_namespace, job_name, job_kind) (shoal_job_step{job_kind="TrainingJob"} > 0)[10m:1m]) == 0
            or max by (job_namespace, job_name, job_kind) (shoal_job_waiting)
          )
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_namespace }}/{{ $labels.job_name }} holds its pods and makes no progress"
      - alert: ShoalJobFailingRepeatedly
        expr: |
          max by (job_namespace, job_name, job_kind) (shoal_job_restarts_total)
          - min_over_time(max by (job_namespace, job_name, job_kind) (shoal_job_restarts_total)[30m:1m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_namespace }}/{{ $labels.job_name }} has failed three times in half an hour"
      - alert: ShoalCheckpointOld
        expr: max by (job_namespace, job_name, job_kind) (shoal_job_checkpoint_overdue_seconds) > 900
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_namespace }}/{{ $labels.job_name }} is over 15 minutes late with a checkpoint"
      - alert: ShoalShardHasOneCopy
        expr: |
          max by (job_namespace, job_name, job_kind) (shoal_table_copies) == 1
          and max by (job_namespace, job_name, job_kind) (shoal_table_wanted_copies) > 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_namespace }}/{{ $labels.job_name }} has a shard with one copy left"
      - alert: ShoalIterationsFailing
        expr: |
          max by (job_namespace, job_name, job_kind) (shoal_fl_failed_iterations_total)
          - min_over_time(max by (job_namespace, job_name, job_kind) (shoal_fl_failed_iterations_total)[1h:1m]) >= 3
          and changes(max by (job_namespace, job_name, job_kind) (shoal_fl_iteration)[1h:1m]) == 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job_namespace }}/{{ $labels.job_name }} has had only failed iterations for an hour"
      - alert: ShoalNoLeader
        expr: absent(shoal_leader == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No Shoal operator leads, so no job can start or recover
      - alert: ShoalEtcdUnreachable
        expr: sum(rate(shoal_store_errors_total[2m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Shoal's operator cannot use etcd, so no job can start or recover
