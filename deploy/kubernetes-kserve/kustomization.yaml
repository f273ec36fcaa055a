# Lets KServe's logger reach the port of `kserve_listen`. List this folder under `components` in
# deploy/kubernetes. See docs/platforms.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - service.yaml
  - logger-policy.yaml
  # logger-policy.yaml closes port 8077 to all that no policy allows. Unless your own NetworkPolicies say who may reach
  # that port, keep it open with this line:
  # - api-policy.yaml
