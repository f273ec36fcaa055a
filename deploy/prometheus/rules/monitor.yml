# The daemon's own health: while one of these fires, a quiet model proves nothing.
groups:
  - name: model-monitor-health
    rules:
      - alert: MonitorDown
        expr: up{job="model-monitor"} == 0 or absent(up{job="model-monitor"})
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Prometheus cannot scrape the model monitor
          description: Check that the daemon runs, and that its `listen` address can be reached from Prometheus.

      - alert: MonitorKafkaUnreachable
        expr: model_monitor_kafka_up == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The model monitor cannot reach Kafka
          description: Metrics and checks stand still until it can. The daemon's log and /-/ready give the reason.

      - alert: MonitorLagging
        # A backlog that shrinks, as after a first start, needs nobody.
        expr: |
          sum without (topic, partition) (model_monitor_kafka_lag_records) > 10000
          and
          sum without (topic, partition) (model_monitor_kafka_lag_records)
            >= sum without (topic, partition) (model_monitor_kafka_lag_records offset 5m)
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The model monitor is {{ $value | humanize }} records behind and is not catching up
          description: Metrics and alerts come late. Look at the daemon's CPU use and commit time.

      - alert: MonitorChecksStale
        # The limit has to exceed the shortest `check_every` among the models.
        expr: time() - model_monitor_last_check_timestamp_seconds > 15 * 60
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The model monitor last checked its models {{ $value | humanizeDuration }} ago
          description: No model alert starts or ends until it checks again. Look for errors in the daemon's log.

      - alert: MonitorCannotNotify
        # Attempts are at most a minute apart, so one failure leaves the range before `for` is up.
        expr: increase(model_monitor_notification_failures_total[3m]) > 0
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: The model monitor cannot notify {{ $labels.receiver }}
          description: Its notifications wait until it can. The daemon's log gives the cause.
