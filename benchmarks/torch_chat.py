"""Fine-tunes with transformers and peft in fp32: the peer that chat_fine_tuning.py runs.

python benchmarks/torch_chat.py MODEL FOLDER
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import peft

NO_LOSS = -100


def unpacked(batch):
    """Returns the ids and labels of a packed batch, with each conversation in a row of its own."""
    ids, labels = [], []
    for row, segments in enumerate(batch["segment_ids"]):
        for span in np.split(np.arange(len(segments)), np.flatnonzero(np.diff(segments)) + 1):
            inputs, targets, mask = (batch[name][row, span] for name in ("ids", "targets", "mask"))
            if mask.any():  # transformers shifts the labels itself, so it takes one more token.
                ids.append(torch.tensor([*inputs, targets[-1]]).long())
                labels.append(torch.tensor([NO_LOSS, *np.where(mask, targets, NO_LOSS)]).long())
    return pad_sequence(ids, True), pad_sequence(labels, True, NO_LOSS)


def main(name, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    if (folder / "adapter").exists():
        model = peft.PeftModel.from_pretrained(model, folder / "adapter", is_trainable=True)
    settings = json.loads((folder / "optimizer.json").read_text())
    trained = [x for x in model.train().parameters() if x.requires_grad]
    groups = [
        {"params": [x for x in trained if x.ndim > 1], "weight_decay": settings["weight_decay"]},
        {"params": [x for x in trained if x.ndim == 1], "weight_decay": 0.0},
    ]
    betas = settings["b1"], settings["b2"]
    optimizer = torch.optim.AdamW(groups, betas=betas, eps=settings["eps"], fused=True)
    stored, losses = dict(np.load(folder / "batches.npz")), []
    for step, rate in enumerate(stored["rates"].tolist()):
        ids, labels = unpacked({name: x[step] for name, x in stored.items()})
        loss = model(input_ids=ids, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, settings["clip_norm"])
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    versions = {x.__name__: x.__version__ for x in (torch, transformers, peft)}
    print(json.dumps({"losses": losses, "versions": versions}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
