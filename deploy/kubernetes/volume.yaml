apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: model-monitor
  labels: {app.kubernetes.io/name: model-monitor}
spec:
  # The storage class must give a disk: SQLite's write-ahead log does not work over NFS.
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
