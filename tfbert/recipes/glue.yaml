# tfbert finetune classify: a GLUE task from BERT-base. Customary settings; not run at full size.
init-from: google-bert/bert-base-uncased
learning-rate: 2e-5
total-batch-size: 32
max-length: 128
epochs: 3
