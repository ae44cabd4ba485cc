# For a job whose paths are all URLs. Each pod keeps its copies on its node's disk, and reaches the bucket as `tfbert`.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: MPIJob}
    patch: |-
      - {op: replace, path: /spec/mpiReplicaSpecs/Launcher/template/spec/volumes/0, value: {name: data, emptyDir: {}}}
      - {op: replace, path: /spec/mpiReplicaSpecs/Worker/template/spec/volumes/0, value: {name: data, emptyDir: {}}}
      - {op: add, path: /spec/mpiReplicaSpecs/Launcher/template/spec/serviceAccountName, value: tfbert}
      - {op: add, path: /spec/mpiReplicaSpecs/Worker/template/spec/serviceAccountName, value: tfbert}
      - op: add
        path: /spec/mpiReplicaSpecs/Worker/template/spec/containers/0/resources/limits/ephemeral-storage
        value: 100Gi
