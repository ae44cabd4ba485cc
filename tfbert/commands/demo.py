"""From raw text to a SavedModel that fills masks, in a few minutes, with nothing to download."""

import json
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tfbert import files
from tfbert.commands.doctor import probe_horovod
from tfbert.commands.python_prose import python_prose
from tfbert.console import log
from tfbert.distributed.devices import count_gpus, hide_gpus
from tfbert.errors import TfbertError, UserError
from tfbert.run_folder import RunFolder

VOCABULARY_SIZE = 2000
FLAGS = "--model modern-tiny --max-length 32 --batching pack --num-buckets 1 --total-batch-size 40"
_BERT_FLAGS = (  # A demo that began with them resumes with them.
    "--model tiny --init local --no-nsp --dropout 0 --max-length 32 --num-buckets 3 --mask-prob 0.2 "
    "--total-batch-size 64 --learning-rate 1.5e-2 --max-trust-ratio 0.1"
)
PROMPTS = (
    "Return [MASK] if the object is a string.",
    "An exception is [MASK] if the file does not exist.",
    "This method should [MASK] called only once.",
    "Return the number [MASK] bytes in the buffer.",
    "The first [MASK] must be an integer.",
)


def run_demo(output: Path, steps: int) -> str:
    """Runs the demo in `output`, or resumes it there, and returns what it found."""
    output = output.expanduser()
    train, held_out, vocab, run = (output / name for name in ("train.txt", "held-out.txt", "vocab.txt", "run"))
    prompts = output / "demo-prompts.jsonl"
    if not prompts.exists() and any(path.exists() for path in (train, held_out, vocab, run, output / "export")):
        raise UserError(f"{output} holds files that the demo would overwrite. Choose another --output.")
    files.write_text(prompts, "".join(json.dumps({"text": text}) + "\n" for text in PROMPTS))

    with ThreadPoolExecutor() as pool:
        horovod = pool.submit(probe_horovod)
        hide_gpus()  # They are for the ranks.
        if not vocab.exists():
            _make_corpus(train, held_out, vocab)
    launcher = ["-m", "horovod.runner.launch", "--gloo", "-np", "2", sys.executable]
    if not horovod.result().get("gloo"):
        log.info("Horovod is not there, so this runs in one process. `tfbert install-horovod` builds it.")
        launcher = []
    elif count_gpus() == 1:
        log.info("Each rank needs a GPU of its own, so this runs in one process.")
        launcher = []
    folder = RunFolder(run)
    flags = _BERT_FLAGS if folder.has_progress and folder.read_record()["settings"]["model"] == "tiny" else FLAGS
    arguments = [
        *("pretrain", "--train", str(train), "--eval", str(held_out), "--vocab", str(vocab), "--output", str(run)),
        *("--steps", str(steps), *flags.split()),
    ]
    log.info(f"$ {'horovodrun -np 2 ' if launcher else ''}tfbert {shlex.join(arguments)}")
    _run([sys.executable, *launcher, "-m", "tfbert", *arguments])
    return _report(run, output / "export")


def _make_corpus(train: Path, held_out: Path, vocab: Path) -> None:
    from tfbert.text import learn_vocabulary

    documents = list(python_prose())
    kept = [document for index, document in enumerate(documents) if index % 20]
    files.write_text(train, "\n\n".join(kept) + "\n")
    files.write_text(held_out, "\n\n".join(documents[::20]) + "\n")
    log.info(f"Learning a vocabulary from {train.stat().st_size / 1e6:.1f} MB of Python's own documentation.")
    learn_vocabulary(kept, VOCABULARY_SIZE).save_tokens(vocab)


def _run(command: list[str]) -> None:
    """Shows the command's messages without horovodrun's prefixes. Its result is read from the run folder."""
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr or ():
            log.info(re.sub(r"^\[\d+\]<stderr>:", "", line.rstrip()))
    if process.returncode:
        raise (UserError if process.returncode == 2 else TfbertError)("Training failed; its message is above.")


def _report(run: Path, exports: Path) -> str:
    import tensorflow as tf

    from tfbert.commands.export import export

    log.info(f"$ tfbert {shlex.join(['export', str(run), '--output', str(exports), '--top-k', '3'])}")
    version = export(str(run), {"output": str(exports), "top_k": 3})
    saved_model = tf.saved_model.load(str(version))
    found = saved_model.signatures["serving_default"](text=tf.constant(PROMPTS))
    scores = files.read_json(run / "eval.json")
    lines = [
        "",
        f"Held-out loss:              {scores['mlm_loss']:.2f}  ({scores['mlm_accuracy']:.0f}% of tokens right)",
        f"Guessing by word frequency: {scores['word_frequency_loss']:.2f}",
        "",
        f"The SavedModel in {version} answers:",
    ]
    for text, tokens, shares in zip(PROMPTS, found["tokens"].numpy(), found["scores"].numpy(), strict=True):
        guesses = zip(tokens, shares, strict=True)
        lines.append(f"{text:52}" + ", ".join(f"{token.decode()} {share:.0%}" for token, share in guesses))
    return "\n".join(lines)
