# tfbert pretrain: ModernBERT-base's three phases, of 2 trillion tokens if sequences are full. Not run at full size.
# The published run differs: it had 22 layers (give its config.json as --model), StableAdamW and a growing batch, and
# its last phase fell as 1 - sqrt(t), which has the area of the (1 - t)^2 here.
model: modern-base
init: bert
optimizer: adamw
weight-decay: 0.0125  # The published 1e-5 is not multiplied by the rate.
mask-prob: 0.3
eval-mask-prob: 0.15
batching: pack
schedule: linear
phases:
  - steps: 364000
    max-length: 1024
    global-rope-theta: 10000
    total-batch-size: 4608
    learning-rate: 8e-4
    warmup-ratio: 0.00175
    decay-power: 0
  - steps: 53000  # A longer context.
    max-length: 8192
    global-rope-theta: 160000
    total-batch-size: 576
    learning-rate: 3e-4
    warmup-ratio: 0
  - steps: 10600  # The decay. Give it a mix that favours the best sources.
    decay-power: 2
