# Continues BERT-tiny on the text in corpus/, on two workers of four cores.
resources:
  - ../../base/mpijob
patches:
  - target: {kind: MPIJob}
    patch: |-
      - {op: replace, path: /metadata/name, value: tfbert-pretrain-cpu}
      - op: replace
        path: /spec/mpiReplicaSpecs/Launcher/template/spec/containers/0/args
        value: [tfbert, pretrain, --init-from, google/bert_uncased_L-2_H-128_A-2, --train, corpus,
                --total-batch-size, "256", --accumulate, "4", --epochs, "3", --output, runs/pretrain-cpu]
