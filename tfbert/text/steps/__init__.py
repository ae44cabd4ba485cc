"""The steps of a tokenizer.json in TensorFlow ops. Each works on all characters of a batch of texts at once."""
