# An idle pod on the volume, for `kubectl cp` and `kubectl exec`.
apiVersion: v1
kind: Pod
metadata:
  name: tfbert-shell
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
    - name: shell
      image: tfbert:cpu
      command: [tini, --, sleep, infinity]
      workingDir: /data
      env:
        - {name: TFBERT_CACHE, value: /data/cache/tfbert}
        - {name: HF_HOME, value: /data/cache/huggingface}
      resources:
        requests: {cpu: 100m, memory: 1Gi}
        limits: {cpu: "4", memory: 8Gi}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: data, mountPath: /data}
  volumes:
    - name: data
      persistentVolumeClaim: {claimName: tfbert}
