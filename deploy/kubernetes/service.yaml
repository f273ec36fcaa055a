apiVersion: v1
kind: Service
metadata:
  name: model-monitor
  labels: &labels {app.kubernetes.io/name: model-monitor}
spec:
  selector: *labels
  # The daemon is not ready while Kafka is away. There is no other pod to turn to, and /metrics must still say why.
  publishNotReadyAddresses: true
  ports:
    - {name: http, port: 8077, targetPort: http}
