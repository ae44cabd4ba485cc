# Fine-tunes BERT-base on SQuAD 1.1, on one worker of four GPUs.
resources:
  - ../../base/mpijob
components:
  - ../../components/gpu
patches:
  - target: {kind: MPIJob}
    patch: |-
      - {op: replace, path: /metadata/name, value: tfbert-squad}
      - {op: replace, path: /spec/mpiReplicaSpecs/Worker/replicas, value: 1}
      - op: replace
        path: /spec/mpiReplicaSpecs/Launcher/template/spec/containers/0/args
        value: [tfbert, finetune, qa, --config, squad1, --train, squad/train-v1.1.json, --eval, squad/dev-v1.1.json,
                --output, runs/squad]
