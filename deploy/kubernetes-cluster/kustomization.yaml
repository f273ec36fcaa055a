# kubectl apply -k deploy/kubernetes-cluster, once the Secret exists. See docs/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [budget.yaml, deployment.yaml, services.yaml]

# Build deploy/Dockerfile, push the image, and put its name here.
images:
  - {name: model-monitor, newName: model-monitor, newTag: 0.1.0}

# The generated name has a hash of the file, so applying a change replaces the workers.
configMapGenerator:
  - name: model-monitor
    files: [monitor.yml]
