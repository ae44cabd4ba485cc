"""Multiplies two large matrices until it is ended, and reports each product's FLOPs as its tokens.

python benchmarks/matmul.py FOLDER PRECISION
"""

import json
import sys
from pathlib import Path

from tfbert.commands.process import prepare_for_tensorflow

SIZE = 3600  # No power of two: such rows collide in the cache, and the product is half as fast.


def main() -> None:
    prepare_for_tensorflow()
    import tensorflow as tf

    multiply = tf.function(tf.matmul)
    first, second = (tf.random.normal([SIZE, SIZE], dtype=sys.argv[2]) for _ in range(2))
    while True:
        corner = float(multiply(first, second)[0, 0])
        with (Path(sys.argv[1]) / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"tokens": 2 * SIZE**3, "loss": corner}) + "\n")


if __name__ == "__main__":
    main()
