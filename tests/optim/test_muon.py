"""Muon against Optax and float64, on meshes against one device, and the work that a device does."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from optax.contrib import MuonDimensionNumbers as Dims

import jaxmp
from helpers import (
    as_float64,
    assert_close,
    assert_same_bits,
    bf16,
    bytes_on_one_device,
    cast,
    equations,
    f16,
    f32,
    mesh_of,
    put,
    random_tree,
    run,
)
from jaxmp.optim import muon_rule
from jaxmp.utils import trees
from jaxmp_kernels import backend
from tiny_models import make_batch, make_model

SHAPES = {"wide": (8, 24), "tall": (24, 8), "twin": (24, 8), "bias": (24,), "heads": (2, 8, 4)}
SPECS = {"wide": P(None, "tensor"), "tall": P("tensor"), "twin": P(), "bias": P(), "heads": P()}
GRADS = [random_tree(SHAPES, f32, seed) for seed in range(1, 4)]
BY_HEAD = {"wide": Dims(), "tall": Dims(1, 0), "twin": None, "bias": None, "heads": Dims(1, -1)}


def change(tx, params, gradients=GRADS, step=None):
    """The steps' sum, since an error in it would be lost beside the weights."""
    new = jaxmp.master_params(*run(tx, params, gradients, step))
    return jax.tree.map(np.subtract, as_float64(new), as_float64(params))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"nesterov": False, "beta": 0.8, "ns_steps": 3, "eps": 0.1, "consistent_rms": 0.2}
        | {"weight_decay": 0.5, "weight_decay_mask": {name: name == "tall" for name in SHAPES}}
        | {"adam_b1": 0.5, "adam_b2": 0.7, "adam_eps_root": 0.1, "adam_weight_decay": 0.3},
        {"ns_coeffs": "dion", "preconditioning": "aol", "adam_learning_rate": lambda n: n / 10},
        {"muon_weight_dimension_numbers": BY_HEAD, "preconditioning": "schatten", "adaptive": True},
        {"muon_weight_dimension_numbers": lambda _: BY_HEAD | {"heads": Dims((0, 2), 1)}}
        | {"preconditioning": "spectral", "ns_coeffs": (2, -1.5, 0.5)},
    ],
)
def test_fp32_weights_move_as_under_optax(options):
    params, rate = random_tree(SHAPES, f32), lambda count: 0.1 / (count + 1)
    expected, _ = run(optax.contrib.muon(rate, **options), params, GRADS)
    expected = jax.tree.map(np.subtract, as_float64(expected), as_float64(params))
    assert_close(change(jaxmp.muon(rate, **options), params), expected, 5e-5)


@pytest.mark.parametrize(("dtype", "fused"), [(bf16, True), (bf16, False), (f16, True)])
def test_16_bit_weights_train_exactly_as_fp32_ones(dtype, fused):
    params, tx = random_tree(SHAPES, dtype), jaxmp.muon(1e-4, weight_decay=0.1, clip_norm=1.0)
    found = run(tx, params, GRADS, tx.step if fused else None)
    expected, state = run(tx, cast(params, f32), GRADS, tx.step)
    assert_same_bits((jaxmp.master_params(*found), found[1].mu), (expected, state.mu))


def test_both_rules_share_the_norm_the_loss_scale_and_a_skip():
    params = random_tree(SHAPES, f32)
    expected, _ = run(
        optax.chain(optax.clip_by_global_norm(1.0), optax.contrib.muon(0.1, eps=0.01)),
        params,
        GRADS,
    )
    tx = jaxmp.muon(0.1, eps=0.01, clip_norm=1.0, loss_scale=64.0)
    first, *others = (jax.tree.map(lambda x: 64 * x, grads) for grads in GRADS)
    spoiled = [first | {name: first[name].at[0].set(jnp.inf)} for name in ("bias", "tall")]
    found, state = run(tx, params, [first, *spoiled, *others], tx.step)
    assert_close(found, expected, 1e-5)
    assert (state.count, state.skipped) == (3, 2)
    assert state.grad_norm == pytest.approx(optax.tree.norm(GRADS[-1]))


def test_adamws_options_reach_the_matrices():
    params, in_group = random_tree(SHAPES, f32), {name: name == "twin" for name in SHAPES}
    options = {"decoupled": False, "weight_decay": 0.5, "adam_weight_decay": 0.5}
    tx = jaxmp.muon(0.1, groups=[jaxmp.ParamGroup(in_group, learning_rate=0.0)], **options)
    decayed = optax.chain(optax.add_decayed_weights(0.5), optax.contrib.muon(0.1))
    expected = run(decayed, params, GRADS)[0] | {"twin": params["twin"]}
    found, state = run(tx, params, GRADS)
    assert_close(found, expected, 1e-5)
    assert state.grad_norm == pytest.approx(optax.tree.norm(GRADS[-1]))


def test_fp16_matmuls_are_a_gpus_default_and_stay_near_float64_at_any_scale():
    values = np.random.default_rng(0).normal(size=(64, 256)) * np.geomspace(1, 1e-3, 64)[:, None]
    u, s, vt = np.linalg.svd(values, full_matrices=False)
    s /= np.linalg.norm(s)
    for _ in range(5):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    zeros, errors = np.zeros(values.shape, "f4"), {}
    for dtype, scale in (("fp32", 1), ("bf16", 1), ("fp16", 1e-12), ("fp16", 1e12)):
        found = change(jaxmp.muon(0.5, eps=0.0, ns_dtype=dtype), zeros, [f32(scale * values)])
        errors[dtype, scale] = np.linalg.norm(found + u * s @ vt) / np.linalg.norm(s)
    assert errors["fp32", 1] < 2e-5
    assert max(errors["fp16", 1e-12], errors["fp16", 1e12]) < min(5e-3, errors["bf16", 1] / 4)

    def dtypes():
        tx = jaxmp.muon(0.1)
        jaxpr = jax.make_jaxpr(tx.step)(zeros, tx.init(zeros), zeros).jaxpr
        return {x.invars[0].aval.dtype.name for x in matmuls(jaxpr)}

    assert dtypes() == {"float32"}
    with backend.abstract_mode():
        assert dtypes() == {"float16"}
        with jax.default_matmul_precision("highest"):
            assert dtypes() == {"float32"}


def matmuls(jaxpr):
    return [x for x in equations(jaxpr) if x.primitive is jax.lax.dot_general_p]


@pytest.mark.parametrize("kind", ["explicit", "auto", "shard_map"])
def test_a_mesh_gives_one_devices_result_with_sharded_state(kind):
    params = random_tree(SHAPES, bf16)
    options = {"muon_weight_dimension_numbers": BY_HEAD | {"twin": Dims()}, "clip_norm": 1.0}
    expected = change(jaxmp.muon(0.1, **options), params)
    mesh = mesh_of(AxisType.Auto if kind == "auto" else AxisType.Explicit, data=4, tensor=2)
    specs = None if kind == "explicit" else SPECS
    tx = jaxmp.muon(0.1, shard_axis="data", param_specs=specs, **options)
    with jax.set_mesh(mesh):
        params, gradients = put(params, mesh, SPECS), [put(x, mesh, SPECS) for x in GRADS]
        state, step = tx.init(params), tx.step
        if kind == "shard_map":
            of_state = jax.tree.map(lambda x: x.sharding.spec, state)
            step = jax.shard_map(
                step, in_specs=(SPECS, of_state, SPECS), out_specs=(SPECS, of_state)
            )
        assert_close(change(tx, params, gradients, step), expected, 5e-5)
    assert bytes_on_one_device(state.mu["wide"]) == 4 * 8 * 24 / 8
    assert [name for name, x in state.nu.items() if x is not None] == ["bias"]


@pytest.mark.parametrize("shard_axis", ["data", None])
@pytest.mark.parametrize(("elements", "batches"), [(2**27, [2]), (128, [1, 1])])
def test_each_matrix_is_orthogonalized_once_in_batches(monkeypatch, shard_axis, elements, batches):
    monkeypatch.setattr(muon_rule, "BATCH_ELEMENTS", elements)
    # Coefficients of its own keep each case from finding another's trace.
    mesh, tx = mesh_of(data=4, tensor=2), jaxmp.muon(0.1, [(elements, 0, 0)], shard_axis=shard_axis)
    params = put([np.zeros((8, 16), "f4")] * 16, mesh, [P(None, "tensor")] * 16)
    with jax.set_mesh(mesh):
        jaxpr = jax.make_jaxpr(tx.step)(params, tx.init(params), params).jaxpr
    results = [x.outvars[0].aval.shape for x in matmuls(jaxpr)]
    assert [math.prod(x[:-2]) for x in results if x[-2:] == (8, 16)] == batches


def test_shards_that_it_cannot_place_are_refused():
    mesh, tx, spec = mesh_of(tensor=2), jaxmp.muon(0.1), P(None, "tensor")
    for check_vma in (True, False):
        init = jax.shard_map(tx.init, mesh=mesh, in_specs=spec, out_specs=P(), check_vma=check_vma)
        with pytest.raises(ValueError, match=r"cannot tell how .*tensor.* Pass param_specs"):
            jax.eval_shape(init, put(np.zeros((4, 4), "f4"), mesh, spec))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"beta": 1.0}, "beta must"),
        ({"adam_learning_rate": -1.0}, "adam_learning_rate must"),
        ({"ns_steps": 0}, "ns_steps must"),
        ({"ns_coeffs": "polar"}, "ns_coeffs must be three numbers"),
        ({"ns_coeffs": (1, 2)}, "ns_coeffs must be three numbers"),
        ({"ns_dtype": "int8"}, "ns_dtype"),
        ({"preconditioning": "none"}, "Unknown preconditioning"),
        ({"muon_weight_dimension_numbers": Dims()}, "for 'bias', of shape"),
        ({"muon_weight_dimension_numbers": True}, "is True for 'bias'. Give optax"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxmp.muon(0.1, **options).init(random_tree(SHAPES, f32))


def test_injected_hyperparameters_give_the_same_steps():
    params, inject = random_tree(SHAPES, f32), optax.inject_hyperparams
    tx = inject(jaxmp.muon, hyperparam_dtype=f32)(0.1, ns_steps=3, consistent_rms=0.2)
    expected = change(jaxmp.muon(0.1, ns_steps=3, consistent_rms=0.2), params)
    assert_close(change(tx, params), expected, 1e-4)


def test_blocks_that_are_stacked_for_a_scan_get_a_warning():
    with pytest.warns(UserWarning, match=r"leaves 'blocks/heads', of shape \(2, 8, 4\), to Adam"):
        jaxmp.muon(0.1).init({"blocks": random_tree(SHAPES, f32)})


def test_scaled_moments_are_sharded_and_convert():
    shapes, compact = {"w": (8, 64), "table": (8, 64)}, {"mu_dtype": "int8", "nu_dtype": "fp16"}
    options = {"muon_weight_dimension_numbers": {"w": Dims(), "table": None}}
    params, gradients = random_tree(shapes, bf16), [random_tree(shapes, f32, n) for n in (1, 2)]
    expected = change(jaxmp.muon(0.1, **options), params, gradients)
    with jax.set_mesh(mesh := mesh_of(data=2, tensor=4)):
        params, gradients = put((params, gradients), mesh, P(None, "tensor"))
        tx = jaxmp.muon(0.1, shard_axis="data", **options, **compact)
        assert_close(change(tx, params, gradients, tx.step), expected, 0.08)  # int8 has 3 bits.
        wide = jaxmp.muon(0.1, shard_axis="data", **options)
        _, state = jaxmp.convert_state(params, wide.init(params), tx)
    assert (state.nu["w"], state.nu["table"].values.dtype) == (None, f16)


def test_a_state_does_not_convert_between_adam_and_muon():
    params = random_tree(SHAPES, f32)
    with pytest.raises(ValueError, match="its rule"):
        jaxmp.convert_state(params, jaxmp.adamw(0.1).init(params), jaxmp.muon(0.1))


def llama_step(mesh, layers=3, **options):
    tx = jaxmp.muon(0.01, eps=1e-4, consistent_rms=0.2, clip_norm=1.0, shard_axis="data")
    model = make_model(family="llama", layers=layers)
    return jaxmp.make_train_step(model, tx, jaxmp.make_mesh(*mesh), **options)


@pytest.mark.parametrize("family", ["llama", "gpt", "t5", "bert"])
def test_of_a_model_it_takes_the_matrices_of_the_blocks_linear_layers(family):
    model = make_model(family=family)
    state = jaxmp.make_train_step(model, jaxmp.muon(0.1), jaxmp.make_mesh(1)).abstract_state()
    taken = trees.by_path(state.optimizer.mu).keys() - trees.by_path(state.optimizer.nu).keys()
    layers = [path for path, x in nnx.iter_graph(model) if isinstance(x, jaxmp.nn.Linear)]
    assert taken == {(*map(str, path), "weight") for path in layers if path[0] == "blocks"}


def test_a_run_moves_through_meshes_and_zero_stages_as_it_runs_on_one_device(tmp_path):
    """Three data ranks need padding, and three blocks leave a gap in a pipeline's stacks."""
    legs = [((2, 2, 2), 1), ((3, 1, 2), 3), ((3, 2, 1), 2)]
    alone = llama_step((1, 1, 1))
    expected = alone.init()
    for number, (mesh, stage) in enumerate(legs):
        step = llama_step(mesh, zero_stage=stage, microbatches=2)
        batch, before = make_batch(seed=number, family="llama"), as_float64(expected.params)
        with jaxmp.Checkpoints(tmp_path, step) as checkpoints:
            state, _ = step(checkpoints.restore() if number else step.init(), batch)
            checkpoints.save(state)
        expected, _ = alone(expected, batch)
        after = as_float64([step.unstack(state).params, expected.params])
        assert_close(*(jax.tree.map(np.subtract, x, before) for x in after), 2e-3)


def test_a_pipeline_keeps_each_blocks_matrices_on_its_own_rank():
    step = llama_step((1, 1, 2), layers=2)
    found = list(equations(step.trace(make_batch(family="llama")).jaxpr))
    assert not [x for x in found if x.primitive is jax.lax.all_to_all_p]
