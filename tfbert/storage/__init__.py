"""Object storage. All other code reads and writes local copies, which this package fetches and sends."""

from tfbert.storage.bucket import Bucket, check_url
from tfbert.storage.copies import on_disk
from tfbert.storage.uploads import destination

__all__ = ["Bucket", "check_url", "destination", "on_disk"]
