rule_files: [../rules/monitor.yml]
evaluation_interval: 1m

tests:
  - name: a restart passes, an outage fires
    interval: 1m
    input_series:
      - {series: 'up{job="model-monitor"}', values: 1 0 1 0 0 0}
    alert_rule_test:
      - {alertname: MonitorDown, eval_time: 1m}
      - {alertname: MonitorDown, eval_time: 4m}
      - alertname: MonitorDown
        eval_time: 5m
        exp_alerts: &down
          - exp_labels: {job: model-monitor, severity: critical}
            exp_annotations:
              summary: Prometheus cannot scrape the model monitor
              description: Check that the daemon runs, and that its `listen` address can be reached from Prometheus.
              runbook: docs/runbook.md#monitordown

  - name: a daemon that is no longer a target is down too
    interval: 1m
    input_series:
      - {series: 'up{job="model-monitor"}', values: 1 stale}
    alert_rule_test:
      - {alertname: MonitorDown, eval_time: 3m, exp_alerts: *down}

  - name: Kafka has to stay away for two minutes
    interval: 1m
    input_series:
      - {series: model_monitor_kafka_up, values: 1 0 1 0 0 0}
    alert_rule_test:
      - {alertname: MonitorKafkaUnreachable, eval_time: 4m}
      - alertname: MonitorKafkaUnreachable
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: The model monitor cannot reach Kafka
              description: Metrics and checks are paused. The daemon's log and /-/ready give the cause.
              runbook: docs/runbook.md#monitorkafkaunreachable

  - name: lag adds up over partitions, and fires only if it is large and not shrinking
    interval: 1m
    input_series:
      - {series: 'model_monitor_kafka_lag_records{instance="stuck", topic="a", partition="0"}', values: 6000+0x20}
      - {series: 'model_monitor_kafka_lag_records{instance="stuck", topic="b", partition="1"}', values: 6000+100x20}
      - {series: 'model_monitor_kafka_lag_records{instance="gaining", topic="a", partition="0"}', values: 90000-900x20}
      - {series: 'model_monitor_kafka_lag_records{instance="small", topic="a", partition="0"}', values: 10+10x20}
    alert_rule_test:
      - {alertname: MonitorLagging, eval_time: 14m}
      - alertname: MonitorLagging
        eval_time: 20m
        exp_alerts:
          - exp_labels: {instance: stuck, severity: warning}
            exp_annotations:
              summary: The model monitor is 14k records behind and is not catching up
              description: Metrics and alerts are delayed. Check the daemon's CPU use and commit time.
              runbook: docs/runbook.md#monitorlagging

  - name: checks that stop are noticed
    interval: 1m
    input_series:
      - {series: 'model_monitor_last_check_timestamp_seconds{instance="stopped"}', values: 60+0x30}
      - {series: 'model_monitor_last_check_timestamp_seconds{instance="running"}', values: 0+60x30}
    alert_rule_test:
      - {alertname: MonitorChecksStale, eval_time: 20m}
      - alertname: MonitorChecksStale
        eval_time: 26m
        exp_alerts:
          - exp_labels: {instance: stopped, severity: warning}
            exp_annotations:
              summary: The model monitor last checked its models 25m 0s ago
              description: No model alert can fire or resolve until checks resume. Look for errors in the daemon's log.
              runbook: docs/runbook.md#monitorchecksstale

  - name: a receiver that keeps failing fires, and one that failed once does not
    interval: 1m
    input_series:
      - series: model_monitor_notification_failures_total{receiver="pager"}
        values: 0+1x15 15x10
      - series: model_monitor_notification_failures_total{receiver="chat"}
        values: 0 1x25
    alert_rule_test:
      - alertname: MonitorCannotNotify
        eval_time: 12m
        exp_alerts:
          - exp_labels: {receiver: pager, severity: critical}
            exp_annotations:
              summary: The model monitor cannot notify pager
              description: Notifications for this receiver are queued and retried. The daemon's log gives the cause.
              runbook: docs/runbook.md#monitorcannotnotify
      - {alertname: MonitorCannotNotify, eval_time: 20m}

  - name: a daemon that has never checked is stale too
    interval: 1m
    input_series:
      - {series: 'model_monitor_process_start_time_seconds{instance="stuck"}', values: 60+0x30}
      - {series: 'model_monitor_process_start_time_seconds{instance="running"}', values: 60+0x30}
      - {series: 'model_monitor_last_check_timestamp_seconds{instance="running"}', values: 0+60x30}
    alert_rule_test:
      - alertname: MonitorChecksStale
        eval_time: 26m
        exp_alerts:
          - exp_labels: {instance: stuck, severity: warning}
            exp_annotations:
              summary: The model monitor last checked its models 25m 0s ago
              description: No model alert can fire or resolve until checks resume. Look for errors in the daemon's log.
              runbook: docs/runbook.md#monitorchecksstale

  - name: a single refused notification is told for an hour
    interval: 1m
    input_series:
      - {series: 'model_monitor_notifications_refused_total{receiver="pager"}', values: 0x4 1x80}
      - {series: 'model_monitor_notifications_refused_total{receiver="chat"}', values: 0x85}
    alert_rule_test:
      - alertname: MonitorNotificationRefused
        eval_time: 6m
        exp_alerts:
          - exp_labels: {receiver: pager, severity: warning}
            exp_annotations:
              summary: pager refused a notification of the model monitor
              description: The notification will not be retried. The daemon's log identifies it and gives the cause.
              runbook: docs/runbook.md#monitornotificationrefused
      - {alertname: MonitorNotificationRefused, eval_time: 70m}

  - name: a Grafana that is down is a warning, and pages nobody
    interval: 1m
    input_series:
      - {series: 'model_monitor_notification_failures_total{receiver="grafana:annotations"}', values: 0+1x40}
    alert_rule_test:
      - {alertname: MonitorCannotAnnotate, eval_time: 25m}
      - {alertname: MonitorCannotNotify, eval_time: 35m}
      - alertname: MonitorCannotAnnotate
        eval_time: 35m
        exp_alerts:
          - exp_labels: {receiver: "grafana:annotations", severity: warning}
            exp_annotations:
              summary: The model monitor cannot write annotations to Grafana
              description: The annotations are queued and retried. The daemon's log gives the cause.
              runbook: docs/runbook.md#monitorcannotannotate

  - name: commits have to keep failing
    interval: 30s
    input_series:
      - {series: 'model_monitor_failed_commits_total{instance="full"}', values: 0+15x20 300x10}
      - {series: 'model_monitor_failed_commits_total{instance="once"}', values: 0 0 0 1x27}
    alert_rule_test:
      - alertname: MonitorCannotCommit
        eval_time: 7m
        exp_alerts:
          - exp_labels: {instance: full, severity: critical}
            exp_annotations:
              summary: The model monitor cannot write its state
              description: The daemon accepts no events until it can write. Check its disk. /-/ready gives the cause.
              runbook: docs/runbook.md#monitorcannotcommit
      - {alertname: MonitorCannotCommit, eval_time: 14m}

  - name: a check that fails is told until it has worked for a while
    interval: 1m
    input_series:
      - {series: 'model_monitor_check_failures_total{model="m", check="drift"}', values: 1+1x5 6x30}
    alert_rule_test:
      - alertname: MonitorCheckFailing
        eval_time: 3m
        exp_alerts:
          - exp_labels: {model: m, check: drift, severity: warning}
            exp_annotations:
              summary: The check "drift" of m is failing
              description: This check's alerts cannot fire or resolve. The daemon's log has the traceback.
              runbook: docs/runbook.md#monitorcheckfailing
      - {alertname: MonitorCheckFailing, eval_time: 25m}

  - name: a jump of the clock has to last
    interval: 1m
    input_series:
      - {series: 'model_monitor_system_clock_offset_seconds{instance="back"}', values: 0 -7200x8 0x5}
      - {series: 'model_monitor_system_clock_offset_seconds{instance="brief"}', values: 0x4 7200x2 0x6}
    alert_rule_test:
      - alertname: MonitorClockJumped
        eval_time: 7m
        exp_alerts:
          - exp_labels: {instance: back, severity: warning}
            exp_annotations:
              summary: The system clock of the model monitor has jumped by 2h 0m 0s
              description: The daemon ignores the jump. Correct the system clock, or restart the daemon if the new time is right.
              runbook: docs/runbook.md#monitorclockjumped
      - {alertname: MonitorClockJumped, eval_time: 12m}

  - name: a loss is told for an hour, even after a long outage, and an old one is not
    interval: 10m
    input_series:
      - {series: 'model_monitor_kafka_lost_records_total{instance="back"}', values: 5 5 _x16 25x12}
      - {series: 'model_monitor_kafka_lost_records_total{instance="new"}', values: _x17 0 20x12}
      - {series: 'model_monitor_kafka_lost_records_total{instance="long ago"}', values: 5 5 _x16 5x12}
    alert_rule_test:
      - alertname: MonitorLostRecords
        eval_time: 3h
        exp_alerts:
          - exp_labels: {instance: back, severity: warning}
            exp_annotations: &lost
              summary: Kafka deleted 20 records before the model monitor read them
              description: These records are permanently missing from the metrics. Increase the topics' retention.
              runbook: docs/runbook.md#monitorlostrecords
          - {exp_labels: {instance: new, severity: warning}, exp_annotations: *lost}
      - {alertname: MonitorLostRecords, eval_time: 4h10m}

  - name: a refused event of KServe's logger is told for a quarter of an hour
    interval: 1m
    input_series:
      - {series: 'model_monitor_kserve_refusals_total{instance="a", code="429"}', values: 0x4 3x30}
      - {series: 'model_monitor_kserve_refusals_total{instance="a", code="401"}', values: 7x35}
    alert_rule_test:
      - {alertname: MonitorRefusesKServeEvents, eval_time: 4m}
      - alertname: MonitorRefusesKServeEvents
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: The model monitor has refused events from KServe's logger
              description: The logger does not retry, so these events are permanently missing from the metrics.
              runbook: docs/runbook.md#monitorrefuseskserveevents
      - {alertname: MonitorRefusesKServeEvents, eval_time: 25m}
