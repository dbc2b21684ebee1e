"""Pretrained models beside transformers in fp32: logits, greedy output, and an export loaded back.

python benchmarks/against_transformers.py [NAME...]      # needs torch and transformers

The rows of the named models replace theirs in the results, and the others stay.
"""

import argparse
import copy
import importlib.metadata
import json
import tempfile
from pathlib import Path

import jax
import numpy as np
import torch
import transformers as hf

import jaxmp
from common import RESULTS, write_results

NAMES = (
    *("openai-community/gpt2", "distilbert/distilgpt2"),
    *("google-t5/t5-small", "google/flan-t5-small", "google/flan-t5-base"),
    *("google-bert/bert-base-uncased", "google-bert/bert-base-cased"),
    *("HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"),
)
TEXTS = [
    "translate English to German: The house by the river has been empty since last winter.",
    "The capital of France is",
    "summarize: A café on the corner sells 12 kinds of bread, and all are gone by noon. Its owner "
    "starts the ovens at four, when the street is dark and only the milk van is about. She learned "
    "the trade from an uncle in Lyon, who weighed nothing and wrote nothing down. Last spring a "
    "chain opened across the road, with longer hours and lower prices, and closed again in June. ",
]
REPEATED = ["A café on the corner sells 12 kinds of bread, and all are gone by noon. " * 9]
SENSITIVE = {"repeated": {"texts": REPEATED}, "left_unshifted": {"side": "left", "shift": False}}
CLASSES = {"gpt": hf.AutoModelForCausalLM, "t5": hf.AutoModelForSeq2SeqLM}
CLASSES |= {"bert": hf.AutoModelForMaskedLM, "llama": hf.AutoModelForCausalLM}
LONG_TEXT = Path(argparse.__file__)  # Any source file will do.
LIMIT, NEW_TOKENS = 1e-3, 40


def logits_error(model, peer, tokenizer, side="right", texts=TEXTS, shift=True):
    """The largest difference at any token of a padded batch. `model` may be a peer too.

    With `shift`, a decoder's positions count from each row's first token, as they do in generation.
    """
    family = peer.config.model_type
    pairs = (texts, texts[::-1]) if family == "bert" else (texts,)
    inputs = dict(tokenizer(*pairs, padding=True, padding_side=side, return_tensors="pt"))
    if family not in ("t5", "bert") and shift:
        inputs["position_ids"] = (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    ours = {name: x.numpy() for name, x in inputs.items()}
    ids, counts = [ours.pop("input_ids")], ours["attention_mask"]
    if family == "t5":
        inputs["decoder_input_ids"] = peer._shift_right(inputs["input_ids"].flip(0))
        ids, counts = [*ids, inputs["decoder_input_ids"].numpy()], counts[::-1]
    if isinstance(model, torch.nn.Module):
        found = model(**inputs).logits.numpy()
    else:
        found = jax.jit(lambda model: model(*ids, **ours))(model)
    return float(np.abs(found - peer(**inputs).logits.numpy())[counts > 0].max())


def greedy_agrees(model, peer, tokenizer, name):
    """Ours as one batch, and theirs one at a time."""
    prompts, expected = tokenizer(TEXTS).input_ids, []
    for prompt in prompts:
        tokens = peer.generate(torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False)
        expected.append(tokens[0, 1 if model.config.family == "t5" else len(prompt) :].tolist())
    texts = jaxmp.generate(
        model, TEXTS, tokenizer=jaxmp.load_tokenizer(name), max_tokens=NEW_TOKENS
    )
    ends = model.config.end_tokens
    return jaxmp.generate(model, prompts, max_tokens=NEW_TOKENS) == expected and texts == [
        tokenizer.decode([x for x in row if x not in ends], clean_up_tokenization_spaces=False)
        for row in expected
    ]


def load_peer(family, name):
    peer, report = CLASSES[family].from_pretrained(name, dtype="float32", output_loading_info=True)
    assert not report["missing_keys"], report
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return peer.eval(), tokenizer


def compare(name):
    model = jaxmp.load_pretrained(name)
    family = model.config.family
    peer, tokenizer = load_peer(family, name)
    row = {side: logits_error(model, peer, tokenizer, side) for side in ("right", "left")}
    # GPT-2 magnifies fp32's rounding on these, whoever computes it. No limit applies to them.
    exact = copy.deepcopy(peer).double() if family == "gpt" else None
    for case, options in SENSITIVE.items() if family == "gpt" else ():
        row[case] = {
            "jaxmp": logits_error(model, peer, tokenizer, **options),
            "its_own_float64": logits_error(exact, peer, tokenizer, **options),
        }
    if family == "llama":
        text = tokenizer.decode(tokenizer(LONG_TEXT.read_text()[:9000]).input_ids[:1024])
        row["1024_tokens"] = logits_error(model, peer, tokenizer, texts=[text])
    if family != "bert":
        row["greedy_equal"] = greedy_agrees(model, peer, tokenizer, name)
    with tempfile.TemporaryDirectory() as folder:
        jaxmp.save_pretrained(model, folder, tokenizer=jaxmp.load_tokenizer(name))
        peer, exported = load_peer(family, folder)
        row["exported"] = logits_error(model, peer, exported)
        row["exported_tokens_equal"] = exported(TEXTS) == tokenizer(TEXTS)
    return row


def update_results(path, library, rows):
    """Keeps the other rows in `path`, if they are of the same release of `library`."""
    version = {library: importlib.metadata.version(library)}
    stored = json.loads(path.read_text()) if path.exists() else {}
    kept = {name: x for name, x in stored.items() if "/" in name}
    write_results(path, version | (kept if version.items() <= stored.items() else {}) | rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--out", type=Path, default=RESULTS / "against_transformers.json")
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    rows = {}
    for name in arguments.names:
        rows[name] = compare(name)
        print(name, rows[name], flush=True)
    update_results(arguments.out, "transformers", rows)
    values = [x for row in rows.values() for key, x in row.items() if key not in SENSITIVE]
    if not all(x if isinstance(x, bool) else x < LIMIT for x in values):
        raise SystemExit(f"Some output differs, or some logits by {LIMIT} or more.")


if __name__ == "__main__":
    main()
