"""What scripts/check-wheel runs in an empty folder, with the installed package and none of the tests' libraries."""

import http.client
import importlib
import json
import pkgutil
import random
import sys
from pathlib import Path

import tfbert
from tfbert.cli.main import main
from tfbert.commands.process import prepare_for_tensorflow

WORDS = [first + second for first in "bdfgklmnprst" for second in "aeiou"]
SHAPE = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}


def run(command):
    print(f"$ tfbert {command}", file=sys.stderr)
    try:
        main(command.split())
    except SystemExit as stop:
        if stop.code:
            raise


def write_unigram(path):
    """Many of its ways to split a word tie, but for rounding."""
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    pieces = [*special, "▁", *".abdefgiklmnoprstu", *WORDS, *(word[::-1] for word in WORDS)]
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    metaspace = {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True}
    content = {
        "added_tokens": [{"id": index, "content": name, "special": True} | flags for index, name in enumerate(special)],
        "normalizer": {"type": "NFKC"},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, metaspace]},
        "post_processor": {"type": "BertProcessing", "sep": ["</s>", 2], "cls": ["<s>", 0]},
        "model": {"unk_id": 3, "vocab": [[piece, -1 - index % 5 / 7] for index, piece in enumerate(pieces)]},
    }
    path.write_text(json.dumps(content))


def check(name, family, flags, lines):
    """Trains, saves and exports; then the graph must read every text as a corpus is read for training."""
    import tensorflow as tf

    from tfbert.modeling import ModelFolder
    from tfbert.text import Tokenizer

    Path("config.json").write_text(json.dumps({"model_type": family, "max_position_embeddings": 40, **SHAPE}))
    tf.config.run_functions_eagerly(name != "wordpiece")  # One traced step is enough.
    briefly = "--max-length 32 --num-buckets 1 --steps 2"
    run(f"pretrain --train train.txt --model config.json {flags} {briefly} --output {name}")
    tf.config.run_functions_eagerly(False)
    run(f"export {name} --output serving/{name}")
    saved = tf.saved_model.load(f"serving/{name}/1")
    answer = saved.signatures["serving_default"](text=tf.constant(["ba [MASK] 一😀"]))
    assert answer["scores"].numpy().min() > 0
    if name == "wordpiece":
        with tfbert.serve(f"serving/{name}", port=0) as url:
            connection = http.client.HTTPConnection(url.removeprefix("http://"))
            for request in (("GET", "/"), ("POST", f"/v1/models/{name}:predict", '{"instances": ["ba [MASK]"]}')):
                connection.request(*request)
                response = connection.getresponse()
                assert (response.status, bool(response.read())) == (200, True)

    vocabulary = ModelFolder(Path(name, "model")).vocabulary()
    points = [*range(0xD800), *range(0xE000, 0x20000), *range(0x20000, 0x110000, 61)]
    texts = tf.constant([*lines, *(f"ba{chr(point)}be" for point in points)])
    served, prepared = Tokenizer(vocabulary, True).tokenize(texts), Tokenizer(vocabulary).in_bulk()(texts)
    rows = zip(texts.numpy(), served.to_list(), prepared.to_list(), strict=True)
    assert not (differing := [text.decode() for text, first, second in rows if first != second]), ascii(differing[:9])


if __name__ == "__main__":
    assert Path(tfbert.__file__).is_relative_to(sys.prefix), tfbert.__file__
    prepare_for_tensorflow()
    for module in pkgutil.walk_packages(tfbert.__path__, "tfbert."):
        if not module.name.endswith(("__main__", ".horovod")):
            importlib.import_module(module.name)
    draw = random.Random(0)
    lines = [" ".join("".join(draw.choices(WORDS, k=draw.randint(1, 4))) for _ in range(5)) + "." for _ in range(200)]
    Path("train.txt").write_text("\n\n".join(map("\n".join, zip(lines[::2], lines[1::2], strict=True))) + "\n")
    Path("new.txt").write_text("Zorb\n")
    run("vocab --train train.txt --size 100 --output vocab.txt")
    run("vocab --train train.txt --size 300 --kind bpe --output bpe.json")
    write_unigram(Path("unigram.json"))
    check("wordpiece", "modernbert", "--vocab vocab.txt", lines)
    check("added", "bert", "--vocab vocab.txt --add-tokens new.txt", lines)
    check("bpe", "roberta", "--vocab bpe.json", lines)
    check("unigram", "xlm-roberta", "--vocab unigram.json", lines)
    print("The installed package trains, saves and exports with each kind of tokenizer.")
