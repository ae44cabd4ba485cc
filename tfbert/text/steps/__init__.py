"""The steps of a tokenizer.json in TensorFlow's own ops. Each works on all characters of a batch at once."""
