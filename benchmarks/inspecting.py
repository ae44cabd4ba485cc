"""Times `tfbert inspect` against a script that reads the same file with pandas, both as whole processes.

    python benchmarks/inspecting.py FOLDER [--rows 1000000] [--only NAME ...]

The files are written to FOLDER once. A time is the least of three turns, in seconds of the processor.
"""

import argparse
import multiprocessing
import os
import random
import subprocess
import sys
from pathlib import Path

# By the file's name: the task, the flags of `inspect`, and how pandas reads it.
CASES = {
    "classes.csv": ("classify", [], "read_csv(path)"),
    "classes.tsv": ("classify", [], "read_csv(path, sep='\\t')"),
    "classes.jsonl": ("classify", [], "read_json(path, lines=True)"),
    "classes.parquet": ("classify", [], "read_parquet(path)"),
    "irregular.csv": ("classify", ["--skip-bad-records"], "read_csv(path, skiprows=1, on_bad_lines='skip')"),
    "labels.csv": ("classify", ["--multi-label"], "read_csv(path)"),
    "numbered.csv": ("classify", ["--label-names", ",".join("abcdefghijklmnopqrst")], "read_csv(path)"),
    "columns.csv": ("classify", ["--multi-label", "--label-column", "a,b,c,d"], "read_csv(path)"),
    "verdicts.csv": ("classify", [], "read_csv(path)"),
    "spaced.csv": ("classify", [], "read_csv(path, skipinitialspace=True)"),
    "ours.csv": ("classify", [], "read_csv(path)"),
    "classes.xlsx": ("classify", [], "read_excel(path)"),
    "scores.csv": ("classify", ["--regression"], "read_csv(path)"),
    "pairs.csv": ("embed", [], "read_csv(path)"),
    "pairs.jsonl": ("embed", [], "read_json(path, lines=True)"),
    "pairs.parquet": ("embed", [], "read_parquet(path)"),
    "tags.jsonl": ("tag", [], "read_json(path, lines=True)"),
    "spans.jsonl": ("tag", [], "read_json(path, lines=True)"),
    "questions.jsonl": ("qa", [], "read_json(path, lines=True)"),
}


def write(path: Path, rows: int) -> None:
    import pandas

    draw = random.Random(0)
    words = ["".join(draw.choices("abcdefghijklmnoprstué", k=draw.randint(2, 9))) for _ in range(5000)]
    words += [f"{word}," for word in words[:200]]
    if path.stem == "irregular":
        words += ['"so"', "\n", "\r\n"] * 30

    def texts() -> list[str]:
        return [" ".join(draw.choices(words, k=draw.randint(4, 24))) for _ in range(rows)]

    if path.stem == "pairs":
        frame = pandas.DataFrame({"anchor": texts(), "positive": texts()})
    elif path.stem == "tags":
        tokens = [text.split() for text in texts()]
        tags = [draw.choices(["O", "B-PER", "B-LOC"], [18, 1, 1], k=len(row)) for row in tokens]
        frame = pandas.DataFrame({"tokens": tokens, "tags": tags})
    elif path.stem == "spans":
        frame = pandas.DataFrame({"text": texts()})
        frame["spans"] = [[{"start": 0, "end": text.index(" "), "label": "PER"}] for text in frame.text]
    elif path.stem == "questions":
        frame = pandas.DataFrame({"question": texts(), "context": texts()})
        frame["answers"] = [{"text": text.split()[:1], "answer_start": [0]} for text in frame.context]
    elif path.stem == "columns":
        frame = pandas.DataFrame({"text": texts()} | {name: draw.choices([0, 1], k=rows) for name in "abcd"})
    else:
        lists = [",".join(draw.sample(words[:20], draw.randint(1, 3))) for _ in range(500)]
        scores = [number / 10**5 for number in range(5 * 10**5)]
        labels = {"scores": scores, "labels": lists, "numbered": range(20)}
        frame = pandas.DataFrame({"text": texts(), "label": draw.choices(labels.get(path.stem, words[:20]), k=rows)})
        if path.stem == "verdicts":
            frame["status"] = draw.choices(["accepted", "done"], k=rows)
    if path.suffix == ".parquet":
        frame.to_parquet(path)
    elif path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    elif path.suffix == ".xlsx":
        frame.to_excel(path, index=False)
    elif path.stem == "spaced":
        path.write_text("text, label\n" + "".join(f'"{text}", {label}\n' for text, label in frame.values))
    elif path.stem == "ours":  # As `predict` and `select` write their header.
        path.write_text('text,"label"\n' + frame.to_csv(index=False, header=False))
    elif path.stem == "irregular":  # Joined exports below a title, with stray quotes, empty rows and bad ones.
        odd = f'a 5" disk,{words[0]}\n\n,\none, cell, too many\n'
        parts = (frame[start : start + 1000].to_csv(index=False) for start in range(0, rows, 1000))
        path.write_bytes(f"Our reviews\n{odd.join(parts)}".encode())
    else:
        frame.to_csv(path, index=False, sep="\t" if path.suffix == ".tsv" else ",")


def measure(*arguments: object) -> tuple[float, float]:
    """A Python process's seconds, and its most memory in MiB."""
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{command} failed.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    args = parser.parse_args()
    (folder := args.folder / str(args.rows)).mkdir(parents=True, exist_ok=True)
    for name in args.only:
        task, flags, call = CASES[name]
        path = folder / name
        if not path.exists():
            with multiprocessing.Pool(1) as pool:  # A child's memory counts that of its parent.
                pool.apply(write, [path, args.rows])
        inspect = ["-m", "tfbert", "inspect", task, "--train", path, *flags]
        script = ["-c", f"import pandas; path = {str(path)!r}; pandas.{call}"]
        turns = [(measure(*inspect), measure(*script)) for _ in range(args.turns)]
        (ours, memory), (theirs, _) = map(min, zip(*turns, strict=True))
        print(f"{name:16} {ours:5.2f} s, pandas {theirs:5.2f} s: {ours / theirs:.1f} times, in {memory:.0f} MiB")


if __name__ == "__main__":
    main()
