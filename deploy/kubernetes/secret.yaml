# Empty on purpose: a token in version control would let anyone run code on the workers. Fill it once:
#   kubectl patch secret dataset-token -p "{\"stringData\": {\"token\": \"$(openssl rand -hex 32)\"}}"
apiVersion: v1
kind: Secret
metadata:
  name: dataset-token
type: Opaque
