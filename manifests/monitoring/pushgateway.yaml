apiVersion: apps/v1
kind: Deployment
metadata:
  name: cdnet-pushgateway
spec:
  replicas: 1
  strategy:
    type: Recreate  # one writer for the volume
  selector:
    matchLabels:
      app.kubernetes.io/name: cdnet-pushgateway
  template:
    metadata:
      labels:
        app.kubernetes.io/name: cdnet-pushgateway
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        fsGroup: 65534
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: pushgateway
          image: quay.io/prometheus/pushgateway:v1.11.1
          # A restart must not forget the last success.
          args: [--persistence.file=/data/metrics, --persistence.interval=1m]
          ports:
            - name: http
              containerPort: 9091
          readinessProbe:
            httpGet: {path: /-/ready, port: http}
          livenessProbe:
            httpGet: {path: /-/healthy, port: http}
          resources:
            requests: {cpu: 20m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: cdnet-pushgateway
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: cdnet-pushgateway
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests:
      storage: 1Gi
---
apiVersion: v1
kind: Service
metadata:
  name: cdnet-pushgateway
  labels:
    app.kubernetes.io/name: cdnet-pushgateway
spec:
  selector:
    app.kubernetes.io/name: cdnet-pushgateway
  ports:
    - {name: http, port: 9091, targetPort: http}
