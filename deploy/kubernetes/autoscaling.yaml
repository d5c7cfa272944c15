apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: worker
spec:
  scaleTargetRef:
    name: worker
  minReplicaCount: 0
  maxReplicaCount: 20
  pollingInterval: 5
  cooldownPeriod: 300
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp:
          # In steps, so that new workers can find the provider's limit before more are added.
          policies:
            - {type: Percent, value: 100, periodSeconds: 30}
            - {type: Pods, value: 2, periodSeconds: 30}
        scaleDown:
          stabilizationWindowSeconds: 300
  triggers:
    # The gateway has done the arithmetic, so the target is one wanted worker per replica.
    # For workers with several queues, add a trigger for each.
    - type: metrics-api
      metricType: AverageValue
      metadata:
        url: http://gateway.runlane.svc:8000/v1/queues/default
        valueLocation: workers_wanted
        targetValue: "1"
        authMode: bearer
      authenticationRef:
        name: gateway
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata:
  name: gateway
spec:
  secretTargetRef:
    - {parameter: token, name: runlane, key: read-key}
