# tfbert pretrain --init-from PHASE1: second phase, base or large. NVIDIA's published settings; not run at full size.
max-length: 512
max-predictions: 80
total-batch-size: 32768
batching: pack
steps: 1563
learning-rate: 4e-3
warmup-ratio: 0.128
checkpoint-every: 100
log-every: 1
