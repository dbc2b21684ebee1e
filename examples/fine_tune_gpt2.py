"""Teaches GPT-2 to rewrite dates, by training under 1% of its weights.

python examples/fine_tune_gpt2.py [--peft lora] [--steps 100] [--base openai-community/gpt2]

It downloads GPT-2, needs jaxmp's hf extra, and takes a few minutes on a laptop.
"""

import argparse
import datetime

import jax
import numpy as np
import optax
from flax import nnx

import jaxmp

BATCH, HELD_OUT = 8, 64

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--base", default="openai-community/gpt2")
parser.add_argument("--peft", default="lora", help="lora, adapter, ia3, ptuning, adapter+ptuning")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--learning-rate", type=float, default=1e-3)
options = parser.parse_args()

# No date comes twice, so the model has never trained on one that is held out.
days = np.random.default_rng(0).permutation(70_000)[: HELD_OUT + options.steps * BATCH]
dates = [datetime.date(1850, 1, 1) + datetime.timedelta(int(day)) for day in days]
pairs = [(f"{date:%B} {date.day}, {date.year} is", f" {date.isoformat()}") for date in dates]

tokenizer = jaxmp.load_tokenizer(options.base)
encoded = [(tokenizer.encode(a), [*tokenizer.encode(b), tokenizer.end]) for a, b in pairs]
tokens = np.zeros((len(pairs), max(len(a) + len(b) for a, b in encoded)), np.int32)
is_output = np.zeros_like(tokens, bool)
for row, (given, wanted) in enumerate(encoded):
    tokens[row, : len(given) + len(wanted)] = given + wanted
    is_output[row, len(given) : len(given) + len(wanted)] = True


def batch(first, size):
    rows = slice(first, first + size)
    return {"ids": tokens[rows, :-1], "targets": tokens[rows, 1:], "mask": is_output[rows, 1:]}


def report(when, model):
    held_out = batch(0, HELD_OUT)
    loss = jax.jit(lambda model: model.loss(held_out) / model.count(held_out))(model)
    prompts, wanted = zip(*pairs[:HELD_OUT], strict=True)
    longest = max(len(output) for _, output in encoded)
    answers = jaxmp.generate(model, prompts, tokenizer=tokenizer, max_tokens=longest)
    right = sum(map(str.__eq__, answers, wanted))
    print(f"{when}: held-out loss {loss:.3f}, {right} of {HELD_OUT} dates right")
    print(f"  {prompts[0]!r} -> {answers[0]!r}")


precision = "bf16-O2" if jax.default_backend() == "gpu" else "fp32"  # A CPU is slow in bf16.
model = jaxmp.load_pretrained(options.base, precision)
report("before", model)

jaxmp.peft.apply(model, options.peft)
trained, frozen = (
    sum(x.size for x in jax.tree.leaves(nnx.state(model, kind)))
    for kind in (nnx.Param, jaxmp.peft.Frozen)
)
print(f"training {trained:,} weights beside {frozen:,} frozen ones")

rate = optax.cosine_decay_schedule(options.learning_rate, options.steps)
step = jaxmp.make_train_step(model, jaxmp.adamw(rate, clip_norm=1.0), jaxmp.make_mesh())
state = step.init()
for number in range(options.steps):
    state, _ = step(state, batch(HELD_OUT + number * BATCH, BATCH))
report("after", step.model(state))
