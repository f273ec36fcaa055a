# Alerts on the daemon's own health. While one of them fires, model alerts may be missing.
# A cluster's workers are the targets that have `cluster_evaluator`. They must differ in no label but `instance`.
groups:
  - name: model-monitor-health
    rules:
      - alert: MonitorDown
        expr: |
          (up{job="model-monitor"} == 0 unless on (job) model_monitor_cluster_evaluator)
          or absent(up{job="model-monitor"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Prometheus cannot scrape the model monitor
          description: Check that the daemon runs, and that its `listen` address can be reached from Prometheus.
          runbook: docs/runbook.md#monitordown

      - alert: MonitorKafkaUnreachable
        expr: |
          model_monitor_kafka_up == 0
          unless on (job) (model_monitor_kafka_up == 1 and model_monitor_cluster_evaluator)
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The model monitor cannot reach Kafka
          description: Metrics and checks are paused. The daemon's log and /-/ready give the cause.
          runbook: docs/runbook.md#monitorkafkaunreachable

      # The total lag of a single daemon, or of a whole cluster, whose partitions move between the workers.
      - record: monitor:kafka_lag_records:sum
        expr: |
          sum without (topic, partition) (
            (model_monitor_kafka_lag_records unless on (job, instance) model_monitor_cluster_evaluator)
            or max without (instance) (
              model_monitor_kafka_lag_records and on (job, instance) model_monitor_cluster_evaluator
            )
          )

      - alert: MonitorLagging
        # A backlog that shrinks, as after a first start, raises no alert.
        expr: |
          monitor:kafka_lag_records:sum > 10000
          and monitor:kafka_lag_records:sum >= monitor:kafka_lag_records:sum offset 5m
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The model monitor is {{ $value | humanize }} records behind and is not catching up
          description: Metrics and alerts are delayed. Check the daemon's CPU use and commit time.
          runbook: docs/runbook.md#monitorlagging

      - alert: MonitorChecksStale
        # The limit has to exceed the shortest `check_every` among the models. Before any check, the start time is used.
        # A worker is judged once it has been the evaluator for that long.
        expr: |
          time() - (model_monitor_last_check_timestamp_seconds or model_monitor_process_start_time_seconds) > 15 * 60
          unless min_over_time(model_monitor_cluster_evaluator[15m]) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The model monitor last checked its models {{ $value | humanizeDuration }} ago
          description: No model alert can fire or resolve until checks resume. Look for errors in the daemon's log.
          runbook: docs/runbook.md#monitorchecksstale

      - alert: MonitorCannotNotify
        # Attempts are at most a minute apart, so one failure leaves the range before `for` is up.
        expr: |
          max without (instance) (increase(model_monitor_notification_failures_total{receiver!="grafana:annotations"}[3m]))
          > 0
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: The model monitor cannot notify {{ $labels.receiver }}
          description: Notifications for this receiver are queued and retried. The daemon's log gives the cause.
          runbook: docs/runbook.md#monitorcannotnotify

      - alert: MonitorNotificationRefused
        expr: max without (instance) (increase(model_monitor_notifications_refused_total[1h])) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.receiver }} refused a notification of the model monitor"
          description: The notification will not be retried. The daemon's log identifies it and gives the cause.
          runbook: docs/runbook.md#monitornotificationrefused

      - alert: MonitorCannotAnnotate
        expr: |
          max without (instance) (increase(model_monitor_notification_failures_total{receiver="grafana:annotations"}[3m]))
          > 0
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: The model monitor cannot write annotations to Grafana
          description: The annotations are queued and retried. The daemon's log gives the cause.
          runbook: docs/runbook.md#monitorcannotannotate

      - alert: MonitorCannotCommit
        # The daemon retries every few seconds.
        expr: increase(model_monitor_failed_commits_total[2m]) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The model monitor cannot write its state
          description: The daemon accepts no events until it can write. Check its disk. /-/ready gives the cause.
          runbook: docs/runbook.md#monitorcannotcommit

      - alert: MonitorCheckFailing
        expr: max without (instance) (increase(model_monitor_check_failures_total[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: The check "{{ $labels.check }}" of {{ $labels.model }} is failing
          description: This check's alerts cannot fire or resolve. The daemon's log has the traceback.
          runbook: docs/runbook.md#monitorcheckfailing

      - alert: MonitorRefusesKServeEvents
        expr: sum without (code) (increase(model_monitor_kserve_refusals_total[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: The model monitor has refused events from KServe's logger
          description: The logger does not retry, so these events are permanently missing from the metrics.
          runbook: docs/runbook.md#monitorrefuseskserveevents

      - alert: MonitorClockJumped
        expr: abs(model_monitor_system_clock_offset_seconds) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The system clock of the model monitor has jumped by {{ $value | humanizeDuration }}
          description: The daemon ignores the jump. Correct the system clock, or restart the daemon if the new time is right.
          runbook: docs/runbook.md#monitorclockjumped

  - name: model-monitor-cluster
    rules:
      - alert: MonitorNoEvaluator
        # A takeover lasts `cluster.session_timeout`, plus the time to load the state.
        expr: max without (instance) (model_monitor_cluster_evaluator) == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: No worker of the model monitor is the evaluator
          description: No checks run and no notifications are sent. The workers' /-/ready and logs give the cause.
          runbook: docs/runbook.md#monitornoevaluator

      - alert: MonitorShardUnowned
        expr: |
          max without (instance) (model_monitor_cluster_shards)
          - (
            count without (shard) (max without (instance) (model_monitor_shard_events_total))
            or 0 * max without (instance) (model_monitor_cluster_shards)
          ) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The model monitor has no worker for {{ $value }} of its shards
          description: Metrics and checks are paused until every shard has a worker. The workers' /-/ready and logs give the cause.
          runbook: docs/runbook.md#monitorshardunowned

      - alert: MonitorWorkerOut
        expr: |
          (up == 0 and on (job) model_monitor_cluster_evaluator)
          or (model_monitor_kafka_up == 0 and on (job) (model_monitor_kafka_up == 1 and model_monitor_cluster_evaluator))
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A worker of the model monitor is down or cannot read Kafka
          description: The other workers have taken over its work. This worker's /-/ready and log give the cause.
          runbook: docs/runbook.md#monitorworkerout

  # The long range is too costly to read at each scrape.
  - name: model-monitor-losses
    interval: 1m
    rules:
      # A cluster's count is in its state, and so appears on each evaluator in turn.
      - record: monitor:kafka_lost_records:max
        expr: |
          (model_monitor_kafka_lost_records_total unless on (job, instance) model_monitor_cluster_evaluator)
          or max without (instance) (
            model_monitor_kafka_lost_records_total and on (job, instance) model_monitor_cluster_evaluator
          )

      - alert: MonitorLostRecords
        # Records are mostly lost while the daemon is down, and `increase` would need a sample from just before.
        expr: |
          monitor:kafka_lost_records:max
          - (
            last_over_time(monitor:kafka_lost_records:max[15d] offset 1h)
            or min_over_time(monitor:kafka_lost_records:max[1h])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: Kafka deleted {{ $value | humanize }} records before the model monitor read them
          description: These records are permanently missing from the metrics. Increase the topics' retention.
          runbook: docs/runbook.md#monitorlostrecords
