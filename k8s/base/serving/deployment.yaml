apiVersion: apps/v1
kind: Deployment
metadata:
  name: tfbert-serving
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: tfbert-serving}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tfbert-serving}
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      automountServiceAccountToken: false
      enableServiceLinks: false
      containers:
        - name: server
          image: tensorflow/serving:2.21.0
          command: [tensorflow_model_server]
          args:
            - --port=8500
            - --rest_api_port=8501
            - --model_name=bert
            - --model_base_path=/data/serving/bert
            - --file_system_poll_wait_seconds=30
            - --tensorflow_intra_op_parallelism=2
            - --tensorflow_inter_op_parallelism=2
          ports:
            - {name: grpc, containerPort: 8500}
            - {name: http, containerPort: 8501}
          # /v1/models/bert answers 200 whatever state the model is in. Its metadata need a version that is loaded.
          startupProbe:
            httpGet: {path: /v1/models/bert/metadata, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /v1/models/bert/metadata, port: http}
            timeoutSeconds: 5
          livenessProbe:
            tcpSocket: {port: grpc}
            timeoutSeconds: 5
          lifecycle:
            # Keeps answering until the Service has stopped sending requests here.
            preStop:
              exec: {command: [sleep, "10"]}
          resources:
            # Two versions are in memory while one replaces the other.
            limits: {cpu: "2", memory: 6Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data, readOnly: true}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: tfbert, readOnly: true}
