# Traffic is not encrypted, so only the service's own pods, and trainers that carry the label
# `dataset-service/client: "true"`, may connect. Prometheus may scrape from the namespace `monitoring`.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: dataset-service
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: dataset-service
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              app.kubernetes.io/name: dataset-service
        - podSelector:
            matchLabels:
              dataset-service/client: "true"
      ports:
        - {port: 5050}
        - {port: 5060}
        - {port: 5061}
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
      ports:
        - {port: 5051}
