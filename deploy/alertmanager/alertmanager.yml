route:
  receiver: team
  # One fault tends to move several metrics, windows and segments of a model, so they share a notification.
  # The daemon's health alerts have no model, and form one group of their own.
  # An experiment's news is no part of an incident.
  # Nor is a wrong included file, which belongs to one team.
  group_by: [model, experiment, file]
  group_wait: 15s
  group_interval: 1m
  repeat_interval: 12h
  routes:
    # A verdict is said once. Its alert ends after an hour, or later if the daemon is down then.
    - matchers: ['alertname = "ExperimentDecided"']
      receiver: news
      group_by: [model, experiment, id]
      # As long as Alertmanager remembers what it has sent.
      repeat_interval: 120h
    # A notice to retrain can last for months. It must not hold a drop's group open, or be repeated twice a day.
    - matchers: ['alertname = "MetricDecay"']
      receiver: news
      group_by: [model, alertname]
      repeat_interval: 120h

receivers:
  # A name that never resolves: put your own address in both places, or another kind of receiver.
  - name: team
    webhook_configs:
      - url: http://webhook.invalid/alerts
        send_resolved: true
  - name: news
    webhook_configs:
      - url: http://webhook.invalid/alerts
        send_resolved: false

# Each alert that joins a group or leaves it would be another notification. These hide the ones that add no news.
inhibit_rules:
  # Lag and stale checks follow from a lost broker, or from a state that cannot be written.
  - source_matchers: ['alertname =~ "MonitorKafkaUnreachable|MonitorCannotCommit"']
    target_matchers: ['alertname =~ "MonitorLagging|MonitorChecksStale"']
    equal: [instance]
  # A cluster's checks wait for every shard.
  - source_matchers: ['alertname = "MonitorShardUnowned"']
    target_matchers: ['alertname = "MonitorChecksStale"']
    equal: [job]
  # An alert on all traffic hides the same alert on segments.
  - source_matchers: ['model != ""', 'segment = ""']
    target_matchers: ['segment != ""']
    equal: [alertname, model, version, metric, feature, severity]
  # A measured drop on all traffic hides those of segments, in any metric.
  - source_matchers: ['alertname = "MetricDrop"', 'segment = ""']
    target_matchers: ['alertname = "MetricDrop"', 'segment != ""']
    equal: [model, version]
  # A measured drop hides its early signs.
  - source_matchers: ['alertname = "MetricDrop"']
    target_matchers: ['alertname =~ "EarlyDrop|EstimatedDrop|FeatureDrift|PredictionDrift|LabelDrift"']
    equal: [model, version]
  # Labels that have stopped are also too few, and late when they come.
  - source_matchers: ['alertname = "NoOutcomes"']
    target_matchers: ['alertname =~ "LabelCoverageDrop|LateOutcomes"']
    equal: [model]
