"""Jobs for a cluster's scheduler, as the text that its own tool submits. Nothing here needs TensorFlow."""
