# Continues BERT-tiny on as many of four workers as there are.
resources:
  - ../../base/mpijob
patches:
  - target: {kind: MPIJob}
    patch: |-
      - {op: replace, path: /metadata/name, value: tfbert-pretrain-elastic}
      - {op: replace, path: /spec/mpiReplicaSpecs/Worker/replicas, value: 4}
      - {op: replace, path: /spec/launcherCreationPolicy, value: AtStartup}
      - op: replace
        path: /spec/mpiReplicaSpecs/Launcher/template/spec/containers/0/command
        value: [tini, --, tfbert-launcher, --min-workers, "1"]
      - op: replace
        path: /spec/mpiReplicaSpecs/Launcher/template/spec/containers/0/args
        value: [tfbert, pretrain, --init-from, google/bert_uncased_L-2_H-128_A-2, --train, corpus,
                --total-batch-size, "256", --accumulate, "4", --epochs, "3", --output, runs/pretrain-elastic]
