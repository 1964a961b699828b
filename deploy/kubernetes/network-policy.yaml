# Traffic is not encrypted, so only the service's own pods, trainers that carry the label
# `dataset-service/client: "true"`, and the nodes may connect. Prometheus may scrape from the namespace `monitoring`.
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
        # A trainer with `hostNetwork: true`, as is usual on TPU nodes, has its node's address, and no label selects it.
        # This is the range of the nodes in Google Cloud's default network. Set it to that of yours.
        - ipBlock:
            cidr: 10.128.0.0/9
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
