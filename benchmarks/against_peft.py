"""Short `--peft` runs on pretrained models, exported and loaded by peft and transformers in fp32.

python benchmarks/against_peft.py      # needs torch, transformers and peft
"""

import importlib.metadata
import tempfile
from pathlib import Path

import torch

import jaxmp
import peft
from against_transformers import LIMIT, TEXTS, load_peer
from common import RESULTS, write_results
from jaxmp.cli import main as command

NAMES = ("openai-community/gpt2", "google-t5/t5-small", "google-bert/bert-base-uncased")
TRAIN = "--steps 4 --global-batch 1 --model.sequence-length 32 --val-fraction 0 --mesh.data 1"


def run(line):
    if command(line.split()):
        raise SystemExit(f"jaxmp {line} failed.")


def difference(model, peer, tokenizer):
    """The largest at any token of a padded batch."""
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False)
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    decoder = {"decoder_input_ids": ids} if model.config.family == "t5" else {}
    ours = model(*[ids.numpy()] * len(model.INPUTS), mask.numpy())
    theirs = peer(**inputs, **decoder).logits[:, -ids.shape[1] :]
    return float(abs(ours - theirs.numpy())[mask.numpy() > 0].max())


def compare(name, kind, folder):
    run(f"train --init-from {name} --peft {kind} {TRAIN} --precision fp32 --out {folder}/run")
    run(f"export {folder}/run {folder}/adapter --adapter")
    model = jaxmp.load_pretrained(folder / "run")
    base, tokenizer = load_peer(model.config.family, name)
    row = {"from_the_base": difference(model, base, tokenizer)}
    adapted = peft.PeftModel.from_pretrained(base, folder / "adapter").eval()
    row["adapter"] = difference(model, adapted, tokenizer)
    if kind != "ptuning":
        run(f"export {folder}/run {folder}/merged")
        row["merged"] = difference(model, *load_peer(model.config.family, folder / "merged"))
    return row


def main():
    torch.set_grad_enabled(False)
    rows = {}
    for name, kind in ((name, kind) for name in NAMES for kind in ("lora", "ia3", "ptuning")):
        with tempfile.TemporaryDirectory() as folder:
            rows[f"{name} {kind}"] = compare(name, kind, Path(folder))
        print(name, kind, rows[f"{name} {kind}"], flush=True)
    write_results(
        RESULTS / "against_peft.json", {"peft": importlib.metadata.version("peft"), **rows}
    )
    if any(max(row["adapter"], row.get("merged", 0)) >= LIMIT for row in rows.values()):
        raise SystemExit(f"Some logits differ by {LIMIT} or more.")


if __name__ == "__main__":
    main()
