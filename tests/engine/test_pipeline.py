"""GPT over the three axes: recipes, creation, and what the compiled step holds."""

import collections
import dataclasses
import re
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxmp
import reference_gpt
from helpers import assert_close, assert_same_bits, cast, collectives, equations, f32
from jaxmp.models import GPT
from tiny_models import CONFIG, flat, make_batch, make_model, params_of

PINNED, SLOW = pytest.mark.pinned_only, pytest.mark.slow


def abstract_step(mesh, *, layers=2, checkpointing="none", **options):
    model = make_model("bf16-O2", layers=layers, checkpointing=checkpointing)
    return jaxmp.make_train_step(model, jaxmp.adamw(0.1, shard_axis="data"), mesh, **options)


def compiled(step):
    return step.lower(step.abstract_state(), make_batch()).compile()


@pytest.mark.parametrize(
    ("precision", "grad_dtype", "options", "checkpointing"),
    [
        ("bf16-O2", "fp32", {"accumulate_dtype": "remainder", "reduce_dtype": "bf16"}, "none"),
        pytest.param("bf16-O1", "bf16", {"sequence_parallel": True}, "selective", marks=SLOW),
        ("fp16-O2", "fp16", {"sequence_parallel": True}, "full"),
        pytest.param("fp16-O1", "fp32", {}, "none", marks=SLOW),
    ],
)
def test_each_recipe_has_the_reference_gradient(precision, grad_dtype, options, checkpointing):
    model = make_model(
        precision, grad_dtype, layers=2, checkpointing=checkpointing, tie_embeddings=not options
    )
    differentiate = jax.jit(jax.value_and_grad(reference_gpt.mean_loss), static_argnums=2)
    loss, grads = differentiate(cast(params_of(model), f32), make_batch(), model.config)
    scale = 256 if model.policy.needs_loss_scale else None
    tx = jaxmp.adamw(0.01, b1=0.0, shard_axis="data" if options else None, loss_scale=scale)
    step = jaxmp.make_train_step(model, tx, jaxmp.make_mesh(2, 2, 2), microbatches=3, **options)
    state, metrics = step(step.init(), make_batch())
    assert_close(
        (metrics.loss, metrics.grad_norm, flat(step.unstack(state).optimizer.mu)),
        (loss, optax.tree.norm(grads), flat(grads)),
        2**-5 if "bf16" in precision else 2**-8,  # Sixteen roundings.
    )


def test_each_device_creates_only_its_shard_with_one_devices_values():
    def make():
        config = dataclasses.replace(CONFIG, layers=4)
        return GPT(config, policy=jaxmp.Policy(), rngs=nnx.Rngs(3))

    step = jaxmp.make_train_step(
        make, jaxmp.adamw(0.1, shard_axis="data"), jaxmp.make_mesh(2, 2, 2)
    )
    state, expected = step.init(), params_of(make())
    assert_same_bits(step.unstack(state).params, expected)

    def share(tree):
        matrices = [x for x in jax.tree.leaves(tree["blocks"]) if x.ndim == 2]
        return sum(x.addressable_shards[0].data.size for x in matrices) / (4 * 12 * 32**2)

    assert (share(state.params), share(state.optimizer.mu)) == (1 / 4, 1 / 8)


def test_nothing_is_recomputed_unless_asked_for():
    def matmuls(checkpointing):
        mesh = jaxmp.make_mesh(pipeline=2)
        step = abstract_step(mesh, checkpointing=checkpointing, microbatches=4)
        return len(re.findall(r" dot\(", compiled(step).as_text()))

    # A block has 8 matmuls and the head 1. Each has two in the backward pass.
    assert matmuls("none") == 3 * (2 * 8 + 1) < matmuls("full")


@pytest.mark.parametrize(
    ("sequence_parallel", "expected"),
    [(False, {"all-reduce": 4}), (True, {"all-gather": 6, "reduce-scatter": 4})],
)
@PINNED
def test_a_layer_has_megatrons_collectives(sequence_parallel, expected):
    def count(layers):
        mesh = jaxmp.make_mesh(tensor=2)
        step = abstract_step(mesh, layers=layers, sequence_parallel=sequence_parallel)
        activations = (12 * 8 * 32, 12 * 4 * 32)
        return collections.Counter(
            c.kind for c in collectives(compiled(step)) if c.size in activations
        )

    assert count(2) - count(1) == expected


def test_data_traffic_does_not_grow_with_the_microbatches_and_buckets_are_few():
    def traffic(microbatches):
        mesh = jaxmp.make_mesh(2, 1, 2)
        step = abstract_step(mesh, layers=4, virtual_stages=2, microbatches=microbatches)
        batch = jax.device_put(make_batch(64), jax.NamedSharding(mesh, jax.P("data")))
        with jax.set_mesh(mesh):
            jaxpr = step._jitted_step.trace(step.abstract_state(), None, batch).jaxpr
        found = collections.Counter()
        for loop in (e for e in equations(jaxpr) if e.primitive.name == "scan"):
            for e in equations(loop.params["jaxpr"]):
                if e.primitive.name.startswith(("psum", "reduce_scatter", "all_")):
                    found[loop.params["length"]] += 1
        return found

    # With no tensor axis these are the data axis's. Only the cooldown's
    # 4 ticks reduce: each of the 4 stages once, in 2 buckets, and the head in 1.
    assert traffic(4) == traffic(32) == {4: 9}


def test_the_tensor_axis_stays_within_a_host(monkeypatch):
    class Device(SimpleNamespace):
        __hash__ = object.__hash__

    devices = [Device(partition_index=number % 2) for number in range(12)]
    monkeypatch.setattr(jax, "devices", lambda: devices)
    monkeypatch.setattr(jaxmp.mesh, "Mesh", lambda grid, *_, **__: grid)
    hosts = np.vectorize(lambda device: device.partition_index)(jaxmp.make_mesh(2, 3, 2))
    assert hosts.tolist() == [[[0] * 3] * 2, [[1] * 3] * 2]
    with pytest.raises(ValueError, match=r"4 would span hosts, which have \[6, 6\].*of 3 or 6"):
        jaxmp.make_mesh(3, 4)
