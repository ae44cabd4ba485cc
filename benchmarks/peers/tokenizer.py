"""Times transformers' tokenizer alone on a folder of JSON Lines: no start-up, reading or writing."""

import json
import sys
import time
from pathlib import Path

import transformers


def main() -> None:
    tokenizer, seconds = transformers.AutoTokenizer.from_pretrained(sys.argv[1]).backend_tokenizer, 0.0
    for path in sorted(Path(sys.argv[2]).iterdir()):
        with path.open(encoding="utf-8") as file:
            texts = [json.loads(line)["text"] for line in file]
        began = time.perf_counter()
        tokenizer.encode_batch_fast(texts, add_special_tokens=False)  # Its quickest way: on all cores, without offsets.
        seconds += time.perf_counter() - began
    print(json.dumps({"seconds": round(seconds, 1)}))


if __name__ == "__main__":
    main()
