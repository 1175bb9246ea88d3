# For `promtool test rules`. Each case lists every alert that is firing, so all else stays quiet.
rule_files: [../../../charts/shoal/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      # The leader changes after 40 minutes, and is gone after 90.
      - {series: 'shoal_leader{instance="a"}', values: 1x40 0x80}
      - {series: 'shoal_leader{instance="b"}', values: 0x40 1x49 stale}
      - {series: 'shoal_store_errors_total{instance="a"}', values: 0x10 1x9 2+5x15 77x90}
      - {series: 'shoal_job_phase{job_name="healthy", job_kind="TrainingJob", phase="Running"}', values: 1x120}
      - {series: 'shoal_job_step{job_name="healthy", job_kind="TrainingJob", instance="a"}', values: 1+9x40 stale}
      - {series: 'shoal_job_step{job_name="healthy", job_kind="TrainingJob", instance="b"}', values: _x41 400+9x80}
      - {series: 'shoal_job_restarts_total{job_name="healthy", instance="a"}', values: 7x20 8x19 stale}
      - {series: 'shoal_job_restarts_total{job_name="healthy", instance="b"}', values: _x41 8x80}
      - {series: 'shoal_job_checkpoint_overdue_seconds{job_name="healthy"}', values: 30x120}
      - {series: 'shoal_table_copies{job_name="healthy"}', values: 2x56 1x3 2x60}
      - {series: 'shoal_table_wanted_copies{job_name="healthy"}', values: 2x120}
      - {series: 'shoal_job_phase{job_name="stepless", job_kind="TrainingJob", phase="Running"}', values: 1x120}
      - {series: 'shoal_job_step{job_name="stepless", job_kind="TrainingJob"}', values: 0x120}
      - {series: 'shoal_job_phase{job_name="queued", phase="Running"}', values: 0x120}
      - {series: 'shoal_job_waiting{job_name="queued"}', values: 1x120}
      - {series: 'shoal_table_copies{job_name="single"}', values: 1x120}
      - {series: 'shoal_table_wanted_copies{job_name="single"}', values: 1x120}
      - {series: 'shoal_fl_failed_iterations_total{job_name="bumpy"}', values: 0+1x120}
      - {series: 'shoal_fl_iteration{job_name="bumpy"}', values: 0+1x120}
      # Two failures in a job's first minutes, which delta() would stretch to over three.
      - {series: 'shoal_job_restarts_total{job_name="young"}', values: _x59 0 2x60}
      - {series: 'shoal_fl_failed_iterations_total{job_name="young"}', values: _x59 0 2x60}
      - {series: 'shoal_fl_iteration{job_name="young"}', values: _x59 0x61}

      - {series: 'shoal_job_phase{job_name="stuck", job_kind="TrainingJob", phase="Running"}', values: 1x70 0x50}
      - {series: 'shoal_job_step{job_name="stuck", job_kind="TrainingJob"}', values: 1+9x30 271x90}
      - {series: 'shoal_job_phase{job_name="short", phase="Running"}', values: 1x70 0x50}
      - {series: 'shoal_job_waiting{job_name="short"}', values: _x40 1x30 stale}
      - {series: 'shoal_job_restarts_total{job_name="crashing"}', values: 0x50 1 2 3x70}
      - {series: 'shoal_job_checkpoint_overdue_seconds{job_name="unsaved"}', values: 0x30 60+60x40 0x50}
      - {series: 'shoal_table_copies{job_name="exposed"}', values: 2x50 1x20 2x50}
      - {series: 'shoal_table_wanted_copies{job_name="exposed"}', values: 2x120}
      - {series: 'shoal_fl_failed_iterations_total{job_name="failing"}', values: 0x20 1+1x100}
      - {series: 'shoal_fl_iteration{job_name="failing"}', values: 4x70 5x50}
    promql_expr_test:
      - expr: &firing count by (alertname, job_name) (ALERTS{alertstate="firing"})
        eval_time: 18m
        exp_samples: []
      - expr: &quiet count by (alertname) (ALERTS{alertstate="firing", alertname!="ShoalIterationsFailing"})
        eval_time: 33m
        exp_samples: [{labels: '{alertname="ShoalEtcdUnreachable"}', value: 1}]
      - expr: *quiet
        eval_time: 44m
        exp_samples: []
      - expr: *firing
        eval_time: 60m
        exp_samples:
          - {labels: '{alertname="ShoalJobStalled", job_name="stuck"}', value: 1}
          - {labels: '{alertname="ShoalJobStalled", job_name="short"}', value: 1}
          - {labels: '{alertname="ShoalJobFailingRepeatedly", job_name="crashing"}', value: 1}
          - {labels: '{alertname="ShoalCheckpointOld", job_name="unsaved"}', value: 1}
          - {labels: '{alertname="ShoalShardHasOneCopy", job_name="exposed"}', value: 1}
          - {labels: '{alertname="ShoalIterationsFailing", job_name="failing"}', value: 1}
      - expr: *firing
        eval_time: 100m
        exp_samples: [{labels: '{alertname="ShoalNoLeader"}', value: 1}]
