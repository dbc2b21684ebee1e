import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxmp
from helpers import (
    adam_float64,
    assert_close,
    assert_same_bits,
    bf16,
    cast,
    f16,
    f32,
    random_tree,
    run,
    via_updates,
)
from jaxmp.optim.base import unwrap
from jaxmp_kernels import interpret_mode, updates

SHAPES = {"w": (33, 17), "b": (17,)}


def gradients(dtype=f32, steps=5, shapes=SHAPES):
    return [random_tree(shapes, dtype, seed) for seed in range(1, steps + 1)]


def repeat(step, grads, state, params, times):
    return jax.lax.scan(
        lambda c, _: (step(grads, c[1], c[0]), None), (params, state), length=times
    )[0]


@pytest.mark.parametrize("in_place", [True, False])
def test_small_updates_add_up_under_scan(in_place):
    tx, one = jaxmp.adamw(1e-4, weight_decay=0.0), jnp.ones((), bf16)
    params, state = repeat(tx.step if in_place else via_updates(tx), one, tx.init(one), one, 1000)
    assert jaxmp.master_params(params, state) == pytest.approx(0.89998, abs=1e-5)
    assert params == jnp.asarray(0.9, bf16)
    assert jaxmp.stats(state).count == 1000


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": True},
        {"b1": 0.5, "b2": 0.8, "eps": 0.1, "eps_root": 0.01},
        {"weight_decay": 0.3, "mask": {"w": True, "b": False}},
        {
            "weight_decay": optax.linear_schedule(0.5, 0, 4),
            "mask": lambda p: {"w": False, "b": True},
        },
    ],
)
def test_tracks_optax_in_fp32(options):
    schedule = optax.linear_schedule(0.05, 0.01, 4)
    params = random_tree(SHAPES, bf16)
    expected, reference = run(optax.adamw(schedule, **options), cast(params, f32), gradients())
    params, state = run(jaxmp.adamw(schedule, **options), params, gradients())
    assert_close(jaxmp.master_params(params, state), expected, 5e-7)
    assert_close((state.mu, state.nu), (reference[0].mu, reference[0].nu), 5e-7)


def test_an_fp32_parameters_update_is_optaxs_own():
    params, [grads] = random_tree(SHAPES, f32), gradients(steps=1)
    ours, theirs = (
        tx.update(grads, tx.init(params), params)[0]
        for tx in (jaxmp.adamw(1e-6), optax.adamw(1e-6))
    )
    assert_close(ours, theirs, 5e-7)


@pytest.mark.parametrize("grad_dtype", [f32, bf16, f16])
@pytest.mark.parametrize("dtype", [f32, bf16, f16])
@pytest.mark.parametrize("decoupled", [True, False])
def test_every_dtype_pair_matches_float64_with_two_rates(dtype, grad_dtype, decoupled):
    shapes = {"a": (7,), "b": (7,)}
    start, grads = random_tree(shapes, dtype), gradients(grad_dtype, 3, shapes)
    group = jaxmp.ParamGroup({"a": False, "b": True}, learning_rate=0.5)
    tx = jaxmp.adamw(0.1, 0.1, 0.2, 0.25, weight_decay=0.1, decoupled=decoupled, groups=[group])
    params, state = run(tx, start, grads, tx.step)
    assert params["a"].dtype == dtype
    for name, rate in (("a", 0.1), ("b", 0.5)):
        expected = adam_float64(
            start[name], [g[name] for g in grads], rate, 0.1, 0.2, 0.25, 0.1, decoupled
        )
        found = jaxmp.master_params(params, state)[name], state.mu[name], state.nu[name]
        assert_close(found, expected, 5e-7)


def test_without_bias_correction():
    tx = jaxmp.adamw(1.0, 0.5, 0.75, eps=0.0, weight_decay=0.0, bias_correction=False)
    params, _ = run(tx, jnp.zeros(()), [jnp.float32(2)] * 2)
    assert params == pytest.approx(-1 / 1**0.5 - 1.5 / 1.75**0.5)


def test_remainders_full_masters_and_fp32_agree_bit_for_bit():
    shapes = {"w": (257, 129), "b": (7,)}
    start, grads = random_tree(shapes, bf16), gradients(bf16, 30, shapes)
    results = []
    for params, master in ((start, "remainder"), (start, "full"), (cast(start, f32), "auto")):
        tx = jaxmp.adamw(1e-3, weight_decay=0.1, clip_norm=1.0, master=master)
        results += [run(tx, params, grads, tx.step), run(tx, params, grads)]
    for params, state in results[1:]:
        assert_same_bits(jaxmp.master_params(params, state), jaxmp.master_params(*results[0]))
    assert_same_bits(results[2][0], results[0][0])


def test_without_a_master_small_updates_are_lost():
    tx, one = jaxmp.adamw(1e-4, master="none"), jnp.ones(1, bf16)
    params, state = repeat(tx.step, one, tx.init(one), one, 100)
    assert params == 1
    assert jax.tree.leaves((state.remainder, state.master)) == []


def test_an_update_that_cannot_be_exact_leaves_no_stale_remainder():
    old, new, remainder = bf16([1]), bf16([1.5 * 2.0**-30]), jnp.int16([77])
    assert updates.applied(old, updates.as_update(old, new)) == 0
    assert updates.reachable_remainder(old, new, remainder) == 0
    assert updates.reachable_remainder(old, bf16([0.5]), remainder) == 77


def test_unscales_then_clips():
    tx = jaxmp.adamw(0.1, clip_norm=1.0, loss_scale=1024)
    _, state = run(tx, jnp.zeros(2, bf16), [jnp.float32([3, 4]) * 1024])
    assert jaxmp.stats(state).grad_norm == 5
    np.testing.assert_allclose(state.mu, [0.06, 0.08], rtol=1e-6)


@pytest.mark.parametrize("clip_norm", [None, 1e6])
def test_the_norm_of_fp16_gradients_does_not_overflow(clip_norm):
    _, state = run(jaxmp.adamw(0.1, clip_norm=clip_norm), jnp.zeros(2, f16), [f16([300, 400])])
    assert jaxmp.stats(state).grad_norm == 500


def test_groups_share_one_clip_norm():
    group = jaxmp.ParamGroup(lambda p: {"a": False, "b": True}, weight_decay=0.5)
    tx = jaxmp.adamw(0.1, weight_decay=0.0, clip_norm=1.0, groups=[group])
    params, state = run(tx, {"a": f32(1), "b": f32(1)}, [{"a": f32(3), "b": f32(4)}])
    assert_close(state.mu, {"a": 0.06, "b": 0.08}, 1e-6)
    assert_close(params, {"a": 0.9, "b": 0.85}, 1e-6)


@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.parametrize("in_place", [True, False])
def test_a_non_finite_step_changes_nothing(bad, in_place):
    tx = jaxmp.adamw(0.1, skip_nonfinite=True)
    start = {"h": bf16([1, -0.0]), "q": f16([1, 2]), "w": f32([1, -0.0])}
    grads = {"h": f32([1, 0]), "q": f32([1, 1]), "w": f32([1, 0])}
    step = tx.step if in_place else via_updates(tx)
    params, state = step(grads, tx.init(start), start)
    new_params, new = step(grads | {"q": f32([1, bad])}, state, params)
    assert_same_bits((new_params, new[:5]), (params, state[:5]))
    assert (jaxmp.stats(new).count, jaxmp.stats(new).skipped) == (1, 1)


def test_scalar_empty_and_integer_leaves():
    params = {
        "scalar": bf16(1),
        "empty": jnp.zeros((0, 3), bf16),
        "int": jnp.int32([5]),
        "no": None,
    }
    grads = jax.grad(lambda p: p["scalar"] + p["empty"].sum(), allow_int=True)(params)
    tx = jaxmp.adamw(0.25, weight_decay=0.0, clip_norm=1.0)
    for step in (tx.step, via_updates(tx)):
        new, _ = step(grads, tx.init(params), params)
        assert_same_bits(new, params | {"scalar": bf16(0.75)})


def test_bf16_moments_do_not_stall():
    tx, ones = jaxmp.adamw(0.0, mu_dtype=bf16, nu_dtype=bf16), jnp.ones(4096)
    _, state = repeat(tx.step, ones, tx.init(ones), ones, 2000)
    assert (state.mu.dtype, state.nu.dtype) == (bf16, bf16)
    assert state.nu.astype(f32).mean() == pytest.approx(1 - 0.999**2000, abs=0.003)


def test_a_gradient_pair_counts_as_its_fp32_value():
    params, grads, tx = random_tree(SHAPES, bf16), gradients(), jaxmp.adamw(0.1, clip_norm=1.0)
    assert_same_bits(run(tx, params, jax.tree.map(jaxmp.split, grads)), run(tx, params, grads))


@pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("in_place", [True, False])
def test_the_kernel_agrees_with_xla(on_gpu, in_place):
    params = {"h": jnp.full(256, 0.3, bf16), "q": jnp.full(128, 0.3, f16), "w": jnp.full(130, 0.3)}
    grads = gradients(bf16, 2, jax.tree.map(jnp.shape, params))
    results = []
    for implementation in ("pallas", "xla"):
        tx = jaxmp.adamw(0.01, implementation=implementation)
        with contextlib.nullcontext() if on_gpu else interpret_mode():
            new, state = run(tx, params, grads, tx.step if in_place else None)
        results.append((jaxmp.master_params(new, state), state.mu, state.nu, state.grad_norm))
    assert_close(*results, 5e-7)


def test_state_types_agree_across_init_update_and_jit():
    params = {"h": jnp.ones(2, bf16), "q": jnp.ones(2, f16), "w": jnp.ones(2)}
    tx = jaxmp.adamw(0.1, loss_scale="dynamic", clip_norm=1, check_params=True)
    state = tx.init(params)
    for step in (tx.step, via_updates(tx), jax.jit(tx.step)):
        found = jax.tree.map(jax.typeof, step(params, state, params))
        assert found == jax.tree.map(jax.typeof, (params, state))


def test_starting_from_fp32_keeps_the_low_bits():
    weights = random_tree({"h": (9,), "q": (9,), "w": (9,)}, f32)
    params = {"h": jnp.zeros(9, bf16), "q": jnp.zeros(9, f16), "w": jnp.zeros(9)}
    tx = optax.chain(optax.identity(), jaxmp.adamw(0.0, check_params=True))
    new, state = jaxmp.set_master_params(params, tx.init(params), weights)
    assert jax.tree.map(jax.typeof, new) == jax.tree.map(jax.typeof, params)
    assert_same_bits(jaxmp.master_params(*via_updates(tx)(weights, state, new)), weights)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"master": "half"}, ValueError, "Unknown master 'half'"),
        ({"b2": 1.0}, ValueError, "b2 must be at least 0 and below 1"),
        ({"clip_norm": 0}, ValueError, "clip_norm must be above 0"),
        ({"weight_decay": np.nan}, ValueError, "weight_decay must be"),
        ({"eps": "1e-8"}, TypeError, "eps must be one number"),
        ({"loss_scale": "auto"}, ValueError, "Unknown loss_scale"),
        ({"loss_scale": -1}, ValueError, "loss_scale must be above 0"),
        ({"nu_dtype": "int4"}, ValueError, "nu_dtype cannot be 'int4'"),
        (
            {"mu_dtype": jnp.int32},
            ValueError,
            "mu_dtype cannot be 'int32'. Use float32, bfloat16, float16 or int8",
        ),
        ({"implementation": "cuda"}, ValueError, "Unknown implementation"),
        ({"groups": [{}]}, TypeError, "list of jaxmp.ParamGroup"),
        ({"groups": [jaxmp.ParamGroup(True)] * 2}, ValueError, "masks disjoint"),
        ({"mask": {"w": True}}, ValueError, "mask has no entry for the parameter 'b'"),
        ({"shard_axis": "data"}, ValueError, "on no mesh"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        jaxmp.adamw(0.1, **options).init(random_tree(SHAPES, bf16))


def test_bad_arguments_are_named():
    params, tx = random_tree(SHAPES, bf16), jaxmp.adamw(0.1)
    state = tx.init(params)
    with pytest.raises(ValueError, match=r'float16\. Use master="full"'):
        jaxmp.adamw(0.1, master="remainder").init(cast(params, f16))
    with pytest.raises(TypeError, match="'w' is float64"):
        tx.init({"w": np.ones(2)})
    with pytest.raises(ValueError, match="needs the parameters"):
        tx.update(params, state)
    with pytest.raises(TypeError, match="order of the arguments"):
        tx.step(params, params, state)
    with pytest.raises(ValueError, match=r"gradient tree .* lacks 'b' and has an extra 'c'"):
        tx.step({"w": params["w"], "c": params["b"]}, state, params)
    with pytest.raises(ValueError, match=r"gradient of 'b' has shape \(1,\)"):
        tx.step(params | {"b": jnp.ones(1)}, state, params)
    with pytest.raises(TypeError, match="gradient of 'b' is int32"):
        tx.step(cast(params, jnp.int32), state, params)
    with pytest.raises(ValueError, match="state's remainder"):
        tx.step(params, state, cast(params, f32))
    with pytest.raises(ValueError, match="state's nu for 'b' is float32"):
        jaxmp.adamw(0.1, nu_dtype=bf16).step(params, state, params)
    with pytest.raises(ValueError, match="another loss_scale"):
        jaxmp.adamw(0.1, loss_scale=2).step(params, state, params)
    with pytest.raises(ValueError, match="holds no state of jaxmp"):
        jaxmp.stats(optax.adam(0.1).init(params))
    with pytest.raises(ValueError, match="state belongs to"):
        jaxmp.master_params({"other": params["w"]}, state)
    with pytest.raises(ValueError, match=r"Pass it as float32\[17\]"):
        jaxmp.set_master_params(params, state, params)


def test_a_stack_keeps_its_blocks_group_and_decay_if_they_agree():
    params, stacked = dict.fromkeys("abc", jnp.ones(1)), {"ab": jnp.ones(2), "c": jnp.ones(1)}

    def adapted(selected):
        group = jaxmp.ParamGroup({name: name in selected for name in params}, learning_rate=0.3)
        tx = jaxmp.adamw(0.1, weight_decay=0.5, mask={"a": 1, "b": 1, "c": 0}, groups=[group])
        return unwrap(tx).for_stacked(params, {("a",): ("ab",), ("b",): ("ab",)})

    assert adapted("a") is None
    new, _ = run(adapted("ab"), stacked, [stacked])
    assert_close(new, {"ab": f32([1 - 0.3 * 1.5] * 2), "c": f32([1 - 0.1])}, 1e-5)
