apiVersion: v1
kind: Service
metadata:
  name: dataset-dispatcher
  labels:
    app.kubernetes.io/component: dispatcher
spec:
  selector:
    app.kubernetes.io/name: dataset-service
    app.kubernetes.io/component: dispatcher
  ports:
    - {name: grpc, port: 5050}
    - {name: http, port: 5051}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: dataset-dispatcher
spec:
  replicas: 1  # there is never a second; clients and workers wait through a restart
  serviceName: dataset-dispatcher
  selector:
    matchLabels:
      app.kubernetes.io/name: dataset-service
      app.kubernetes.io/component: dispatcher
  template:
    metadata:
      labels:
        app.kubernetes.io/component: dispatcher
    spec:
      # Service links would set variables such as DATASET_SERVICE_PORT, which are flags here.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: dispatcher
          image: dataset-service
          command: [dataset-dispatcher, --host=0.0.0.0, --plaintext, --port=5050, --http-port=5051, --work-dir=/state]
          env:
            - name: DATASET_SERVICE_TOKEN
              valueFrom:
                secretKeyRef: {name: dataset-token, key: token}
          ports:
            - {name: grpc, containerPort: 5050}
            - {name: http, containerPort: 5051}
          # Commands, because the health service needs the token and Kubernetes' gRPC probe cannot send one.
          readinessProbe:
            exec:
              command: [python, -m, dataset_core.health, --ready, "127.0.0.1:5050"]
            periodSeconds: 5
            timeoutSeconds: 10
          livenessProbe:
            exec:
              command: [python, -m, dataset_core.health, "127.0.0.1:5050"]
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /state}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 5Gi}
