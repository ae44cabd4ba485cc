# tfbert pretrain: BERT-base from scratch with LAMB, first phase. NVIDIA's published settings; not run at full size.
model: base
init: bert
dropout: 0.1
max-length: 128
mask-prob: 0.15
max-predictions: 20
total-batch-size: 65536
batching: pack
steps: 7038
learning-rate: 6e-3
schedule: linear
warmup-ratio: 0.2843
checkpoint-every: 100
log-every: 1
