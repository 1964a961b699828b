# docs/deployment.md has the steps. No pod starts until the secret has its token.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - secret.yaml
  - dispatcher.yaml
  - worker.yaml
  - network-policy.yaml
  - autoscaler.yaml
labels:
  - pairs:
      app.kubernetes.io/name: dataset-service
    includeSelectors: false
    includeTemplates: true
images:
  - name: dataset-service
    newName: registry.example.com/dataset-service  # where you pushed the Dockerfile's image
    newTag: 0.3.0
