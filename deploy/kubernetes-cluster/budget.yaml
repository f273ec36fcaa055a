apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: model-monitor
  labels: &labels {app.kubernetes.io/name: model-monitor}
spec:
  maxUnavailable: 1
  # No worker is ready while Kafka or the database is away, and that must not keep a node from being drained.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: *labels
