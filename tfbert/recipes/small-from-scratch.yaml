# tfbert pretrain --model tiny: minutes on a CPU, for about 10 MB of text. Chosen after benchmarks/lamb_variants.py.
init: local
nsp: false
dropout: 0
max-length: 32
mask-prob: 0.15
batching: pack
num-buckets: 3
total-batch-size: 64
epochs: 2
learning-rate: 1.3e-2
schedule: linear
max-trust-ratio: 0.1
