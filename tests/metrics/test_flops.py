"""Model FLOPs, against the matmuls of a traced gradient and against counts by hand."""

import dataclasses
import math
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jaxmp
from commands import rows, train
from jaxmp import peft
from jaxmp.checkpoint import run_record
from jaxmp.config.presets import preset
from jaxmp.config.schema import TrainConfig
from jaxmp.data.phases import Phase, Phases
from jaxmp.metrics.console import Report
from jaxmp.metrics.flops import ModelFlops
from jaxmp.models import BERTConfig, GPTConfig, LlamaConfig, T5Config
from jaxmp.plan import ir
from jaxmp.trainer import meter

SIZES = {"layers": 2, "hidden": 16, "heads": 4, "sequence_length": 12, "vocab_size": 40}
SIZES |= {"pad_vocab_to": 1, "attention": "xla"}
LLAMA = LlamaConfig(**SIZES, kv_heads=2, mlp_hidden=24, head_size=6)
BUCKETS = T5Config.position_buckets  # T5 looks its bias up with a one-hot matmul.
PAIR = 12 * 4 * 6  # This is for one query and one key, in one of the Llama's blocks.


def model_of(config, *methods):
    def make():
        model = config.build(policy=jaxmp.Policy(), rngs=nnx.Rngs(0))
        return peft.apply(model, *methods, rngs=nnx.Rngs(0)) if methods else model

    return nnx.eval_shape(make)


def batch_of(**lengths):
    return {name: np.zeros((1, length), np.int32) for name, length in lengths.items()}


def counted(config, *methods, **arrays):
    batch = batch_of(targets=config.lengths[-1]) | arrays
    return ModelFlops(model_of(config, *methods)).per_sample(batch)


def traced_flops(model, batch):
    """Sums the matmuls of the gradient, in which attention computes every pair."""
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    gradient = jax.grad(lambda params, rest: nnx.merge(graph, params, rest).loss(batch))
    total = 0
    for x in ir.read(jax.make_jaxpr(gradient)(params, rest)).operations:
        is_lookup = any(BUCKETS in array.shape for array in (*x.inputs, *x.outputs))
        if x.primitive is lax.dot_general_p and not is_lookup:
            depth = [x.inputs[0].shape[dim] for dim in x.params["dimension_numbers"][0][0]]
            total += 2 * math.prod(depth) * math.prod(x.outputs[0].shape)
    return total


@pytest.mark.parametrize(
    ("config", "lengths", "surplus"),
    [
        # A causal mask hides 66 of 12 x 12 pairs, and 10 of 5 x 5.
        (GPTConfig(**SIZES), {"ids": 12, "targets": 12}, 2 * 66 * 12 * 16),
        (LLAMA, {"ids": 12, "targets": 12}, 2 * 66 * PAIR),
        (
            T5Config(**SIZES, target_length=5, decoder_layers=3, gated=True),
            {"encoder_ids": 12, "decoder_ids": 5, "targets": 5},
            3 * 10 * 12 * 16,
        ),
        # The count leaves out the small matrix before BERT's LM head.
        (BERTConfig(**SIZES), {"ids": 12, "target_positions": 3, "targets": 3}, 6 * 3 * 16 * 16),
    ],
    ids=["gpt", "llama", "t5", "bert"],
)
def test_the_count_is_that_of_the_gradients_matmuls(config, lengths, surplus):
    model, batch = model_of(config), batch_of(**lengths)
    assert ModelFlops(model).per_sample(batch) == traced_flops(model, batch) - surplus


def test_llama_8b_has_the_count_that_its_shape_gives():
    block = 2 * 4096 * 4096 + 2 * 4096 * 1024 + 3 * 4096 * 14336
    attention = 12 * 4096 * (4096 * 4097 // 2)
    config = dataclasses.replace(preset("llama-8b").model, layers=2)
    assert counted(config) == 6 * 4096 * (2 * block + 128256 * 4096) + 2 * attention


def test_recomputation_tying_and_padding_change_nothing():
    other = dataclasses.replace(LLAMA, checkpointing="full", tie_embeddings=True, pad_vocab_to=128)
    assert counted(other) == counted(LLAMA)


def test_a_tasks_own_head_takes_the_place_of_the_lm_head():
    classifier = nnx.Dict(backbone=model_of(LLAMA))
    assert counted(LLAMA) - ModelFlops(classifier).per_sample({}) == 6 * 40 * 16 * 12


def test_windows_and_documents_count_only_the_keys_in_view():
    whole, windowed = counted(LLAMA), dataclasses.replace(LLAMA, window=3, window_layers=(1,))
    assert whole - counted(windowed) == PAIR * (78 - (1 + 2 + 3 * 10))
    # Documents of 2, 4 and 6 tokens have 3 + 10 + 21 pairs, or 3 + 9 + 15 within the window.
    segments = np.array([[0] * 2 + [1] * 4 + [0] * 6, [7] * 12])
    assert whole - counted(LLAMA, segment_ids=segments) == 2 * PAIR * (78 - (34 + 78) / 2)
    assert whole - counted(windowed, segment_ids=segments[:1]) == PAIR * (2 * 78 - 34 - 27)


def test_a_frozen_weight_has_no_gradient_to_count():
    weights = 2 * (2 * 16 * 24 + 2 * 16 * 12 + 3 * 16 * 24) + 40 * 16
    adapters, attention = 2 * 3 * (16 + 24), 2 * 78 * PAIR
    lora = peft.LoRA(rank=3, targets=("query",))
    assert counted(LLAMA, lora) == 12 * (4 * weights + 6 * adapters) + attention


def test_every_document_sees_the_virtual_tokens():
    text, tuning = batch_of(targets=10), peft.PTuning(2)
    apart = counted(LLAMA, tuning, **text, segment_ids=np.arange(10)[None])
    assert counted(LLAMA, tuning, **text) - apart == 2 * PAIR * (78 - (1 + 2 + 3 * 10))


@pytest.mark.parametrize(
    ("kind", "precision", "mfu"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16-O2", 0.1617),
        ("NVIDIA A100-SXM4-80GB", "fp32", 8.205),
        ("NVIDIA A100-SXM4-80GB MIG 1g.10gb", "bf16-O2", None),
    ],
)
def test_utilisation_is_over_the_peak_of_all_devices(monkeypatch, capsys, kind, precision, mfu):
    monkeypatch.setattr(meter, "time", SimpleNamespace(perf_counter=lambda: 0.0))
    mesh = SimpleNamespace(devices=np.full((2, 2), SimpleNamespace(device_kind=kind)))
    state = SimpleNamespace(step=0, optimizer=jaxmp.adamw(0.1).init([]))
    metrics = SimpleNamespace(loss=1, grad_norm=1, loss_scale=1, skipped=False)
    row = meter.Meter(TrainConfig(precision=precision), state, mesh, Phases([Phase(0, 32)])).row(
        1, metrics, 0.5, 1e13, 1024
    )
    assert (row["model_flops_per_second"], row.get("mfu")) == (32 * 1e13 / 0.5, mfu)
    Report(1, quiet=False).step(row)
    assert (f"MFU {mfu:.1%}" if mfu else "640 model TFLOP/s") in capsys.readouterr().out


def test_a_run_records_its_flops_but_no_utilisation_of_a_cpu(tmp_path):
    assert train(tmp_path, "--steps 1") == 0
    [row] = rows(tmp_path, drop=())
    config = run_record.find(tmp_path).model_config()
    per_token = row["model_flops_per_second"] / row["tokens_per_second"]
    assert per_token == pytest.approx(counted(config) / config.sequence_length, rel=0.01)
    assert "mfu" not in row
