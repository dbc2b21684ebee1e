"""Optax chains around a jaxmp optimizer in `make_train_step`, against plain Optax on fp32."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from optax import chain

import jaxmp
from helpers import assert_close, assert_same_bits, bf16, collectives, f16, f32, wrapped_adamw


def eighths(seed):
    """Every dtype holds these values exactly, so all precisions start from the same numbers."""
    generator = np.random.default_rng(seed)
    return {name: generator.integers(1, 9, 8).astype("f4") / 8 for name in ("a", "b")}


START, GRADS = eighths(0), [eighths(seed) for seed in range(1, 5)]
OVERFLOW = GRADS[0] | {"a": np.float32([np.inf, *GRADS[0]["a"][1:]])}
DYNAMIC = jaxmp.DynamicLossScale(1024.0)


class Linear(nnx.Module):
    """The gradient of its loss is the batch's mean row."""

    def __init__(self, dtype):
        self.a, self.b = (nnx.Param(jnp.asarray(START[name].astype(dtype))) for name in "ab")

    def loss(self, batch, keys):
        return (self.a[...].astype(f32) * batch["a"] + self.b[...].astype(f32) * batch["b"]).sum()

    def count(self, batch):
        return len(batch["a"])


def make_step(tx, dtype, devices=1):
    return jaxmp.make_train_step(Linear(dtype), tx, jaxmp.make_mesh(devices))


def batch_of(grads):
    return {name: np.stack([x, x]) for name, x in grads.items()}


def assert_trained_as_in_fp32(state, reference, gradients=GRADS):
    @jax.jit
    def plain_step(params, optimizer, grads):
        loss = optax.tree.vdot(params, grads)
        tx = optax.with_extra_args_support(reference)
        updates, optimizer = tx.update(grads, optimizer, params, value=loss)
        return optax.apply_updates(params, updates), optimizer

    expected, optimizer = START, jax.jit(reference.init)(START)
    for grads in gradients:
        expected, optimizer = plain_step(expected, optimizer, grads)
    found = jax.jit(jaxmp.master_params)(state.params, state.optimizer)
    assert_close(found, expected, 3e-7)


def many_after(tx):
    return chain(
        tx,
        optax.add_decayed_weights(-1e-3),
        optax.ema(0.9),
        optax.scale_by_schedule(lambda count: 1 / (count + 1)),
        optax.contrib.reduce_on_plateau(patience=1),
        optax.keep_params_nonnegative(),
    )


AFTER_OURS = {
    "scale": lambda tx: chain(tx, optax.scale(0.1)),
    "many": many_after,
    "frozen": lambda tx: chain(tx, optax.masked(optax.set_to_zero(), {"a": True, "b": False})),
    "MultiSteps": lambda tx: optax.MultiSteps(chain(tx, optax.ema(0.9)), 2),
    "apply_if_finite": lambda tx: optax.apply_if_finite(chain(optax.ema(0.9), tx), 2),
    "schedule_free": lambda tx: optax.contrib.schedule_free(tx, 1e-3),
}


@pytest.mark.parametrize(
    ("around", "dtype", "make", "options"),
    [
        ("scale", bf16, jaxmp.adamw, {"master": "remainder"}),
        ("scale", f32, jaxmp.adamw, {}),
        ("many", f16, wrapped_adamw, {"loss_scale": 8}),
        ("frozen", bf16, jaxmp.adamw, {"master": "full"}),
        ("MultiSteps", bf16, jaxmp.adamw, {}),
        ("apply_if_finite", bf16, jaxmp.adamw, {}),
        ("schedule_free", bf16, jaxmp.adamw, {}),
    ],
)
def test_a_chain_that_changes_our_updates_trains_as_in_fp32(around, dtype, make, options):
    step = make_step(AFTER_OURS[around](make(1e-3, **options)), dtype)
    state = step.init()
    for grads in GRADS:
        state, _ = step(state, batch_of(grads))
    assert state.params["a"].dtype == dtype
    assert_trained_as_in_fp32(state, AFTER_OURS[around](optax.adamw(1e-3)))


def test_a_transformation_after_zero_gathers_only_16_bits():
    around = AFTER_OURS["scale"]
    step = make_step(around(jaxmp.adamw(1e-3, shard_axis="data")), bf16, devices=2)
    state = step.init()
    found = collectives(step.lower(state, batch_of(GRADS[0])).compile())
    assert {c.dtype for c in found if c.kind == "all-gather"} == {"u16"}
    state, _ = step(state, batch_of(GRADS[0]))
    assert_trained_as_in_fp32(state, around(optax.adamw(1e-3)), GRADS[:1])


def test_check_params_fails_only_for_parameters_changed_between_steps():
    step = make_step(chain(jaxmp.adamw(0.1, check_params=True), optax.scale(0.5)), bf16)
    state = step.init()
    for grads in GRADS:
        state, _ = jax.block_until_ready(step(state, batch_of(grads)))
    state = state._replace(params=jax.tree.map(jnp.negative, state.params))
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="check_params"):
        jax.block_until_ready(step(state, batch_of(GRADS[0])))


def test_a_chain_that_only_holds_our_updates_back_keeps_its_dtypes():
    """Checkpoints refuse other dtypes, so these have to stay what `tx.init` gives."""
    tx = optax.MultiSteps(chain(optax.trace(0.9), jaxmp.adamw(1e-3)), 2)
    step = make_step(tx, bf16)
    assert step.abstract_state().optimizer.inner_opt_state[0].trace["a"].dtype == bf16


STATEFUL = {
    "ema": lambda tx: chain(optax.ema(0.9), tx),
    "hidden by clip": lambda tx: optax.named_chain(
        ("trace", optax.trace(0.9)), ("clip", optax.clip(0.5)), ("ours", tx)
    ),
    "after": many_after,
    "apply_if_finite": lambda tx: optax.apply_if_finite(tx, 100),
    "MultiSteps": lambda tx: optax.MultiSteps(tx, 2),
    "partition": lambda tx: optax.partition({0: tx, 1: optax.adam(1e-3)}, {"a": 0, "b": 1}),
}


@pytest.mark.parametrize(
    ("around", "dtype", "options"),
    [
        ("ema", f16, {"loss_scale": DYNAMIC}),
        ("hidden by clip", f16, {"loss_scale": DYNAMIC}),
        ("apply_if_finite", f16, {"loss_scale": DYNAMIC}),
        ("after", f16, {"loss_scale": 256}),
        ("MultiSteps", bf16, {"skip_nonfinite": True}),
        ("partition", f32, {"skip_nonfinite": True}),
    ],
)
def test_a_skipped_step_leaves_the_whole_chain_alone(around, dtype, options):
    step = make_step(STATEFUL[around](jaxmp.adamw(1e-3, **options)), dtype)
    state = step.init()
    for grads in [*GRADS[:2], OVERFLOW, OVERFLOW, OVERFLOW, *GRADS[2:]]:
        before = all_but_the_counts_of_skips(state)
        state, metrics = step(state, batch_of(grads))
        assert metrics.skipped == (grads is OVERFLOW)
        if grads is OVERFLOW:
            assert_same_bits(all_but_the_counts_of_skips(state), before)
    assert jaxmp.stats(state.optimizer).skipped == 3
    assert metrics.loss_scale == (256 if "loss_scale" in options else 1)
    assert_trained_as_in_fp32(state, STATEFUL[around](optax.adamw(1e-3)))


def all_but_the_counts_of_skips(state):
    def is_ours(node):
        return isinstance(node, jaxmp.AdamState)

    def strip(node):
        return node._replace(skipped=0, grad_norm=0, loss_scale=0) if is_ours(node) else node

    return jax.tree.map(
        np.array, (state.params, jax.tree.map(strip, state.optimizer, is_leaf=is_ours))
    )


def test_a_chain_that_repairs_the_gradients_takes_its_step():
    step = make_step(chain(optax.clip(0.5), jaxmp.adamw(1e-3, skip_nonfinite=True)), bf16)
    state, metrics = step(step.init(), batch_of(OVERFLOW))
    assert not metrics.skipped
    assert_trained_as_in_fp32(state, chain(optax.clip(0.5), optax.adamw(1e-3)), [OVERFLOW])


@pytest.mark.parametrize(
    ("tx", "message"),
    [
        (optax.flatten(jaxmp.adamw(0.1)), "put it inside jaxmp.with_master_weights"),
        (chain(jaxmp.adamw(0.1), jaxmp.adamw(0.1, master="full")), "the same master="),
    ],
)
def test_a_chain_whose_masters_cannot_be_kept_is_refused(tx, message):
    with pytest.raises(ValueError, match=message):
        make_step(tx, bf16)
