# Continues BERT-base on two workers of four GPUs, with no volume. Put your bucket's name in place of my-bucket.
resources:
  - ../../base/mpijob
components:
  - ../../components/gpu
  - ../../components/no-volume
patches:
  - target: {kind: MPIJob}
    patch: |-
      - {op: replace, path: /metadata/name, value: tfbert-continued}
      - op: replace
        path: /spec/mpiReplicaSpecs/Launcher/template/spec/containers/0/args
        value: [tfbert, pretrain, --config, continue-pretraining, --train, "s3://my-bucket/corpus",
                --output, "s3://my-bucket/runs/continued"]
