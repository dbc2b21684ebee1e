"""Trains and measures a classifier with transformers: the peer that classification.py runs.

python benchmarks/torch_classifier.py MODEL FOLDER TOKENS EPOCHS

With 0 epochs it only measures MODEL. The optimizer and its schedule are those of `jaxmp train`.
"""

import csv
import json
import math
import sys
import time
from pathlib import Path

import sklearn
import torch
import transformers
from sklearn import metrics

BATCH, RATE = 32, 3e-4


def read(path):
    with path.open(newline="") as file:
        return list(csv.reader(file))[1:]


def train(model, inputs, rows, epochs):
    steps = math.ceil(epochs * len(rows) / BATCH)
    groups = [
        {"params": [x for x in model.parameters() if x.ndim > 1], "weight_decay": 0.01},
        {"params": [x for x in model.parameters() if x.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, RATE, fused=True)
    schedule = transformers.get_scheduler(
        "cosine_with_min_lr", optimizer, steps // 10, steps, {"min_lr_rate": 0.1}
    )
    model.train()
    for batch in torch.cat([torch.randperm(len(rows)) for _ in range(epochs)]).split(BATCH):
        model(**inputs([rows[number] for number in batch])).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def main(name, folder, tokens, epochs):
    start, rows, test = time.perf_counter(), read(folder / "train.csv"), read(folder / "test.csv")
    torch.manual_seed(0)
    labels = sorted({label for _, label in rows})
    head = {"id2label": dict(enumerate(labels))} if epochs else {}
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name, **head)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    numbers = {label: number for number, label in model.config.id2label.items()}

    def inputs(batch):
        options = {"padding": True, "truncation": True, "max_length": tokens}
        encoded = tokenizer([text for text, _ in batch], return_tensors="pt", **options)
        return {**encoded, "labels": torch.tensor([numbers[label] for _, label in batch])}

    found = {}
    if epochs:
        train(model, inputs, rows, epochs)
        found["train_seconds"] = round(time.perf_counter() - start)
    with torch.no_grad():
        batches = (inputs(test[first : first + BATCH]) for first in range(0, len(test), BATCH))
        logits = torch.cat([model.eval()(**batch).logits for batch in batches])
    true, predicted = [numbers[label] for _, label in test], logits.argmax(1)
    found |= {
        "count": len(true),
        "loss": round(metrics.log_loss(true, logits.double().softmax(1)), 6),
        "accuracy": round(metrics.accuracy_score(true, predicted), 6),
        "macro_f1": round(metrics.f1_score(true, predicted, average="macro"), 6),
        "versions": {x.__name__: x.__version__ for x in (torch, transformers, sklearn)},
    }
    print(json.dumps(found))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]))
