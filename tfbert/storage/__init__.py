"""Where files come from and go to: local paths, buckets and Hugging Face's Hub. Other code works on local paths.

`find_files` and `on_disk` give an input's local paths, and fetch it if it is in a bucket. `destination` gives a local
file for a result, and sends it afterwards. `check_url` and `check_target` refuse a bad URL before any work is done.
`Bucket`, `lease` and `mirror` are for what lives in a bucket: a run, a cache, or a served model's versions.
"""

from tfbert.storage.bucket import Bucket, check_url
from tfbert.storage.copies import on_disk
from tfbert.storage.paths import find_files
from tfbert.storage.uploads import check_target, destination

__all__ = ["Bucket", "check_target", "check_url", "destination", "find_files", "on_disk"]
