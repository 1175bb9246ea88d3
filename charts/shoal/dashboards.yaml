# What the dashboards show. templates/dashboards.yaml makes Grafana's JSON of it.
#
# In a query, <name> is each chosen job's shoal_name, and <+name> its rate. A panel has one `query`,
# or `queries` by legend.
fleet:
  title: Shoal fleet
  jobsFrom: job_step
  panels:
    - {title: Jobs, query: 'sum by (phase) (<job_phase>)', legend: '{{phase}}'}
    - {title: Jobs that wait, query: 'sum by (waiting_for) (<job_waiting>)', legend: '{{waiting_for}}'}
    - {title: Pods at work, query: 'sum by (job_namespace) (<job_ready_workers>)', legend: '{{job_namespace}}'}
    - {title: Lowest goodput, unit: percentunit, query: 'bottomk(10, <job_goodput>)'}
    - {title: Most restarts, query: 'topk(10, <job_restarts_total>)'}
    - {title: Most overdue checkpoints, unit: s, query: 'topk(10, <job_checkpoint_overdue_seconds>)'}
    - title: Operators
      queries: {leading: sum(shoal_leader), running: count(shoal_leader)}
    - {title: Reconciles, unit: ops, query: 'sum by (result) (rate(shoal_reconcile_seconds_count[$__rate_interval]))', legend: '{{result}}'}
    - title: Calls to etcd, 99th percentile
      unit: s
      query: 'histogram_quantile(0.99, sum by (le, call) (rate(shoal_store_seconds_bucket[$__rate_interval])))'
      legend: '{{call}}'
    - {title: Failed calls to etcd, unit: ops, query: 'sum(rate(shoal_store_errors_total[$__rate_interval]))', legend: errors}
job:
  title: Shoal job
  jobsFrom: job_step
  panels:
    - {title: Steps a second, query: 'clamp_min(max by (job_namespace, job_name) (deriv(shoal_job_step{job_namespace=~"$namespace", job_name=~"$job"}[$__rate_interval])), 0)'}
    - {title: Step, query: <job_step>}
    - {title: Goodput, about: The share of the time that went into steps that were kept., unit: percentunit, query: <job_goodput>}
    - {title: Reported metrics, query: <job_metric>, legend: '{{job_name}} {{metric}}'}
    - title: Time in collectives
      about: A wide gap means that the others wait for the slowest rank.
      unit: percentunit
      queries: {mean: <job_collectives_share>, slowest rank: <job_slowest_rank_collectives_share>}
    - {title: Slowest rank, about: The rank that spends least time in collectives., query: <job_slowest_rank>}
    - title: Pods
      queries: {wanted: <job_replicas>, at work: <job_ready_workers>, standing by: <job_ready_standbys>}
    - title: Failures
      queries: {restarts: <job_restarts_total>, recoveries: <job_recoveries_total>, lost steps: <job_lost_steps_total>}
    - {title: Epoch, about: It rises with each change of membership., query: <job_epoch>}
    - {title: Age of the checkpoint, unit: s, query: time() - <job_checkpoint_timestamp_seconds>}
tables:
  title: Shoal embedding tables
  jobsFrom: table_rows
  panels:
    - {title: Rows, query: <table_rows>}
    - title: Size
      unit: bytes
      queries: {in memory: <table_memory_bytes>, on disk: <table_disk_bytes>}
    - title: Where rows are found
      unit: ops
      queries: {device tier: <+table_device_hits_total>, host tier: <+table_host_hits_total>, servers: <+table_misses_total>}
    - title: A lookup
      unit: s
      queries:
        in all: <+table_lookup_seconds_total> / <+table_lookups_total>
        waiting for servers: <+table_wait_seconds_total> / <+table_lookups_total>
    - title: Servers and copies
      queries: {servers: <table_servers>, fewest copies: <table_copies>, wanted copies: <table_wanted_copies>}
    - title: Shards on the move
      queries: {left: <table_moving_shards>, moved a second: <+table_moved_shards_total>}
federated:
  title: Shoal federated learning
  jobsFrom: fl_iteration
  panels:
    - {title: Iterations that have succeeded, query: <fl_iteration>}
    - {title: Failed iterations, about: Each is tried again. The status says why., query: <fl_failed_iterations_total>}
    - {title: Updates in the last iteration, query: <fl_updates>}
    - {title: Late clients, about: The status names them., query: <fl_late_clients>}
    - {title: Privacy budget spent, query: <fl_epsilon>}
    - {title: Reported metrics, query: '<job_metric> and on (job_namespace, job_name) <fl_iteration>', legend: '{{job_name}} {{metric}}'}
