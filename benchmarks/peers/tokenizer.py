"""Times `tokenizers` alone, with a tokenizer.json, on a folder of JSON Lines: no start-up, reading or writing."""

import json
import sys
import time
from pathlib import Path

import more_itertools
import tokenizers


def main() -> None:
    tokenizer, seconds = tokenizers.Tokenizer.from_file(sys.argv[1]), 0.0
    for path in sorted(Path(sys.argv[2]).iterdir()):
        with path.open(encoding="utf-8") as file:
            for texts in more_itertools.chunked((json.loads(line)["text"] for line in file), 256):
                began = time.process_time()
                tokenizer.encode_batch_fast(texts, add_special_tokens=False)  # Its quickest way: without offsets.
                seconds += time.process_time() - began
    print(json.dumps({"cpu_seconds": round(seconds, 1), "version": tokenizers.__version__}))


if __name__ == "__main__":
    main()
