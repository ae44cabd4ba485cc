# Holds data, caches, runs and exports. It is in no job's kustomization, so that deleting a job leaves it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tfbert
spec:
  # Add a storageClassName if the default class cannot be mounted on several nodes, or has no file locks.
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 200Gi
