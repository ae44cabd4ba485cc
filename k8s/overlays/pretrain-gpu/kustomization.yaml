# The first phase of BERT-base from scratch, on two workers of four GPUs.
resources:
  - ../../base/mpijob
components:
  - ../../components/gpu
patches:
  - target: {kind: MPIJob}
    patch: |-
      - {op: replace, path: /metadata/name, value: tfbert-pretrain-gpu}
      - op: replace
        path: /spec/mpiReplicaSpecs/Launcher/template/spec/containers/0/args
        value: [tfbert, pretrain, --config, pretrain-base-phase1, --vocab, vocab.txt, --train, corpus,
                --accumulate, "128", --output, runs/pretrain-gpu]
