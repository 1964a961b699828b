# Needs an adapter that serves the dispatcher's metric as an external one; see docs/deployment.md.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: dataset-worker
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: dataset-worker}
  minReplicas: 1
  maxReplicas: 32
  metrics:
    - type: External
      external:
        metric:
          name: dataset_service_recommended_workers
        # One for each pod, so the number of replicas is the metric itself.
        target: {type: AverageValue, averageValue: "1"}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 300  # outlasts a pause for evaluation or a checkpoint
