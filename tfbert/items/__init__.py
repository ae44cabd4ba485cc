"""What each task learns from, read from any format and checked. Training and `inspect` both read through here.

`labelled`, `tagged`, `questions` and `pairs` find the columns of the plain table, as which `tfbert.formats` gives every
file. `checks` refuses what would be misread without a word. Nothing here imports TensorFlow.
"""
