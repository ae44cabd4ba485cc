# tfbert finetune qa: SQuAD 1.1 from BERT-base. Customary settings; not run at full size.
init-from: google-bert/bert-base-uncased
learning-rate: 5e-5
total-batch-size: 32
max-length: 384
overlap: 128
epochs: 2
