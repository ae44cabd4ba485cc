# Adds a version to the folder that the server watches.
apiVersion: batch/v1
kind: Job
metadata:
  name: tfbert-export
spec:
  backoffLimit: 2
  ttlSecondsAfterFinished: 3600
  template:
    spec:
      restartPolicy: Never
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
        - name: export
          image: tfbert:cpu
          command: [tini, --, tfbert]
          args: [export, runs/squad, --output, serving/bert]
          workingDir: /data
          env:
            - {name: TFBERT_CACHE, value: /data/cache/tfbert}
            - {name: HF_HOME, value: /data/cache/huggingface}
          resources:
            limits: {cpu: "2", memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /data}
      volumes:
        - name: data
          persistentVolumeClaim: {claimName: tfbert}
