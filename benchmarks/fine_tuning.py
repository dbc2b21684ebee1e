"""gpt-1.3b in bf16 on one GPU: LoRA, full fine-tuning, and LoRA in transformers with peft.

python benchmarks/fine_tuning.py [--out FILE]
"""

import argparse
import json
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import jaxmp
from common import RESULTS, peak_gib, wall_ms, write_results
from jaxmp.config.presets import preset
from turns import in_turns, wait_for_turn

CONFIG, BATCH, RANK = preset("gpt-1.3b").model, 8, 16
CASES = {
    "jaxmp, full fine-tuning": (),
    "jaxmp, LoRA on attention": ("attention",),
    "jaxmp, LoRA on attention and MLP": ("attention", "mlp"),
}
PEERS = {
    "peft, LoRA on attention": ("eager", "attention"),
    "peft, LoRA on attention, torch.compile": ("compiled", "attention"),
    "peft, LoRA on attention and MLP, torch.compile": ("compiled", "attention", "mlp"),
}


def make_step(targets):
    def build():
        model = CONFIG.build(policy=jaxmp.Policy.from_name("bf16-O2"), rngs=nnx.Rngs(0))
        lora = jaxmp.peft.LoRA(RANK, 2 * RANK, targets=targets)
        return jaxmp.peft.apply(model, lora) if targets else model

    tx = jaxmp.adamw(1e-4, weight_decay=0.01, clip_norm=1.0, skip_nonfinite=True)
    return jaxmp.make_train_step(build, tx, jaxmp.make_mesh())


def size(tree):
    return sum(x.size for x in jax.tree.leaves(tree))


def measure(targets):
    step, shape = make_step(targets), (BATCH, CONFIG.sequence_length + 1)
    tokens = np.random.default_rng(0).integers(0, CONFIG.vocab_size, shape, np.int32)
    batch = jax.device_put({"ids": tokens[:, :-1], "targets": tokens[:, 1:]})
    losses = []
    step.lower(step.abstract_state(), batch).compile()
    wait_for_turn()

    def advance(state):
        state, metrics = step(state, batch)
        losses.append(metrics.loss)
        return state

    milliseconds, state = wall_ms(advance, step.init(), rounds=3)
    # Gradients live only within the step, so they are counted: 4 bytes each.
    kept = jax.devices()[0].memory_stats()["bytes_in_use"] + 4 * size(state.params)
    return {
        "trained_parameters": size(state.params),
        "ms": round(milliseconds, 1),
        "tokens_per_second": round(BATCH * CONFIG.sequence_length / milliseconds * 1e3),
        "peak_gib": round(peak_gib(), 2),
        "bytes_outside_activations": round(kept / size(state.frozen or state.params), 3),
        "first_and_last_loss": [round(float(losses[n]), 3) for n in (0, -1)],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "fine_tuning.json")
    parser.add_argument("--only", choices=CASES, help="print one row")
    arguments = parser.parse_args()
    if arguments.only:
        print(json.dumps(measure(CASES[arguments.only])))
        return
    peer = Path(__file__).with_name("torch_lora.py")
    sizes = CONFIG.layers, CONFIG.hidden, CONFIG.heads, CONFIG.sequence_length, BATCH, RANK
    commands = {name: (peer, json.dumps(sizes), *rest) for name, rest in PEERS.items()}
    commands |= {name: (__file__, "--only", name) for name in CASES}
    rows = {}
    for name, row in in_turns(commands):
        rows[name] = row
        print(name, row, flush=True)
    write_results(arguments.out, rows)


if __name__ == "__main__":
    main()
