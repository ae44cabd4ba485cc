# tfbert pretrain: BERT from scratch with LAMB, in NVIDIA's two phases. Also for --model large. Not run at full size.
model: base
init: bert
dropout: 0.1
mask-prob: 0.15
batching: pack
accumulate: auto
schedule: linear
checkpoint-every: 100
log-every: 1
phases:
  - steps: 7038
    max-length: 128
    max-predictions: 20
    total-batch-size: 65536
    learning-rate: 6e-3
    warmup-ratio: 0.2843
  - steps: 1563
    max-length: 512
    max-predictions: 80
    total-batch-size: 32768
    learning-rate: 4e-3
    warmup-ratio: 0.128
