# A pod that one NetworkPolicy selects refuses all that no policy allows. This one keeps the daemon's usual port, which
# the token guards, as reachable as it is with no policy.
# It is off by default, since it would also open that port in a namespace that denies by default.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: model-monitor-api
  labels: &labels {app.kubernetes.io/name: model-monitor}
spec:
  podSelector: {matchLabels: *labels}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8077}]
