"""Made `index/`: an index of version 1, by the starting model of `abstaining/`.

Never run it again for that folder: python -m tests.stored.make_index FOLDER
"""

import json
import sys
from pathlib import Path

import tfbert
from tests.tasks.classify.tickets import draw_tickets

MODEL = Path(__file__).with_name("abstaining") / "start"

if __name__ == "__main__":
    folder = Path(sys.argv[1])
    *rows, asked = draw_tickets(13, 0)
    tfbert.load(MODEL).index([{"id": number, "text": row["text"]} for number, row in enumerate(rows)], folder)
    answers = {way: tfbert.search(folder, asked["text"], retriever=way, top_k=3) for way in ("vectors", "bm25")}
    record = json.loads((folder / "index.json").read_text())
    (folder / "index.json").write_text(json.dumps(record | {"model": "start"}, indent=2) + "\n")
    (folder / "expected.json").write_text(json.dumps({"query": asked["text"], "answers": answers}, indent=1) + "\n")
    for lock in folder.rglob("*.lock"):
        lock.unlink()
