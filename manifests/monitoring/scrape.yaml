apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: cdnet-pushgateway
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: cdnet-pushgateway
  endpoints:
    - port: http
      interval: 30s
      honorLabels: true
