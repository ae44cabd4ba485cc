apiVersion: v1
kind: Service
metadata:
  name: tfbert-serving
spec:
  selector: {app.kubernetes.io/name: tfbert-serving}
  ports:
    - {name: grpc, port: 8500, targetPort: grpc}
    - {name: http, port: 8501, targetPort: http}
