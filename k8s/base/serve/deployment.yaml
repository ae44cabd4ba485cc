# `tfbert serve` on the versions in a bucket. Put your bucket's name in place of my-bucket.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tfbert-serve
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: tfbert-serve}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tfbert-serve}
    spec:
      serviceAccountName: tfbert
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 120
      containers:
        - name: server
          image: tfbert:cpu
          command: [tini, --, tfbert]
          args: [serve, "s3://my-bucket/serving/bert", --name, bert, --host, 0.0.0.0]
          env:
            - name: TFBERT_API_KEY
              valueFrom:
                secretKeyRef: {name: tfbert-api, key: key}
          envFrom:
            # The bucket's keys, where the service account has no rights to it.
            - secretRef: {name: tfbert-bucket, optional: true}
          ports:
            - {name: http, containerPort: 8501}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 20
          lifecycle:
            # Keeps answering until the Service has stopped sending requests here.
            preStop:
              exec: {command: [sleep, "10"]}
          resources:
            # Two versions are in memory and on the disk while one replaces the other.
            limits: {cpu: "2", memory: 6Gi, ephemeral-storage: 10Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
