"""From a file's bytes to records with named fields, whose meaning `tfbert.formats` knows. Nothing imports TensorFlow.

`lines` turns bytes into numbered lines. `delimited`, `json_files` and `tables` turn those, or a workbook or a Parquet
file, into `records`. `skimming` counts the plain rows among them in bulk. `corpus` and `inputs` read texts that have
no labels. A `Reading` goes through them all: it decides what becomes of a bad record, and tells how a file was read.
"""
