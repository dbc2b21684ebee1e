"""Trains a classifier of support tickets, measures it, and labels new tickets with it.

python examples/classify_tickets.py [--base MODEL] [FLAGS OF jaxmp train]

The tickets are generated from the phrases below, which a model wrote. It downloads MiniLM, needs
jaxmp's hf extra, and takes a few minutes on a laptop.
"""

import argparse
import csv
import itertools
import random
import subprocess
import sys
import tempfile
from pathlib import Path

OPENINGS = ["", "Hello,", "Help:", "Sorry, but", "Once again", "Since Monday"]
CLOSINGS = ["", "Thanks.", "Why?", "Please fix it.", "Call me."]
PROBLEMS = {
    "billing": ["I was charged twice.", "my invoice is wrong.", "the refund has not come."],
    "delivery": ["my parcel is late.", "the box arrived crushed.", "the courier never rang."],
    "log in": ["my password is refused.", "my account is locked.", "I get no sign-in code."],
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--base", default="sentence-transformers/all-MiniLM-L6-v2")
options, train_flags = parser.parse_known_args()

tickets = [
    (" ".join(filter(None, parts)), label)
    for label, problems in PROBLEMS.items()
    for parts in itertools.product(OPENINGS, problems, CLOSINGS)
]
random.Random(0).shuffle(tickets)


def jaxmp(*arguments):
    subprocess.run([sys.executable, "-m", "jaxmp", *map(str, arguments)], check=True)


with tempfile.TemporaryDirectory() as folder:
    train, dev, test, new, run = (
        Path(folder, name) for name in ("train.csv", "dev.csv", "test.csv", "new.txt", "run")
    )
    for path, rows in ((test, tickets[3:43]), (dev, tickets[43:70]), (train, tickets[70:])):
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([("text", "label"), *rows])
    new.write_text("".join(f"{text}\n" for text, _ in tickets[:3]))

    data = "--data", train, "--val-data", dev
    jaxmp(
        "train",
        "--task",
        "classify",
        "--init-from",
        options.base,
        *data,
        "--out",
        run,
        *train_flags,
    )
    jaxmp("eval", run, "--data", test, "--checkpoint", "best")
    print("New tickets:", *tickets[:3], sep="\n", flush=True)
    jaxmp("predict", run, "--data", new, "--checkpoint", "best")
