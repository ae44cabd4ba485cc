# Checks a cluster's collectives. Overlays give it another name and command. `tfbert k8s` prints the same job.
apiVersion: kubeflow.org/v2beta1
kind: MPIJob
metadata:
  name: tfbert-doctor
spec:
  slotsPerWorker: 1
  sshAuthMountPath: /home/tfbert/.ssh
  launcherCreationPolicy: WaitForWorkersReady
  runPolicy:
    # The operator cannot tell a mistake from a fault, so this is low. The launcher itself resumes after a lost worker.
    backoffLimit: 3
    # Workers idle in sshd, and would hold their nodes after the job.
    cleanPodPolicy: Running
  mpiReplicaSpecs:
    Launcher:
      replicas: 1
      # Each attempt gets a pod of its own, whose log stays.
      restartPolicy: Never
      template:
        spec:
          terminationGracePeriodSeconds: 120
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
            - name: launcher
              image: tfbert:cpu
              command: [tini, --, tfbert-launcher]
              args: [tfbert, doctor, --self-test]
              workingDir: /data
              # Ranks get the launcher's environment, not their own pod's.
              env:
                - {name: TFBERT_CACHE, value: /data/cache/tfbert}
                - {name: HF_HOME, value: /data/cache/huggingface}
                # TensorFlow would start a thread for each core of the node. Keep it at a worker's CPUs for each slot.
                - {name: TF_NUM_INTRAOP_THREADS, value: "4"}
                - {name: TFBERT_RETRIES, value: "20"}
              resources:
                requests: {cpu: 500m, memory: 2Gi}
                limits: {cpu: "2", memory: 8Gi}
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: data, mountPath: /data}
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: tfbert}
    Worker:
      replicas: 2
      # The operator does not replace a pod that has failed, so its container must restart in place.
      restartPolicy: OnFailure
      template:
        spec:
          # Must cover one step and one save.
          terminationGracePeriodSeconds: 120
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
            - name: worker
              image: tfbert:cpu
              command: [tini, --, tfbert-worker]
              workingDir: /data
              # The pod is not ready until this has passed. A readiness probe would fill sshd's log.
              startupProbe:
                tcpSocket: {port: 2222}
                periodSeconds: 2
                failureThreshold: 60
              # Requests default to the limits, which puts the pod last in line when a node runs short of memory.
              resources:
                limits: {cpu: "4", memory: 16Gi}
              securityContext:
                allowPrivilegeEscalation: false
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: data, mountPath: /data}
                - {name: shared-memory, mountPath: /dev/shm}
          volumes:
            - name: data
              persistentVolumeClaim: {claimName: tfbert}
            # NCCL needs more than a container's 64 MB.
            - name: shared-memory
              emptyDir: {medium: Memory, sizeLimit: 2Gi}
