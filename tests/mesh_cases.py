"""Twenty steps with dropout on each kind of mesh. As a program, it is one process of a job:

python mesh_cases.py FOLDER PORT PROCESSES NUMBER CASE...
"""

import json
import sys
import time
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import jaxmp
from jaxmp import peft
from jaxmp.utils import trees
from tiny_models import make_batch, make_model

STEPS = 20
FP32 = {"layers": 4, "dropout": 0.1, "attention_dropout": 0.1}
FUSED = {"precision": "bf16-O2", "layers": 4, "dropout": 0.1, "hidden": 128, "sequence_length": 64}
FUSED |= {"init_std": 0.05, "pad_vocab_to": 128}
T5 = FP32 | {"family": "t5", "layers": 3, "decoder_layers": 2, "tie_embeddings": False}
T5 |= {"gated": True, "activation": "gelu-tanh"}
BERT = FP32 | {"family": "bert", "layers": 2}
LLAMA = FP32 | {"family": "llama", "qkv_bias": True, "qk_norm": True, "window": 3}
LLAMA |= {"window_layers": (1, 2), "checkpointing": "full", "checkpointed_layers": 3}
# With four blocks, bf16 on one device is itself further from fp32 than the tests allow.
PALLAS = {"layers": 2, "attention": "pallas", "attention_dropout": 0.1}
FUSED_LLAMA = FUSED | PALLAS | {"family": "llama"}
EVERY_LAYER = peft.LoRA(rank=3, alpha=2, dropout=0.2, targets=("attention", "mlp"))
PROMPTED = peft.Adapters(6, dropout=0.2), peft.PTuning(2, "lstm", 16)
TUNED_GPT = FP32 | {"layers": 2, "max_positions": 10, "peft": (EVERY_LAYER, *PROMPTED)}
TUNED_T5 = T5 | {"layers": 1, "decoder_layers": 1, "peft": (peft.IA3(), peft.PTuning(2, width=16))}
TUNED_T5 |= {"rate": 0.04}
FUSED_TUNED_LLAMA = FUSED_LLAMA | {"checkpointing": "full", "peft": (EVERY_LAYER,), "rate": 0.01}


class Case(NamedTuple):
    data: int = 1
    tensor: int = 1
    pipeline: int = 1
    options: dict = {}
    model: dict = FP32

    @property
    def devices(self):
        return self.data * self.tensor * self.pipeline

    @property
    def family(self):
        return self.model.get("family", "gpt")

    @property
    def job(self):
        """Cases that agree in this run over NCCL in the same processes."""
        return self.devices, self.family, f"zero{self.options.get('zero_stage', 1)}"


EVERYTHING = {"microbatches": 2, "virtual_stages": 2, "sequence_parallel": True}
CASES = {
    "interleaved": Case(pipeline=2, options={"microbatches": 3, "virtual_stages": 2}),
    "odd-data": Case(data=3, options={"microbatches": 2}),
    "odd-data-zero-3": Case(data=3, options={"microbatches": 2, "zero_stage": 3}),
    "odd-data-pipeline-zero-2": Case(3, 1, 2, {"microbatches": 2, "zero_stage": 2}),
    "4-stages": Case(data=2, pipeline=4, options={"microbatches": 3}),
    "2x2x2-interleaved-sequence": Case(2, 2, 2, EVERYTHING),
    "t5-2x2x2-zero-3": Case(2, 2, 2, EVERYTHING | {"split_rank": 3, "zero_stage": 3}, T5),
    "llama-2x2x2-zero-3": Case(2, 2, 2, EVERYTHING | {"virtual_stages": 1, "zero_stage": 3}, LLAMA),
    "bert-odd-data-tensor-zero-2": Case(3, 2, 1, {"zero_stage": 2}, BERT),
    "tuned-odd-data-pipeline-zero-3": Case(
        3, 1, 2, {"microbatches": 2, "zero_stage": 3}, TUNED_GPT
    ),
    "bert-2x2x2-sequence": Case(2, 2, 2, EVERYTHING | {"virtual_stages": 1}, BERT),
    "tuned-2x2x2-sequence": Case(2, 2, 2, EVERYTHING | {"virtual_stages": 1}, TUNED_GPT),
    "tuned-t5-tensor-pipeline": Case(1, 2, 2, {"microbatches": 2}, TUNED_T5),
}
GPU_CASES = CASES | {
    # On a CPU, the cases above and the meshes of test_step.py cover these.
    "data": Case(data=2),
    "tensor": Case(tensor=2),
    "sequence": Case(tensor=2, options={"sequence_parallel": True}),
    "pipeline": Case(pipeline=2, options={"microbatches": 4}),
    "2x2x2": Case(2, 2, 2, {"microbatches": 2}),
    "t5-2x2x2-interleaved-sequence": Case(2, 2, 2, EVERYTHING | {"split_rank": 3}, T5),
    "2x2x2-bf16": Case(2, 2, 2, EVERYTHING, FUSED),
    "zero-2": Case(data=2, options={"microbatches": 2, "zero_stage": 2}),
    "zero-3": Case(data=2, options={"zero_stage": 3}),
    "2x2x2-zero-2": Case(2, 2, 2, {"microbatches": 2, "zero_stage": 2}),
    "2x2x2-zero-3": Case(2, 2, 2, EVERYTHING | {"zero_stage": 3}),
    "zero-3-bf16": Case(3, 1, 1, {"zero_stage": 3}, FUSED),
    "llama-sequence-bf16": Case(1, 2, 1, {"sequence_parallel": True}, FUSED_LLAMA),
    "tuned-llama-tensor-bf16": Case(1, 2, 1, {}, FUSED_TUNED_LLAMA),
    # The MLP's kernels need microbatches of 256 tokens.
    "sequence-bf16": Case(1, 2, 1, {"microbatches": 3, "sequence_parallel": True}, FUSED),
    "pipeline-bf16": Case(1, 1, 2, {"microbatches": 3}, FUSED),
}


def make_step(case):
    settings = dict(case.model)
    tx = jaxmp.adamw(settings.pop("rate", 0.003), clip_norm=1.0, shard_axis="data")
    mesh = jaxmp.make_mesh(case.data, case.tensor, case.pipeline)
    return jaxmp.make_train_step(make_model(**settings), tx, mesh, **case.options)


def run(case, folder):
    """Leaves the first checkpoint, and every loss and norm, in `folder`. Returns the step."""
    step, rows = make_step(case), []
    state, length = step.init(), case.model.get("sequence_length", 8)
    with jaxmp.Checkpoints(folder / "checkpoints", step) as checkpoints:
        for number in range(STEPS):
            batch = make_batch(seed=number % 3, positions=length, family=case.family)
            sharded = step.read_batch(12, lambda rows, b=batch: {k: x[rows] for k, x in b.items()})
            state, metrics = step(state, sharded)
            rows.append([float(metrics.loss), float(metrics.grad_norm)])
            if number == 0:
                checkpoints.save(state)
    record = {"rows": rows, "evaluation": float(step.evaluate(state, sharded)[0].sum())}
    if "precision" in case.model:
        text = step.lower(state, sharded).compile().as_text()
        names = "cudnn$fmha", "jaxmp_attention_backward", "jaxmp_norm"
        record["kernels"] = [name for name in names if name in text]
    if jax.process_index() == 0:
        (folder / "record.json").write_text(json.dumps(record))
    return step


def read(folder, step):
    """Returns the losses and first gradients of the run in `folder`, restored for `step`."""
    with jaxmp.Checkpoints(folder / "checkpoints", step) as checkpoints:
        moments = trees.by_path(checkpoints.restore().optimizer.mu)
    record = json.loads((folder / "record.json").read_text())
    losses, norms = np.array(record["rows"]).T
    assert losses[-1] < 0.9 * losses[0]
    # After one step the moment is the clipped gradient times 1 - b1.
    grads = {path: np.asarray(x, "f8") * norms[0] for path, x in moments.items()}
    return np.array([*losses, record["evaluation"]]), grads


def differences(found, reference):
    """Returns the largest relative errors of the losses, and of any parameter's first gradient."""
    (losses, grads), (expected_losses, expected) = found, reference
    errors = [
        # The key's bias has a gradient of zero, so it is measured by the key's weight.
        np.abs(x - expected[path]).max()
        / np.abs(expected[(*path[:-1], "weight") if path[-2:] == ("key", "bias") else path]).max()
        for path, x in grads.items()
    ]
    return np.abs(losses / expected_losses - 1).max(), np.max(errors)


if __name__ == "__main__":
    out, port, processes, process, *names = sys.argv[1:]
    address = f"127.0.0.1:{port}"
    jax.config.update("jax_enable_preemption_service", False)
    jax.distributed.initialize(
        address, int(processes), int(process), [0], coordinator_bind_address=address
    )
    for name in names:
        start = time.perf_counter()
        run(GPU_CASES[name], Path(out, name))
        print(f"{name}: {time.perf_counter() - start:.0f} s", flush=True)
