global:
  # Short, to match the simulated models' 5 s buckets. With buckets of a minute, 30s is plenty.
  scrape_interval: 5s
  evaluation_interval: 5s

scrape_configs:
  # The rules and the dashboard find the daemon's `up` by this job name.
  - job_name: model-monitor
    # Compose runs either the single daemon or the workers, and a service's name gives each container's address.
    dns_sd_configs:
      - {names: [monitor, worker], type: A, port: 8077, refresh_interval: 15s}
    relabel_configs:
      # The single daemon stays one `instance` when its address changes.
      - {source_labels: [__meta_dns_name], regex: monitor, target_label: instance, replacement: "monitor:8077"}

rule_files:
  - rules/*.yml

alerting:
  alert_relabel_configs:
    # Without these two labels a ModelAlert equals what the daemon's `alertmanager` receiver sends, so that
    # Alertmanager takes the two for one alert.
    - {source_labels: [alertname], regex: ModelAlert, target_label: job, replacement: ""}
    - {source_labels: [alertname], regex: ModelAlert, target_label: instance, replacement: ""}
    # A rule's name is fixed, so each ModelAlert takes the daemon's name for it (MetricThreshold, ...) here.
    - source_labels: [alertname, alert]
      regex: ModelAlert;(.+)
      target_label: alertname
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]
