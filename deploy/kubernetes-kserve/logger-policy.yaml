# The port needs no token, so only the pods of InferenceServices may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: model-monitor-kserve
  labels: &labels {app.kubernetes.io/name: model-monitor}
spec:
  podSelector: {matchLabels: *labels}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8078}]
      from:
        - podSelector:
            matchExpressions: [{key: serving.kserve.io/inferenceservice, operator: Exists}]
          # Without this, only the pods in the daemon's own namespace are let in.
          # namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: models}}
