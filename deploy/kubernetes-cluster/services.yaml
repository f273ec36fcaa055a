# For people and senders: any worker that is ready.
apiVersion: v1
kind: Service
metadata:
  name: model-monitor
  labels: &labels {app.kubernetes.io/name: model-monitor}
spec:
  selector: *labels
  ports:
    - {name: http, port: 8077, targetPort: http}
---
# For Prometheus: the name gives the address of every worker, ready or not.
apiVersion: v1
kind: Service
metadata:
  name: model-monitor-workers
  labels: &labels {app.kubernetes.io/name: model-monitor}
spec:
  clusterIP: None
  selector: *labels
  publishNotReadyAddresses: true
  ports:
    - {name: http, port: 8077, targetPort: http}
