"""Short `--peft` runs on pretrained models, exported and loaded by peft and transformers in fp32.

python benchmarks/against_peft.py [NAME...]      # needs torch, transformers and peft

The row written-by-peft goes the other way: jaxmp loads a random LoRA of every linear layer.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import jax
import torch

import jaxmp
import peft
from against_transformers import LIMIT, TEXTS, load_peer, update_results
from common import RESULTS
from jaxmp.cli import main as command

NAMES = ("openai-community/gpt2", "google-t5/t5-small", "google-bert/bert-base-uncased")
NAMES += ("HuggingFaceTB/SmolLM2-135M-Instruct",)
KINDS = ("lora", "ia3", "ptuning", "written-by-peft")
TRAIN = "--steps 4 --global-batch 1 --model.sequence-length 32 --val-fraction 0 --mesh.data 1"


def run(line):
    if command(line.split()):
        raise SystemExit(f"jaxmp {line} failed.")


def difference(model, peer, tokenizer):
    """The largest at any token of a padded batch."""
    inputs = tokenizer(TEXTS, padding=True, return_tensors="pt", return_token_type_ids=False)
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    decoder = {"decoder_input_ids": ids} if model.config.family == "t5" else {}
    ours = jax.jit(lambda model: model(*[ids.numpy()] * len(model.INPUTS), mask.numpy()))(model)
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


def compare_written_by_peft(name, folder):
    base, tokenizer = load_peer(jaxmp.open_pretrained(name).config.family, name)
    torch.manual_seed(0)
    settings = peft.LoraConfig(target_modules="all-linear", lora_alpha=0.5, init_lora_weights=False)
    (adapted := peft.get_peft_model(base, settings).eval()).save_pretrained(folder)
    model = jaxmp.load_pretrained(folder)
    row = {"adapter": difference(model, adapted, tokenizer)}
    return row | {"from_the_base": difference(model, adapted.unload(), tokenizer)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    rows = {}
    for name, kind in itertools.product(arguments.names, arguments.kinds):
        with tempfile.TemporaryDirectory() as folder:
            if kind == "written-by-peft":
                row = compare_written_by_peft(name, folder)
            else:
                row = compare(name, kind, Path(folder))
        rows[f"{name} {kind}"] = row
        print(name, kind, row, flush=True)
    update_results(RESULTS / "against_peft.json", "peft", rows)
    if any(max(row["adapter"], row.get("merged", 0)) >= LIMIT for row in rows.values()):
        raise SystemExit(f"Some logits differ by {LIMIT} or more.")


if __name__ == "__main__":
    main()
