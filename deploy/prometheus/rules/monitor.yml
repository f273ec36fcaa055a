# The daemon's own health: while one of these fires, a quiet model proves nothing.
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
          description: Metrics and checks stand still until it can. The daemon's log and /-/ready give the reason.
          runbook: docs/runbook.md#monitorkafkaunreachable

      # Of a single daemon, or of a whole cluster, whose partitions move between the workers.
      - record: monitor:kafka_lag_records:sum
        expr: |
          sum without (topic, partition) (
            (model_monitor_kafka_lag_records unless on (job, instance) model_monitor_cluster_evaluator)
            or max without (instance) (
              model_monitor_kafka_lag_records and on (job, instance) model_monitor_cluster_evaluator
            )
          )

      - alert: MonitorLagging
        # A backlog that shrinks, as after a first start, needs nobody.
        expr: |
          monitor:kafka_lag_records:sum > 10000
          and monitor:kafka_lag_records:sum >= monitor:kafka_lag_records:sum offset 5m
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The model monitor is {{ $value | humanize }} records behind and is not catching up
          description: Metrics and alerts come late. Look at the daemon's CPU use and commit time.
          runbook: docs/runbook.md#monitorlagging

      - alert: MonitorChecksStale
        # The limit has to exceed the shortest `check_every` among the models. A start stands in for a first check.
        # A worker is judged once it has been the evaluator for that long.
        expr: |
          time() - (model_monitor_last_check_timestamp_seconds or model_monitor_process_start_time_seconds) > 15 * 60
          unless min_over_time(model_monitor_cluster_evaluator[15m]) == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The model monitor last checked its models {{ $value | humanizeDuration }} ago
          description: No model alert starts or ends until it checks again. Look for errors in the daemon's log.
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
          description: Its notifications wait until it can. The daemon's log gives the cause.
          runbook: docs/runbook.md#monitorcannotnotify

      - alert: MonitorNotificationRefused
        expr: max without (instance) (increase(model_monitor_notifications_refused_total[1h])) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.receiver }} refused a notification of the model monitor"
          description: That notification is not sent again. The daemon's log names it and gives the cause.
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
          description: They wait until it can. The daemon's log gives the cause.
          runbook: docs/runbook.md#monitorcannotannotate

      - alert: MonitorCannotCommit
        # It tries again every few seconds.
        expr: increase(model_monitor_failed_commits_total[2m]) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: The model monitor cannot write its state
          description: It takes no events until it can. Look at its disk; /-/ready gives the cause.
          runbook: docs/runbook.md#monitorcannotcommit

      - alert: MonitorCheckFailing
        expr: max without (instance) (increase(model_monitor_check_failures_total[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: The check "{{ $labels.check }}" of {{ $labels.model }} is failing
          description: Its alerts neither start nor end. The daemon's log has the traceback.
          runbook: docs/runbook.md#monitorcheckfailing

      - alert: MonitorRefusesKServeEvents
        expr: sum without (code) (increase(model_monitor_kserve_refusals_total[15m])) > 0
        labels:
          severity: warning
        annotations:
          summary: The model monitor has refused events of KServe's logger
          description: The logger does not send them again, so the metrics lack them for good.
          runbook: docs/runbook.md#monitorrefuseskserveevents

      - alert: MonitorClockJumped
        expr: abs(model_monitor_system_clock_offset_seconds) > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The system clock of the model monitor has jumped by {{ $value | humanizeDuration }}
          description: The daemon keeps its own time. Set the clock right, or restart the daemon if it is right now.
          runbook: docs/runbook.md#monitorclockjumped

  - name: model-monitor-cluster
    rules:
      - alert: MonitorNoEvaluator
        # A takeover is `cluster.session_timeout` and the loading of the state.
        expr: max without (instance) (model_monitor_cluster_evaluator) == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: No worker of the model monitor is the evaluator
          description: Nothing is checked or notified. The workers' /-/ready and logs give the cause.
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
          summary: No worker has {{ $value }} of the model monitor's shards
          description: Metrics and checks wait for every shard. The workers' /-/ready and logs give the cause.
          runbook: docs/runbook.md#monitorshardunowned

      - alert: MonitorWorkerOut
        expr: |
          (up == 0 and on (job) model_monitor_cluster_evaluator)
          or (model_monitor_kafka_up == 0 and on (job) (model_monitor_kafka_up == 1 and model_monitor_cluster_evaluator))
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A worker of the model monitor is down or reads nothing
          description: The others have its work. Its /-/ready and log give the cause.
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
          description: The metrics of that time lack them for good. Raise the topics' retention.
          runbook: docs/runbook.md#monitorlostrecords
