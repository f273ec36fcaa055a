rule_files: [../rules/models.yml]
evaluation_interval: 1m

tests:
  - name: an alert keeps its labels, outlasts an outage of the daemon, and ends when the daemon says so
    interval: 1m
    input_series:
      - series: up{job="model-monitor", instance="a"}
        values: 1 1 0 0 1 1 0
      - series: >-
          model_monitor_alert_active{job="model-monitor", instance="a", alert="MetricThreshold", severity="critical",
          model="fraud", version="v2", metric="recall", window="1h", segment="country", value="BR"}
        values: _ 1 stale _ 1 stale _
    alert_rule_test:
      - {alertname: ModelAlert, eval_time: 0m}
      - alertname: ModelAlert
        eval_time: 1m
        exp_alerts: &firing
          - exp_labels:
              job: model-monitor
              instance: a
              alert: MetricThreshold
              severity: critical
              model: fraud
              version: v2
              metric: recall
              window: 1h
              segment: country
              value: BR
            exp_annotations:
              summary: "MetricThreshold on fraud v2: recall over 1h where country is BR"
              description: Run `model-monitor report` for the figures behind this alert.
              runbook: docs/runbook.md#metricthreshold
      - {alertname: ModelAlert, eval_time: 3m, exp_alerts: *firing}
      - {alertname: ModelAlert, eval_time: 4m, exp_alerts: *firing}
      - {alertname: ModelAlert, eval_time: 5m}
      # A later outage does not bring it back.
      - {alertname: ModelAlert, eval_time: 6m}

  - name: the summary leaves out what an alert does not have
    interval: 1m
    input_series:
      - series: model_monitor_alert_active{alert="NoPredictions", model="fraud"}
        values: "1"
    alert_rule_test:
      - alertname: ModelAlert
        eval_time: 0m
        exp_alerts:
          - exp_labels: {alert: NoPredictions, model: fraud}
            exp_annotations:
              summary: NoPredictions on fraud
              description: Run `model-monitor report` for the figures behind this alert.
              runbook: docs/runbook.md#nopredictions

  - name: a silenced alert starts when its silence ends, and a later silence does not end it
    interval: 1m
    input_series:
      - {series: up, values: 1x5}
      - series: model_monitor_alert_active{alert="FeatureDrift", model="fraud", feature="amount"}
        values: 1 1 1 1 1 stale
      - series: model_monitor_alert_silenced{alert="FeatureDrift", model="fraud", feature="amount"}
        values: 1 1 stale 1 1 stale
    alert_rule_test:
      - {alertname: ModelAlert, eval_time: 1m}
      - alertname: ModelAlert
        eval_time: 2m
        exp_alerts: &drifting
          - exp_labels: {alert: FeatureDrift, model: fraud, feature: amount}
            exp_annotations:
              summary: "FeatureDrift on fraud: amount"
              description: Run `model-monitor report` for the figures behind this alert.
              runbook: docs/runbook.md#featuredrift
      - {alertname: ModelAlert, eval_time: 4m, exp_alerts: *drifting}
      - {alertname: ModelAlert, eval_time: 5m}
