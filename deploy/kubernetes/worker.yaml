apiVersion: apps/v1
kind: Deployment
metadata:
  name: dataset-worker
spec:
  # No `replicas`: the autoscaler owns it, and applying this file again must not reset it.
  selector:
    matchLabels:
      app.kubernetes.io/name: dataset-service
      app.kubernetes.io/component: worker
  template:
    metadata:
      labels:
        app.kubernetes.io/component: worker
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
      terminationGracePeriodSeconds: 30  # on SIGTERM a worker drains, for up to --drain-seconds
      containers:
        - name: worker
          image: dataset-service
          command:
            - dataset-worker
            - --dispatcher=dataset-dispatcher:5050
            - --host=0.0.0.0
            - --plaintext
            - --port=5060
            - --tcp-port=5061
            - --connect-timeout=120
            - --drain-seconds=20
          env:
            - name: DATASET_SERVICE_TOKEN
              valueFrom:
                secretKeyRef: {name: dataset-token, key: token}
            - name: DATASET_SERVICE_ADVERTISE_HOST
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: DATASET_SERVICE_PROCESSES
              valueFrom:
                resourceFieldRef: {resource: requests.cpu}
          ports:
            - {name: grpc, containerPort: 5060}
            - {name: data, containerPort: 5061}
          readinessProbe:
            exec:
              command: [python, -m, dataset_core.health, --ready, "127.0.0.1:5060"]
            periodSeconds: 10
            timeoutSeconds: 10
          # Not --ready: a worker that has lost its dispatcher should wait for it, not restart.
          livenessProbe:
            exec:
              command: [python, -m, dataset_core.health, "127.0.0.1:5060"]
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
