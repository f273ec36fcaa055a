# kubectl apply -k deploy/kubernetes-grafana, in Grafana's namespace. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

# The sidecar of Grafana's Helm chart provisions the data sources in each ConfigMap that has this label.
configMapGenerator:
  - name: model-monitor-history
    files: [model-monitor-history.yaml]
    options:
      disableNameSuffixHash: true
      labels: {grafana_datasource: "1"}
