# Lets KServe's logger reach the port of `kserve_listen`. List this folder under `components` in
# deploy/kubernetes. See docs/platforms.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - service.yaml
  - logger-policy.yaml
  # Remove this line if your own NetworkPolicies already say who may reach the daemon.
  - api-policy.yaml
