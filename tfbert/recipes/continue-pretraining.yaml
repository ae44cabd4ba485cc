# tfbert pretrain: adapt BERT-base to your own text. Customary settings; not run at full size.
init-from: google-bert/bert-base-uncased
optimizer: adamw
learning-rate: 5e-5
total-batch-size: 256
max-length: 128
epochs: 3
