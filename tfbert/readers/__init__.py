"""Readers of the input files that people have. They take local paths, and none imports TensorFlow.

They stand on each other in three layers:

1. `lines` turns a file's bytes into numbered lines.
2. `delimited`, `json_files` and `tables` turn those, or a workbook or a Parquet file, into `records` with named fields.
3. `corpus`, `labelled`, `tagged`, `pairs`, `squad` and `inputs` turn records or lines into a command's items. They draw
   on the formats in `conll`, `spans`, `beir`, `texts` and `labels`.

A `Reading` goes through all three. It decides what becomes of a bad record, and tells the user how a file was read.
"""
