"""Checks every implementation of attention, forward and backward, against float64."""

import contextlib
import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import gpus
import jaxmp
import jaxmp_kernels
from helpers import assert_close
from jaxmp import nn
from jaxmp.nn import attention_impl
from jaxmp.nn.attention_inputs import SHARED_SEGMENT, AttentionInputs
from jaxmp.nn.dropout import use_masks
from jaxmp_kernels import attention as kernel
from jaxmp_kernels import backend, choices
from jaxmp_kernels.attention import Diagonals, schedule
from tiny_models import flat, make_batch, make_model


@dataclasses.dataclass(frozen=True)
class Case:
    queries: int = 384
    keys: int | None = None
    heads: tuple[int, int] = (2, 2)
    size: int = 64
    batch: int = 2
    causal: bool = True
    window: int | None = None
    padding: str | None = None
    documents: bool = False
    prefix: int = 0
    bias: str | None = None
    rate: float = 0.0
    dtype: str = "bfloat16"


CASES = {
    "causal": Case(),
    "grouped, wide": Case(heads=(4, 1), size=128, dtype="float16"),
    "grouped, narrow": Case(heads=(4, 2), padding="holes"),
    "window": Case(window=130, heads=(3, 1)),
    "window of one": Case(window=1, rate=0.1),
    "lengths": Case(causal=False, padding="lengths", rate=0.1),
    "left padding and a window": Case(padding="left", window=70),
    "holes": Case(causal=False, padding="holes", size=128, rate=0.5),
    "documents": Case(documents=True, heads=(4, 2), size=128),
    "documents, both ways": Case(documents=True, causal=False),
    "documents, prefix and window": Case(300, documents=True, prefix=20, window=50, rate=0.1),
    "dense bias": Case(200, bias="dense", size=80, rate=0.1, dtype="float16"),
    "diagonals": Case(250, causal=False, bias="diagonals", padding="lengths", rate=0.1),
    "cross": Case(70, 301, causal=False, padding="lengths", bias="diagonals", size=32, rate=0.1),
}
# These give each multiprocessor many tiles, and need too much time without a GPU.
LARGE = {
    "many tiles": Case(1024, batch=9, heads=(8, 2), documents=True, rate=0.1),
    "many pairs of heads": Case(896, batch=9, heads=(12, 3), documents=True),
    "many wide tiles": Case(640, batch=11, heads=(6, 6), size=128, bias="diagonals"),
}
INTERPRETED = {
    "documents": Case(300, batch=1, heads=(2, 1), documents=True, prefix=20, window=150),
    "cross": Case(70, 200, (1, 1), 128, causal=False, padding="holes", bias="diagonals", rate=0.1),
}


def make(case):
    """Returns the learned arrays, the other inputs, and which keys each query sees."""
    rng, (batch, queries, keys) = np.random.default_rng(0), shape_of(case)
    learned = [
        rng.standard_normal((batch, length, heads, case.size)).astype(jnp.dtype(case.dtype))
        for length, heads in ((queries, case.heads[0]), *[(keys, case.heads[1])] * 2)
    ]
    bias_shape = {"dense": (queries, keys), "diagonals": (queries + keys - 1,)}.get(case.bias)
    bias = None if bias_shape is None else rng.standard_normal((case.heads[0], *bias_shape))
    if case.bias:  # A matrix may be too large for 16 bits. Diagonals are rounded to them.
        bias = bias + 300 if case.bias == "dense" else bias.astype(learned[0].dtype)
    learned.append(None if bias is None else bias.astype(np.float32))
    lengths, index = rng.integers(keys // 4, keys, batch), np.arange(keys)
    is_token = {
        None: np.ones((batch, keys), bool),
        "lengths": index < lengths[:, None],
        "left": index[::-1] < lengths[:, None],
        "holes": rng.random((batch, keys)) < 0.8,
    }[case.padding]
    mask = {None: None, "lengths": lengths}.get(case.padding, is_token)
    inputs, sees = AttentionInputs.of(mask), np.zeros((batch, queries, keys), bool)
    segments = np.cumsum(rng.random((batch, keys)) < 0.008 * case.documents, 1)
    if case.documents:  # An id may come back for a later document.
        ids = np.where(index < case.prefix, SHARED_SEGMENT, segments % 2).astype(np.int32)
        inputs = inputs._replace(segment_ids=ids)
    for row, query in np.ndindex(batch, queries):
        seen = is_token[row] & ((index <= query) | (not case.causal))
        if case.documents:
            seen &= (segments[row] == segments[row, query]) | (index < case.prefix)
        sees[row, query, np.flatnonzero(seen)[-(case.window or keys) :]] = True
    return learned, inputs, sees


def shape_of(case):
    return case.batch, case.queries, case.keys or case.queries


def dropout_keys(case):
    return nn.sample_keys(jax.random.key(7), jnp.arange(case.batch))


def attend(case, implementation, inputs, query, key, value, bias):
    bias = Diagonals(bias, case.queries) if case.bias == "diagonals" else bias
    return attention_impl.attention(
        attention_impl.Operands(query, key, value, inputs._replace(position_bias=bias)),
        scale=case.size**-0.5,
        dropout_rate=case.rate,
        dropout_keys=dropout_keys(case),
        implementation=implementation,
        causal=case.causal,
        window=case.window,
    )


def both_passes(case, implementation, inputs, learned, grad):
    output, pull = jax.vjp(functools.partial(attend, case, implementation, inputs), *learned)
    return output, *pull(grad)


def in_float64(case, learned, sees, grad):
    (batch, queries, keys), (heads, key_heads) = shape_of(case), case.heads
    query, key, value, grad = (x.astype(np.float64).swapaxes(1, 2) for x in (*learned[:3], grad))
    key, value = (x.repeat(heads // key_heads, 1) for x in (key, value))
    scores = query @ key.mT * case.size**-0.5
    diagonal = np.arange(keys) - np.arange(queries)[:, None] + queries - 1
    if case.bias:
        scores += learned[3] if case.bias == "dense" else learned[3][:, diagonal]
    weights = np.exp(scores - scores.max(-1, keepdims=True)) * sees[:, None]
    weights /= np.maximum(weights.sum(-1, keepdims=True), 1e-300)
    ones = np.ones((batch, heads, queries, keys), np.float32)
    kept = np.asarray(jax.jit(nn.dropout, static_argnums=1)(ones, case.rate, dropout_keys(case)))
    weight_grad = grad @ value.mT * kept
    score_grad = weights * (weight_grad - (weights * weight_grad).sum(-1, keepdims=True))
    key_grad, value_grad = (
        x.reshape(batch, key_heads, -1, keys, case.size).sum(2)
        for x in (score_grad.mT @ query * case.size**-0.5, (weights * kept).mT @ grad)
    )
    arrays = (weights * kept) @ value, score_grad @ key * case.size**-0.5, key_grad, value_grad
    bias_grad = score_grad.sum(0)
    if case.bias == "diagonals":
        bias_grad = np.stack([np.bincount(diagonal.ravel(), x.ravel()) for x in bias_grad])
    return [x.swapaxes(1, 2) for x in arrays] + [bias_grad] * bool(case.bias)


def check(case, implementation, context=contextlib.nullcontext):
    learned, inputs, sees = make(case)
    has_keys = sees.any(2)[..., None, None]  # The other queries' outputs mean nothing.
    grad = np.random.default_rng(1).standard_normal(learned[0].shape) * has_keys
    grad = grad.astype(learned[0].dtype)
    with context():
        run = jax.jit(functools.partial(both_passes, case, implementation))
        output, *grads = jax.tree.leaves(jax.device_get(run(inputs, learned, grad)))
    assert np.isfinite(output.astype(np.float32)).all()
    limit = 2 * jnp.finfo(case.dtype).eps  # That is four roundings.
    expected = in_float64(case, learned, sees, grad)
    for found, exact in zip([output * has_keys, *grads], expected, strict=True):
        # With one key, the scores' gradient is zero only to within the output's rounding.
        scale = np.linalg.norm(expected[0] if case.window == 1 else exact)
        assert np.linalg.norm(found.astype(np.float64) - exact) < limit * scale


@pytest.mark.parametrize("name", CASES)
def test_xla_has_the_results_of_float64(name):
    check(CASES[name], "xla")


@pytest.mark.parametrize("name", INTERPRETED)
def test_the_interpreted_kernels_have_the_results_of_float64(name):
    check(INTERPRETED[name], "pallas", jaxmp_kernels.interpret_mode)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES | LARGE)
def test_the_kernels_have_the_results_of_float64(name):
    check((CASES | LARGE)[name], "pallas")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["window", "lengths", "documents", "diagonals"])
def test_cudnn_has_the_results_of_float64(name):
    check(dataclasses.replace(CASES[name], rate=0.0), "cudnn")


@pytest.mark.gpu
def test_vmap_keeps_the_kernels():
    case = Case(documents=True, rate=0.1)
    learned, inputs, _ = make(case)
    grads = np.stack([learned[0], learned[1]])
    one = jax.jit(functools.partial(both_passes, case, "pallas", inputs, learned))
    assert gpus.kernels_in(jax.jit(jax.vmap(one)).trace(grads)) == {
        "attention",
        "attention_backward",
    }
    for mapped, alone in zip(jax.vmap(one)(grads)[:4], one(grads[1]), strict=False):
        assert_close(mapped[1], alone, 2**-7)


def test_what_samples_heads_or_queries_share_reaches_the_kernels_whole():
    case = Case(128, 77, causal=False, rate=0.5)
    (query, key, value, _), _, _ = make(case)
    slopes = np.float32([0.5, 0.25])[:, None, None] * np.arange(77, dtype=np.float32)
    inputs = AttentionInputs(key_lengths=np.int32([60]), position_bias=slopes)
    run = functools.partial(
        attention_impl.attention,
        attention_impl.Operands(query, key[:1], value[:1], inputs),
        scale=0.125,
        dropout_rate=0.5,
        dropout_keys=dropout_keys(case)[:1],
    )
    with jaxmp_kernels.interpret_mode():
        found = jax.block_until_ready(jax.jit(lambda: run(implementation="pallas"))())
    assert_close(found, run(implementation="xla"), 2**-7)


@pytest.mark.parametrize("implementation", ["pallas", "xla"])
@pytest.mark.parametrize(
    ("sources", "bias_shape", "samples", "message"),
    [
        (2, (2, 100, 100), 2, r"position_bias has the shape .* which is \(2, 128, 128\)"),
        (2, (1, 2, 128, 128), 2, "position_bias has the shape"),
        (3, (), 2, "2 samples of queries and 3 of keys"),
        (2, (), 3, "3 keys for 2 samples"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(implementation, sources, bias_shape, samples, message):
    query, key = (jnp.zeros((n, 128, 2, 64), jnp.bfloat16) for n in (2, sources))
    operands = attention_impl.Operands(
        query, key, key, AttentionInputs(position_bias=jnp.zeros(bias_shape))
    )
    options = {"scale": 1.0, "dropout_rate": 0.1, "dropout_keys": dropout_keys(Case(batch=samples))}
    with gpus.attached("9.0"), pytest.raises(ValueError, match=message):
        jax.eval_shape(
            lambda: attention_impl.attention(operands, implementation=implementation, **options)
        )


def test_a_scale_that_is_an_array_is_left_to_xla():
    layer = functools.partial(nn.SelfAttention, 64, 1, policy=jaxmp.Policy.from_name("bf16-O2"))
    x = np.random.default_rng(0).standard_normal((1, 128, 64), np.float32)
    found, expected = (
        jax.jit(lambda m: m(x))(layer(scale=scale, rngs=nnx.Rngs(0)))
        for scale in (jnp.float32(2), 2.0)
    )
    assert_close(found, expected, 2**-7)


def test_a_block_lowers_under_vmap_with_a_window_and_in_x64_mode():
    options = {"policy": jaxmp.Policy.from_name("bf16-O2"), "rngs": nnx.Rngs(0)}
    attention, mlp = nn.SelfAttention(128, 2, window=16, **options), nn.MLP(128, 128, **options)
    norm = nn.RMSNorm(128, policy=options["policy"])
    gradient = jax.grad(lambda x: mlp(norm(jax.vmap(attention)(x))).astype(jnp.float32).sum())
    with gpus.attached("9.0"), jax.enable_x64():
        traced = jax.jit(gradient).trace(jax.ShapeDtypeStruct((3, 2, 128, 128), jnp.bfloat16))
        assert gpus.kernels_in(traced) > {
            "attention_backward",
            "activation_backward",
            "norm_backward",
        }


def test_the_kernels_reference_drops_what_the_layers_do():
    """It stands in for the kernels under `vmap`, and in a program that turns out to be a CPU's."""
    check(CASES["diagonals"], "pallas", on_a_cpu_beside_a_gpu)


@contextlib.contextmanager
def on_a_cpu_beside_a_gpu():
    with gpus.attached("9.0"), choices.recording() as found:
        yield
    assert found.used == [kernel.KERNEL.name]


def test_only_blocks_that_the_mask_shows_are_scheduled():
    segments = np.repeat(np.arange(4, dtype=np.int32), [256, 384, 64, 320])[None]
    mask = AttentionInputs(segment_ids=segments).visible_keys(1, 1024, 1024, None, 0).causal()
    block, begin, count, clear_begin, clear_end, hides = np.asarray(schedule.table(mask, 128, 128))[
        0
    ].T
    order = np.argsort(block)
    assert begin[order].tolist() == [0, 0, 2, 2, 2, 5, 5, 5]
    assert count[order].tolist() == [1, 2, 1, 2, 3, 1, 2, 3]
    assert np.maximum(clear_end - clear_begin, 0)[order].tolist() == [0, 1, 0, 1, 2, 0, 0, 1]
    assert count.reshape(4, 2).sum(1).tolist() == [4, 4, 3, 4]
    assert not hides.any()


@pytest.mark.parametrize(
    ("capability", "changes", "used", "reasons"),
    [
        ("9.0", {"rate": 0.1, "documents": True}, ["attention"], {}),
        ("9.0", {"size": 256}, ["cuDNN attention"], {}),
        ("9.0", {"size": 80}, ["cuDNN attention"], {}),
        ("9.0", {"queries": 200}, ["cuDNN attention"], {}),
        ("9.0", {"queries": 200, "size": 80, "documents": True}, ["attention"], {}),
        ("9.0", {"queries": 64, "rate": 0.1}, [], {"attention": "more than 64 x 64 scores"}),
        (
            "8.0",
            {"documents": True},
            ["cuDNN attention"],
            {"attention's mask": "9.0, not NVIDIA A100"},
        ),
        (
            "8.0",
            {"rate": 0.1},
            [],
            {"attention": "and cuDNN has no dropout that follows a JAX key"},
        ),
        ("9.0", {"rate": 0.1, "size": 256}, [], {"attention": "at most 128, not 256, and cuDNN"}),
        ("9.0", {"dtype": "float32"}, [], {"attention": "needs a 16-bit compute dtype"}),
    ],
)
def test_the_first_implementation_that_suits_a_case_takes_it(capability, changes, used, reasons):
    case = Case(**{"queries": 128} | changes)
    learned, inputs, _ = make(case)
    with gpus.attached(capability), choices.recording() as found:
        jax.eval_shape(functools.partial(attend, case, "auto"), inputs, *learned)
    assert (found.used, found.reasons.keys()) == (used, reasons.keys())
    assert all(reason in found.reasons[name] for name, reason in reasons.items())


def test_a_run_with_the_oldest_dropout_masks_keeps_them():
    case = Case(128, rate=0.1)
    learned, inputs, _ = make(case)
    with (
        gpus.attached("9.0"),
        use_masks("drawn"),
        pytest.raises(ValueError, match="Pallas attention lacks the dropout masks"),
    ):
        jax.eval_shape(functools.partial(attend, case, "pallas"), inputs, *learned)


def test_tensor_ranks_give_the_kernels_their_own_heads_seeds_and_bias():
    """The kernels' reference runs in their place, behind the same arguments and derivative."""
    sizes = {"attention_dropout": 0.5, "checkpointing": "full", "decoder_layers": 1}
    batch, tx = make_batch(4, family="t5"), jaxmp.adamw(0.1, b1=0, loss_scale=256.0)

    def gradients(attention, *mesh):
        model = make_model("fp16-O2", family="t5", attention=attention, **sizes)
        step = jaxmp.make_train_step(model, tx, jaxmp.make_mesh(*mesh))
        return flat(step(step.init(), batch)[0].optimizer.mu)

    expected = gradients("xla", 1)
    with backend.abstract_mode():
        found = gradients("pallas", 2, 2)
    assert np.linalg.norm(found - expected) < 2**-8 * np.linalg.norm(expected)


def test_t5_with_dropout_stores_nothing_that_grows_with_the_square_of_the_length():
    def stored(length):
        batch, keys = make_batch(2, 0, length, "t5"), dropout_keys(Case())
        pullback = jax.eval_shape(lambda: jax.vjp(lambda m: m.loss(batch, keys).sum(), model)[1])
        return sum(x.size for x in jax.tree.leaves(pullback))

    model = make_model("bf16-O2", family="t5", dropout=0.1, attention_dropout=0.1)
    with backend.abstract_mode():
        short, medium, long = map(stored, (1024, 2048, 4096))
    assert long - medium < 2.01 * (medium - short)
