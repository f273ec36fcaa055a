# Lets KServe's logger reach the port of `kserve_listen`. List this folder under `components` in
# deploy/kubernetes or deploy/kubernetes-cluster. See docs/platforms.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - service.yaml
  - logger-policy.yaml
  # Remove this line if your own NetworkPolicies already say who may reach the daemon.
  - api-policy.yaml

# The logger never tries again, so it must find the same pods as any other sender.
replacements:
  - source: {kind: Service, name: model-monitor, fieldPath: spec.publishNotReadyAddresses}
    targets:
      - select: {kind: Service, name: model-monitor-kserve}
        fieldPaths: [spec.publishNotReadyAddresses]
