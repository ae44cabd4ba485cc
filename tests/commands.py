"""Runs several commands in one process, so that a Horovod job starts only once. Takes a JSON file that lists them."""

import json
import os
import sys
from pathlib import Path

from tests.ranks import import_tensorflow
from tfbert.cli.main import main

if __name__ == "__main__":
    import_tensorflow().config.run_functions_eagerly("EAGERLY" in os.environ)
    for arguments in json.loads(Path(sys.argv[1]).read_text()):
        try:
            main(arguments)
        except SystemExit as stop:
            if stop.code:
                raise
