route:
  receiver: team
  # One fault tends to move several metrics, windows and segments of a model, so they share a notification.
  # The daemon's health alerts have no model, and form one group of their own.
  # An experiment's news is no part of an incident.
  group_by: [model, experiment]
  group_wait: 15s
  group_interval: 1m
  repeat_interval: 12h

receivers:
  - name: team
    webhook_configs:
      # A name that never resolves: put your own address here, or another kind of receiver.
      - url: http://webhook.invalid/alerts
        send_resolved: true

inhibit_rules:
  # Lag and stale checks follow from a lost broker.
  - source_matchers: ['alertname = "MonitorKafkaUnreachable"']
    target_matchers: ['alertname =~ "MonitorLagging|MonitorChecksStale"']
    equal: [instance]
  # While an alert fires on all traffic, each segment that joins it or leaves would be another notification.
  - source_matchers: ['model != ""', 'segment = ""']
    target_matchers: ['segment != ""']
    equal: [alertname, model, version, metric, feature, severity]
