# The daemon decides when a model is in trouble. This rule passes its alerts on, with their labels.
groups:
  - name: model-monitor-models
    rules:
      - alert: ModelAlert
        # A silence keeps an alert from starting here. An alert that has already started keeps firing, or the
        # silence would be announced as a recovery.
        # The second term does the same for a cluster. It drops `instance`, because the evaluator can change.
        # The last two terms keep an alert firing while its daemon cannot be scraped, or while the job has neither a
        # single daemon nor an evaluator. Otherwise a restart would announce a recovery, and then the incident again.
        expr: |
          (
            model_monitor_alert_active == 1
            unless
            (
              model_monitor_alert_silenced
              unless ignoring (alertname, alertstate) ALERTS{alertname="ModelAlert", alertstate="firing"}
            )
            unless on (job, instance) model_monitor_cluster_evaluator
          )
          or
          max without (instance) (
            (model_monitor_alert_active == 1 and on (job, instance) model_monitor_cluster_evaluator)
            unless
            (
              model_monitor_alert_silenced
              unless ignoring (alertname, alertstate, instance) ALERTS{alertname="ModelAlert", alertstate="firing"}
            )
          )
          or
          (
            max without (alertname, alertstate) (ALERTS{alertname="ModelAlert", alertstate="firing"})
            and on (job, instance) up == 0
          )
          or
          (
            max without (alertname, alertstate) (ALERTS{alertname="ModelAlert", alertstate="firing"})
            unless on (job) (up == 1 unless on (job, instance) model_monitor_cluster_evaluator == 0)
          )
        annotations:
          summary: >-
            {{ $labels.alert }}
            {{- with $labels.model }} on {{ . }}{{ end }}
            {{- with $labels.version }} {{ . }}{{ end }}
            {{- with $labels.experiment }}: {{ . }}{{ end }}
            {{- with $labels.file }}: {{ . }}{{ end }}
            {{- with $labels.metric }}: {{ . }}{{ end }}
            {{- with $labels.feature }}: {{ . }}{{ end }}
            {{- with $labels.window }} over {{ . }}{{ end }}
            {{- with $labels.segment }} where {{ . }} is {{ $labels.value }}{{ end }}
          description: Run `model-monitor report` for the figures behind this alert.
          runbook: docs/runbook.md#{{ $labels.alert | toLower }}
