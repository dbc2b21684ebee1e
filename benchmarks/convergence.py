"""300 steps of gpt2-124m on real text: remainders, fp32 masters, and optax.adamw on bf16 weights.

python benchmarks/convergence.py [--out FILE]
python benchmarks/convergence.py --plot docs/convergence.png    # from FILE, with no GPU
"""

import argparse
import dataclasses
import json
from pathlib import Path

import jax
import numpy as np
import optax
from flax import nnx

import jaxmp
from common import RESULTS, library_batches, write_results
from jaxmp.config.build import make_optimizer
from jaxmp.config.presets import preset
from jaxmp.config.schedule import make_schedule
from jaxmp.models import GPT

SMOOTHING = 10


def with_master(config, master):
    optimizer = dataclasses.replace(config.optimizer, master=master)
    return make_optimizer(dataclasses.replace(config, optimizer=optimizer))


def optax_on_bf16(config):
    """What a JAX user gets by default: bf16 weights, so bf16 gradients and moments."""
    settings = config.optimizer
    adamw = optax.adamw(
        make_schedule(config),
        b2=settings.b2,
        weight_decay=settings.weight_decay,
        mask=lambda params: jax.tree.map(lambda x: x.ndim > 1, params),
    )
    return optax.chain(optax.clip_by_global_norm(settings.clip_norm), adamw)


def train(config, tx, grad_dtype, batches):
    policy = jaxmp.Policy.from_name("bf16-O2", grad_dtype=grad_dtype)
    model = GPT(config.model, policy=policy, rngs=nnx.Rngs(0))
    step = jaxmp.make_train_step(model, tx, jaxmp.make_mesh())
    state, losses = step.init(), []
    for number in range(config.steps):
        state, metrics = step(state, batches.training(number))
        losses.append(round(float(metrics.loss), 4))
    return losses


def measure(learning_rate):
    config = dataclasses.replace(preset("gpt2-124m"), steps=300)
    optimizer = dataclasses.replace(config.optimizer, learning_rate=learning_rate)
    config = dataclasses.replace(config, optimizer=optimizer)
    runs = {
        "bf16 + remainders (jaxmp bf16-O2)": (with_master(config, "remainder"), "fp32"),
        "bf16 + fp32 masters": (with_master(config, "full"), "fp32"),
        "optax.adamw on bf16 weights": (optax_on_bf16(config), "bf16"),
    }
    batches = library_batches(config)
    # In threads, one run's transfers would break another's capture of a cuDNN graph.
    return {
        "learning_rate": learning_rate,
        "loss": {name: train(config, *run, batches) for name, run in runs.items()},
    }


def plot(results, path):
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(7, 3.6), layout="constrained")
    styles = [("#0072B2", "-", 3.0), ("#000000", ":", 1.5), ("#D55E00", "-", 1.5)]
    for (name, losses), (color, line, width) in zip(results["loss"].items(), styles, strict=True):
        smooth = np.convolve(losses, np.ones(SMOOTHING) / SMOOTHING, "valid")
        steps = np.arange(SMOOTHING, len(losses) + 1)
        axes.plot(steps, smooth, line, color=color, linewidth=width, label=name)
    lowest = min(np.mean(losses[-SMOOTHING:]) for losses in results["loss"].values())
    axes.set_ylim(lowest - 0.1, lowest + 1.4)
    axes.set(xlabel="step", ylabel=f"training loss, mean of {SMOOTHING} steps")
    axes.set_title(f"gpt2-124m on bytes of Python source, peak rate {results['learning_rate']:g}")
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=RESULTS / "convergence.json")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    parser.add_argument("--plot", type=Path, help="draw the stored results into this image")
    arguments = parser.parse_args()
    if arguments.plot:
        plot(json.loads(arguments.out.read_text()), arguments.plot)
        return
    results = measure(arguments.learning_rate)
    for name, losses in results["loss"].items():
        print(f"{name}: {np.mean(losses[-20:]):.4f} over the last 20 steps")
    write_results(arguments.out, results)


if __name__ == "__main__":
    main()
