import re

import jax
import numpy as np
import pytest
from flax import nnx

import jaxmp
from helpers import assert_close, assert_same_bits
from jaxmp import peft
from jaxmp.models.pretrained import weights_of
from jaxmp.utils import trees
from tiny_models import flat, make_batch, make_model, mean_loss

SIZES = {"hidden": 128, "heads": 2, "sequence_length": 192}
UNTUNED = {"xla_gpu_enable_triton_gemm": False, "xla_gpu_autotune_level": 0}

CALLS = {"cudnn": r"__cudnn\$fmha", "pallas": r"mosaic_gpu_v2.*jaxmp_attention"}

pytestmark = pytest.mark.gpu


def calls(compiled, library):
    return len(re.findall(f'custom_call_target="{CALLS[library]}', compiled.as_text()))


@pytest.mark.parametrize("family", ["t5", "bert"])
@pytest.mark.parametrize("padding", ["lengths", "left", "none"])
@pytest.mark.parametrize(("precision", "limit"), [("bf16-O2", 2**-5), ("fp16-O2", 2**-8)])
@pytest.mark.parametrize("library", CALLS)
def test_fused_attention_has_the_gradients_of_fp32(family, padding, precision, limit, library):
    """The limits are sixteen roundings."""
    sizes = SIZES | {"activation": "gelu", "init_std": 0.05 if family == "bert" else 0.5}
    batch = make_batch(12, 0, 192, family)
    lengths = np.arange(12, dtype=np.int32) * 17 + 5
    masks = {"lengths": lengths, "left": np.arange(192)[::-1] < lengths[:, None]}
    del batch["attention_mask"]
    batch |= {"attention_mask": masks[padding]} if padding in masks else {}
    differentiate = jaxmp.value_and_grad(lambda *x: 256 * mean_loss(*x))
    with jax.default_device(jax.devices("cpu")[0]):
        wide = make_model(precision, family=family, **sizes)
        expected_loss, expected = jax.jit(differentiate)(jaxmp.Policy().apply(wide), batch)
    model = make_model(precision, family=family, attention=library, **sizes)
    compiled = jax.jit(differentiate, compiler_options=UNTUNED).lower(model, batch).compile()
    assert calls(compiled, library) == (6 if family == "t5" else 2)
    loss, grads = compiled(model, batch)
    assert_close(loss, expected_loss, limit)
    found, expected = weights_of(grads), weights_of(expected)
    errors = {
        path: np.linalg.norm(found[path] - x) / np.linalg.norm(x)
        for path, x in expected.items()
        if path[-2:] != ("key", "bias")  # Its gradient is zero.
    }
    assert all(error < limit for error in errors.values()), errors


@pytest.mark.parametrize(
    ("window", "layout", "precision"),
    [
        (None, None, "bf16-O2"),
        (5, None, "fp16-O2"),
        (None, "segment_ids", "bf16-O2"),
        (5, "segment_ids", "fp16-O2"),
        (None, "lengths", "fp16-O2"),
        (5, "lengths", "bf16-O2"),
        (5, "left", "fp16-O2"),
    ],
)
@pytest.mark.parametrize("library", CALLS)
def test_fused_attention_has_a_llamas_gradients_in_fp32(window, layout, precision, library):
    """The limits are sixteen roundings, and the window is so short that one more key shows."""
    sizes = SIZES | {"heads": 4, "qk_norm": True, "window": window, "init_std": 0.05}
    batch, lengths = make_batch(12, 0, 192), np.arange(12, dtype=np.int32) * 17 + 5
    is_token = np.arange(192) < lengths[:, None]
    batch |= {
        None: {},
        "segment_ids": {"segment_ids": np.arange(192, dtype=np.int32) // lengths[:, None]},
        "lengths": {"attention_mask": lengths, "mask": is_token},
        "left": {"attention_mask": is_token[:, ::-1], "mask": is_token[:, ::-1]},
    }[layout]
    differentiate = jaxmp.value_and_grad(lambda *x: 256 * mean_loss(*x))
    with jax.default_device(jax.devices("cpu")[0]):
        wide = make_model(precision, family="llama", **sizes)
        expected = weights_of(jax.jit(differentiate)(jaxmp.Policy().apply(wide), batch)[1])
    model = make_model(precision, family="llama", attention=library, **sizes)
    compiled = jax.jit(differentiate, compiler_options=UNTUNED).lower(model, batch).compile()
    assert calls(compiled, library) == 2
    found, limit = weights_of(compiled(model, batch)[1]), 2**-5 if "bf16" in precision else 2**-8
    errors = {p: np.linalg.norm(found[p] - x) / np.linalg.norm(x) for p, x in expected.items()}
    assert all(error < limit for error in errors.values()), errors


@pytest.mark.parametrize(
    ("family", "size"), [("gpt", 256), ("gpt", 136), ("gpt", 192), ("t5", 256), ("bert", 256)]
)
def test_wide_heads_take_cudnn_on_the_gpu_and_xla_on_its_host(family, size):
    sizes = SIZES | {"head_size": size, "activation": "gelu"}
    sizes |= {"init_std": 0.5 if family == "t5" else 0.05}
    model, batch = make_model("bf16-O2", family=family, **sizes), make_batch(4, 0, 192, family)
    gradient = jax.jit(jax.grad(mean_loss), compiler_options=UNTUNED)
    compiled = gradient.lower(model, batch).compile()
    assert "__cudnn$fmha" in compiled.as_text()
    found = flat(trees.by_path(compiled(model, batch)))
    expected = flat(trees.by_path(gradient(*jax.device_put((model, batch), jax.devices("cpu")[0]))))
    assert np.linalg.norm(found - expected) < 2**-5 * np.linalg.norm(expected)


def test_a_cpu_mesh_trains_beside_the_gpu():
    def loss_on(devices):
        mesh = jaxmp.make_mesh(devices=devices[:1])
        with jax.set_mesh(mesh):
            model = make_model("bf16-O2", **SIZES)
        step = jaxmp.make_train_step(model, jaxmp.adamw(1e-3), mesh)
        return step(step.init(), make_batch(4, 0, 192))[1].loss

    assert_close(loss_on(jax.devices("cpu")), loss_on(jax.devices()), 2**-7)


def test_odd_lengths_take_xla_unless_cudnn_is_demanded():
    batch = make_batch(2, 0, 7, "t5")
    assert np.isfinite(jax.jit(mean_loss)(make_model("bf16-O2", family="t5"), batch))
    with pytest.raises(ValueError, match="needs even sequence lengths"):
        mean_loss(make_model("bf16-O2", family="t5", attention="cudnn"), batch)


@pytest.mark.parametrize("family", ["gpt", "t5", "llama"])
def test_sixteen_bit_generation_picks_what_a_full_forward_pass_ranks_high(family):
    model, prompt = make_model("bf16-O2", family=family, **SIZES), [3, 1, 4, 1, 5]
    tokens = jaxmp.generate(model, [prompt, [2] * 9], max_tokens=12)[0]
    inputs = [prompt, [0, *tokens[:-1]]] if family == "t5" else [prompt + tokens[:-1]]
    logits = np.asarray(model(*(np.array([x]) for x in inputs)), np.float32)[0, -12:]
    assert_close(logits[np.arange(12), tokens], logits.max(1), 2**-5)


@pytest.mark.parametrize(
    ("family", "precision", "limit", "method"),
    [
        ("gpt", "bf16-O2", 2**-5, peft.LoRA(targets=("attention", "mlp"))),
        ("llama", "bf16-O2", 2**-5, peft.LoRA(targets=("attention", "mlp"))),
        ("t5", "bf16-O2", 2**-5, peft.IA3()),
        ("bert", "fp16-O2", 2**-8, peft.LoRA()),
    ],
)
def test_a_fine_tuning_step_has_the_gradients_of_xla_in_fp32(family, precision, limit, method):
    sizes = SIZES | {"activation": "gelu", "init_std": 0.5 if family == "t5" else 0.05}
    sizes |= {"peft": (method, peft.Adapters(), peft.PTuning(4, "embedding"))}
    batch = make_batch(12, 0, 188, family)
    with jax.default_device(jax.devices("cpu")[0]):
        model, wide = (make_model(precision, family=family, **sizes) for _ in range(2))
        expected = nnx.jit(nnx.grad(mean_loss))(jaxmp.Policy().apply(wide), batch)
    tx = jaxmp.adamw(1e-3, b1=0, weight_decay=0.1, loss_scale=256.0, implementation="pallas")
    step = jaxmp.make_train_step(model, tx, jaxmp.make_mesh(), microbatches=2)
    state, _ = step(step.init(), batch)
    found, expected = (flat(trees.by_path(x)) for x in (state.optimizer.mu, expected))
    assert np.linalg.norm(found - expected) < limit * np.linalg.norm(expected)
    assert_same_bits(state.frozen, nnx.state(model, peft.Frozen))
