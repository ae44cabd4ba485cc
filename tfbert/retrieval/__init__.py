"""Finding texts again: by their words, by their vectors, and by both in an index. Nothing here loads TensorFlow."""
