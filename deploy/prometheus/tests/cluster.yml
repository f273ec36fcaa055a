# a and b are workers of one cluster.
rule_files: [../rules/models.yml, ../rules/monitor.yml]
evaluation_interval: 1m

tests:
  - name: an alert is one and the same while two evaluators have it, while none has, and under a silence
    interval: 1m
    input_series:
      - {series: 'up{job="model-monitor", instance="a"}', values: 1x7}
      - {series: 'up{job="model-monitor", instance="b"}', values: 1 1 stale}
      - {series: 'up{job="model-monitor", instance="c"}', values: 1x5 0 0}
      - {series: 'model_monitor_cluster_evaluator{job="model-monitor", instance="a"}', values: 0 1 1 0 0 0 0 0}
      - {series: 'model_monitor_cluster_evaluator{job="model-monitor", instance="b"}', values: 1 1 stale}
      - {series: 'model_monitor_cluster_evaluator{job="model-monitor", instance="c"}', values: 0 0 0 0 1 1 stale}
      - series: model_monitor_alert_active{job="model-monitor", instance="b", alert="NoOutcomes", model="m"}
        values: 1 1 stale
      - series: model_monitor_alert_active{job="model-monitor", instance="a", alert="NoOutcomes", model="m"}
        values: _ 1 1 stale
      - series: model_monitor_alert_active{job="model-monitor", instance="c", alert="NoOutcomes", model="m"}
        values: _x4 1 stale
      - series: model_monitor_alert_silenced{job="model-monitor", instance="c", alert="NoOutcomes", model="m"}
        values: _x4 1 stale
    alert_rule_test:
      - alertname: ModelAlert
        eval_time: 0m
        exp_alerts: &one
          - exp_labels: {job: model-monitor, alert: NoOutcomes, model: m}
            exp_annotations:
              summary: NoOutcomes on m
              description: Run `model-monitor report` for the figures behind this alert.
              runbook: docs/runbook.md#nooutcomes
      - {alertname: ModelAlert, eval_time: 1m, exp_alerts: *one}
      - {alertname: ModelAlert, eval_time: 2m, exp_alerts: *one}
      - {alertname: ModelAlert, eval_time: 3m, exp_alerts: *one}
      - {alertname: ModelAlert, eval_time: 4m, exp_alerts: *one}
      # It ends when the evaluator says so, and the evaluator's loss does not bring it back.
      - {alertname: ModelAlert, eval_time: 5m}
      - {alertname: ModelAlert, eval_time: 7m}

  - name: a worker that is down holds no alert, and a silenced one does not start
    interval: 1m
    input_series:
      - {series: 'up{job="model-monitor", instance="a"}', values: 1x3}
      - {series: 'up{job="model-monitor", instance="b"}', values: 0x3}
      - {series: 'model_monitor_cluster_evaluator{job="model-monitor", instance="a"}', values: 1x3}
      - series: model_monitor_alert_active{job="model-monitor", instance="a", alert="NoOutcomes", model="m"}
        values: 1 1 stale
      - series: model_monitor_alert_silenced{job="model-monitor", instance="a", alert="NoOutcomes", model="m"}
        values: 1 stale
    alert_rule_test:
      - {alertname: ModelAlert, eval_time: 0m}
      - {alertname: ModelAlert, eval_time: 1m, exp_alerts: *one}
      - {alertname: ModelAlert, eval_time: 2m}

  - name: a takeover passes, and a lasting lack of an evaluator fires once
    interval: 1m
    input_series:
      - {series: 'model_monitor_cluster_evaluator{job="model-monitor", instance="a"}', values: 1 0x12}
      - {series: 'model_monitor_cluster_evaluator{job="model-monitor", instance="b"}', values: 0 0 0 1 1 0x8}
    alert_rule_test:
      - {alertname: MonitorNoEvaluator, eval_time: 4m}
      - {alertname: MonitorNoEvaluator, eval_time: 9m}
      - alertname: MonitorNoEvaluator
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: model-monitor, severity: critical}
            exp_annotations:
              summary: No worker of the model monitor is the evaluator
              description: No checks run and no notifications are sent. The workers' /-/ready and logs give the cause.
              runbook: docs/runbook.md#monitornoevaluator

  - name: a shard with two owners does not make up for one with none
    interval: 1m
    input_series:
      - {series: 'model_monitor_cluster_shards{job="model-monitor", instance="a"}', values: 3x20}
      - {series: 'model_monitor_cluster_shards{job="model-monitor", instance="b"}', values: 3x20}
      - {series: 'model_monitor_shard_events_total{job="model-monitor", instance="a", shard="1"}', values: 1x12 stale}
      - {series: 'model_monitor_shard_events_total{job="model-monitor", instance="a", shard="2"}', values: 1x12 stale}
      - {series: 'model_monitor_shard_events_total{job="model-monitor", instance="b", shard="2"}', values: 0x12 stale}
      - {series: 'model_monitor_shard_events_total{job="model-monitor", instance="b", shard="3"}', values: 1x5 stale}
    alert_rule_test:
      - {alertname: MonitorShardUnowned, eval_time: 5m}
      - {alertname: MonitorShardUnowned, eval_time: 10m}
      - alertname: MonitorShardUnowned
        eval_time: 12m
        exp_alerts:
          - exp_labels: {job: model-monitor, severity: critical}
            exp_annotations:
              summary: The model monitor has no worker for 1 of its shards
              description: Metrics and checks are paused until every shard has a worker. The workers' /-/ready and logs give the cause.
              runbook: docs/runbook.md#monitorshardunowned
      - alertname: MonitorShardUnowned
        eval_time: 15m
        exp_alerts:
          - exp_labels: {job: model-monitor, severity: critical}
            exp_annotations:
              summary: The model monitor has no worker for 3 of its shards
              description: Metrics and checks are paused until every shard has a worker. The workers' /-/ready and logs give the cause.
              runbook: docs/runbook.md#monitorshardunowned

  - name: one worker that is down is a warning
    interval: 1m
    input_series:
      - {series: 'up{job="model-monitor", instance="a"}', values: 1x9}
      - {series: 'model_monitor_cluster_evaluator{job="model-monitor", instance="a"}', values: 1x9}
      - {series: 'up{job="model-monitor", instance="b"}', values: 1 0x8}
    alert_rule_test:
      - {alertname: MonitorDown, eval_time: 8m}
      - {alertname: MonitorWorkerOut, eval_time: 5m}
      - alertname: MonitorWorkerOut
        eval_time: 8m
        exp_alerts:
          - exp_labels: {job: model-monitor, instance: b, severity: warning}
            exp_annotations:
              summary: A worker of the model monitor is down or cannot read Kafka
              description: The other workers have taken over its work. This worker's /-/ready and log give the cause.
              runbook: docs/runbook.md#monitorworkerout

  - name: so is one that reads nothing, until none does
    interval: 1m
    input_series:
      - {series: 'model_monitor_cluster_evaluator{job="model-monitor", instance="a"}', values: 1x7 stale}
      - {series: 'model_monitor_cluster_evaluator{job="model-monitor", instance="b"}', values: 0x12}
      - {series: 'model_monitor_kafka_up{job="model-monitor", instance="a"}', values: 1x7 stale}
      - {series: 'model_monitor_kafka_up{job="model-monitor", instance="b"}', values: 0x12}
    alert_rule_test:
      - {alertname: MonitorKafkaUnreachable, eval_time: 7m}
      - alertname: MonitorWorkerOut
        eval_time: 7m
        exp_alerts:
          - exp_labels: {job: model-monitor, instance: b, severity: warning}
            exp_annotations:
              summary: A worker of the model monitor is down or cannot read Kafka
              description: The other workers have taken over its work. This worker's /-/ready and log give the cause.
              runbook: docs/runbook.md#monitorworkerout
      - {alertname: MonitorWorkerOut, eval_time: 11m}
      - alertname: MonitorKafkaUnreachable
        eval_time: 11m
        exp_alerts:
          - exp_labels: {job: model-monitor, instance: b, severity: critical}
            exp_annotations:
              summary: The model monitor cannot reach Kafka
              description: Metrics and checks are paused. The daemon's log and /-/ready give the cause.
              runbook: docs/runbook.md#monitorkafkaunreachable

  - name: checks are stale only on a worker that has long been the evaluator
    interval: 1m
    input_series:
      - {series: 'model_monitor_cluster_evaluator{job="model-monitor", instance="a"}', values: 0x60}
      - {series: 'model_monitor_cluster_evaluator{job="model-monitor", instance="b"}', values: 0x29 1x30}
      - {series: 'model_monitor_process_start_time_seconds{job="model-monitor", instance="a"}', values: 0x60}
      - {series: 'model_monitor_process_start_time_seconds{job="model-monitor", instance="b"}', values: 0x60}
    alert_rule_test:
      - {alertname: MonitorChecksStale, eval_time: 25m}
      - {alertname: MonitorChecksStale, eval_time: 40m}
      - alertname: MonitorChecksStale
        eval_time: 55m
        exp_alerts:
          - exp_labels: {job: model-monitor, instance: b, severity: warning}
            exp_annotations:
              summary: The model monitor last checked its models 55m 0s ago
              description: No model alert can fire or resolve until checks resume. Look for errors in the daemon's log.
              runbook: docs/runbook.md#monitorchecksstale

  - name: lag adds up over the workers, and a partition that moves counts once
    interval: 1m
    input_series:
      - {series: 'model_monitor_cluster_evaluator{job="model-monitor", instance="a"}', values: 1x20}
      - {series: 'model_monitor_cluster_evaluator{job="model-monitor", instance="b"}', values: 0x20}
      - series: model_monitor_kafka_lag_records{job="model-monitor", instance="a", topic="t", partition="0"}
        values: 4000x20
      - series: model_monitor_kafka_lag_records{job="model-monitor", instance="a", topic="t", partition="1"}
        values: 8000x17 stale
      - series: model_monitor_kafka_lag_records{job="model-monitor", instance="b", topic="t", partition="1"}
        values: _x17 8000x3
    alert_rule_test:
      - alertname: MonitorLagging
        eval_time: 17m
        exp_alerts: &behind
          - exp_labels: {job: model-monitor, severity: warning}
            exp_annotations:
              summary: The model monitor is 12k records behind and is not catching up
              description: Metrics and alerts are delayed. Check the daemon's CPU use and commit time.
              runbook: docs/runbook.md#monitorlagging
      - {alertname: MonitorLagging, eval_time: 19m, exp_alerts: *behind}

  - name: a loss is told once, even if it is found at a takeover, and not again when an earlier evaluator returns
    interval: 1m
    input_series:
      - {series: 'model_monitor_cluster_evaluator{job="model-monitor", instance="a"}', values: 1x69 0x79 1x20}
      - {series: 'model_monitor_cluster_evaluator{job="model-monitor", instance="b"}', values: 0x69 1x79 0x20}
      - series: model_monitor_kafka_lost_records_total{job="model-monitor", instance="a"}
        values: 5x69 stale _x79 25x20
      - {series: 'model_monitor_kafka_lost_records_total{job="model-monitor", instance="b"}', values: _x70 25x79 stale}
    alert_rule_test:
      - {alertname: MonitorLostRecords, eval_time: 65m}
      - alertname: MonitorLostRecords
        eval_time: 75m
        exp_alerts:
          - exp_labels: {job: model-monitor, severity: warning}
            exp_annotations:
              summary: Kafka deleted 20 records before the model monitor read them
              description: These records are permanently missing from the metrics. Increase the topics' retention.
              runbook: docs/runbook.md#monitorlostrecords
      - {alertname: MonitorLostRecords, eval_time: 155m}

  - name: failures that go on after a takeover are one alert
    interval: 1m
    input_series:
      - series: model_monitor_notification_failures_total{job="model-monitor", instance="a", receiver="pager"}
        values: 0+1x12 stale
      - series: model_monitor_notification_failures_total{job="model-monitor", instance="b", receiver="pager"}
        values: _x13 0+1x9
      - series: model_monitor_check_failures_total{job="model-monitor", instance="a", model="m", check="drift"}
        values: 0+1x12 stale
      - series: model_monitor_check_failures_total{job="model-monitor", instance="b", model="m", check="drift"}
        values: _x13 0+1x9
    alert_rule_test:
      - alertname: MonitorCannotNotify
        eval_time: 17m
        exp_alerts:
          - exp_labels: {job: model-monitor, receiver: pager, severity: critical}
            exp_annotations:
              summary: The model monitor cannot notify pager
              description: Notifications for this receiver are queued and retried. The daemon's log gives the cause.
              runbook: docs/runbook.md#monitorcannotnotify
      - alertname: MonitorCheckFailing
        eval_time: 17m
        exp_alerts:
          - exp_labels: {job: model-monitor, model: m, check: drift, severity: warning}
            exp_annotations:
              summary: The check "drift" of m is failing
              description: This check's alerts cannot fire or resolve. The daemon's log has the traceback.
              runbook: docs/runbook.md#monitorcheckfailing
