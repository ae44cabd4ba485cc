apiVersion: v1
kind: Service
metadata:
  name: tfbert-serve
spec:
  selector: {app.kubernetes.io/name: tfbert-serve}
  ports:
    - {name: http, port: 8501, targetPort: http}
