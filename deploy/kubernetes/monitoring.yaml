# Let Prometheus find each pod by DNS, also one that is draining or has lost Redis.
apiVersion: v1
kind: Service
metadata:
  name: worker-pods
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: worker}
  ports:
    - {name: metrics, port: 9100}
---
apiVersion: v1
kind: Service
metadata:
  name: gateway-pods
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: gateway}
  ports:
    - {name: http, port: 8000}
