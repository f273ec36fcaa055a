# A Service of its own, so that exposing the Service `model-monitor` does not expose this port.
apiVersion: v1
kind: Service
metadata:
  name: model-monitor-kserve
  labels: &labels {app.kubernetes.io/name: model-monitor}
spec:
  selector: *labels
  # The daemon is not ready while Kafka is away, but it still takes events, and the logger would not try again.
  publishNotReadyAddresses: true
  ports:
    - {name: http-kserve, port: 8078, targetPort: 8078}
