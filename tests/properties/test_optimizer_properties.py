"""`jaxmp.adamw` against the textbook step in float64, over trees, dtypes, settings and meshes.

Each step starts from the state that the last one left, so that errors do not pile up.
"""

import dataclasses
import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import Phase, given
from hypothesis import strategies as st
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import jaxmp
import jaxmp_kernels
from helpers import as_float64, assert_same_bits, bf16, f16, f32, mesh_of, put, via_updates
from jaxmp.optim import layout
from properties.intervals import Interval
from properties.seeded import seeded

STEPS = 4
MESHES = [(d, t) for t in (2, 1, 3, 4) for d in range(8 // t, 0, -1)]
# From docs/optimizer.md: the distance between neighbours, and what a block's largest value hides.
MOMENT_ERRORS = {
    "fp32": (0, 0),
    "bf16": (2**-7, 0),
    "fp16": (2**-10, 2**-28),
    "int8": (2**-3, 2**-15),
}


def one_of(*values):
    return st.sampled_from(values)


@dataclasses.dataclass
class Leaf:
    shape: tuple
    axes: list
    """Each dimension is sharded over this mesh axis, or None."""
    dtype: type
    grad_dtype: type | str
    weight_size: float
    grad_size: float
    decays: bool
    in_group: bool

    @property
    def trains(self):
        return self.dtype != np.int32 and 0 not in self.shape


@st.composite
def leaves(draw, sizes):
    shape, axes = [], []
    for _ in range(draw(one_of(2, 1, 2, 3, 0))):
        axis = draw(one_of(None, None, "tensor", "tensor", "data"))
        axes.append(None if axis in axes else axis)
        length = draw(one_of(sizes["data"], 1, 3, 7, 2 * sizes["data"], math.prod(sizes.values())))
        shape.append(length * sizes.get(axes[-1], 1))
    if shape:
        shape[-1] *= draw(one_of(1, 1, 1, 1, 1, 1, 5, 32, 0))
    dtypes = one_of(bf16, bf16, f16, f16, f32, f32, np.int32), one_of(f32, bf16, f16, "pair")
    magnitudes = one_of(1, 0.02, 1e-4, 100), one_of(1, 1e-3, 1e-7, 1000)
    return Leaf(tuple(shape), axes, *map(draw, (*dtypes, *magnitudes, *[st.booleans()] * 2)))


def nested(draw, nodes):
    """Gathers runs of `nodes` into containers, until one is left."""
    while len(nodes) > 1:
        start = draw(st.integers(0, len(nodes) - 2))
        run = slice(start, start + draw(st.integers(2, 3)))
        members = nodes[run] + draw(one_of([], [], [None], [{}]))
        keyed = [
            dict(zip(keys, members, strict=False))
            for keys in (["w", "a/b", "", "0"], [9, 10, 0, -1])
        ]
        nodes[run] = [draw(one_of(*keyed, members, tuple(members)))]
    return nodes[0]


@dataclasses.dataclass
class Case:
    tree: object
    sizes: dict
    axis_type: AxisType | None
    """This is None if there is no mesh."""
    options: dict
    falling_rate: bool
    fused: bool
    bad_step: int | None
    seed: int


@st.composite
def cases(draw, most_devices=8):
    axis_type = draw(one_of(AxisType.Explicit, AxisType.Explicit, AxisType.Auto, None))
    meshes = [sizes for sizes in MESHES if math.prod(sizes) <= most_devices]
    data, tensor = draw(one_of(*meshes)) if axis_type else (1, 1)
    sizes = {"data": data, "tensor": tensor}
    members = [draw(leaves(sizes)) for _ in range(draw(one_of(3, 4, 2, 1)))]
    dtypes = {leaf.dtype for leaf in members if leaf.trains}
    masters = ["remainder"] if bf16 in dtypes and f16 not in dtypes else []
    moments = one_of("fp32", "fp32", "fp32", "bf16", "fp16", "int8")
    options = {
        "learning_rate": st.floats(1e-4, 0.5),
        "b1": one_of(0.9, 0.0) | st.floats(0.1, 0.99),
        "b2": one_of(0.999, 0.0) | st.floats(0.1, 0.999),
        "eps": one_of(1e-8, 1e-4, 0.25),
        "eps_root": one_of(0.0, 1e-6),
        "weight_decay": one_of(0.1, 0.7, 0.0),
        "nesterov": st.booleans(),
        "decoupled": one_of(True, False),
        "bias_correction": one_of(True, True, False),
        "mu_dtype": moments,
        "nu_dtype": moments,
        "master": one_of("auto", *masters, "auto", "full", "none"),
        "shard_axis": one_of("data", "data", ("data", "tensor"), None) if axis_type else st.none(),
        "clip_norm": one_of(None, 1.0, 1e-3),
        "loss_scale": one_of(None, None, 1024.0, 3.0),
        "skip_nonfinite": st.booleans(),
    }
    options = {name: draw(strategy) for name, strategy in options.items()}
    skips = dtypes and (options["skip_nonfinite"] or options["loss_scale"])
    bad_step = draw(st.integers(0, STEPS - 1)) if skips else None
    rest = draw(st.booleans()), draw(st.booleans()), bad_step, draw(st.integers(0, 2**16))
    return Case(nested(draw, members), sizes, axis_type, options, *rest)


GROUP = {"learning_rate": 0.03, "weight_decay": 0.3}


def make_optimizer(case, specs):
    options = dict(case.options)
    if case.falling_rate:
        options["learning_rate"] = lambda count: (
            case.options["learning_rate"] / (count.astype(f32) + 1)
        )
    return jaxmp.adamw(
        **options,
        mask=jax.tree.map(lambda leaf: leaf.decays, case.tree),
        groups=[jaxmp.ParamGroup(jax.tree.map(lambda leaf: leaf.in_group, case.tree), **GROUP)],
        param_specs=specs if case.axis_type == AxisType.Auto else None,
    )


def textbook_step(case, leaf, t, norm, *arrays):
    """Returns bounds on the weight and both moments after step `t`, counted from 1."""
    o, (g, w, mu, nu) = case.options, map(Interval, arrays)
    o = o | GROUP if leaf.in_group else o
    rate = Interval(o["learning_rate"]) / (t if case.falling_rate and not leaf.in_group else 1)
    b1, b2, decay = o["b1"], o["b2"], w * (o["weight_decay"] * leaf.decays)

    def corrected(x, b, t):
        return x / (Interval(1) - Interval(b) ** t) if o["bias_correction"] else x

    g /= o["loss_scale"] or 1
    if o["clip_norm"] and norm > o["clip_norm"]:
        g *= o["clip_norm"] / norm
    g = g if o["decoupled"] else g + decay
    mu, nu = mu * b1 + g * (1 - b1), nu * b2 + g * g * (1 - b2)
    numerator = corrected(mu, b1, t)
    if o["nesterov"]:
        numerator = corrected(mu, b1, t + 1) * b1 + corrected(g, b1, t) * (1 - b1)
    direction = numerator / ((corrected(nu, b2, t) + o["eps_root"]) ** 0.5 + o["eps"])
    return w - (direction + decay if o["decoupled"] else direction) * rate, mu, nu


def assert_stored_within(case, leaf, bounds, param, weight, *moments):
    kind = jnp.finfo(leaf.dtype)
    rounding = float(kind.eps) / 2, float(kind.smallest_subnormal) / 2
    assert param.dtype == leaf.dtype
    bounds[0].assert_holds(param, "The parameter", *rounding if leaf.dtype != f32 else ())
    if case.options["master"] == "none":
        assert_same_bits(weight, param.astype(f32))
    else:
        bounds[0].assert_holds(weight, "The master weight")
    for name, interval, x in zip(("mu", "nu"), bounds[1:], moments, strict=True):
        relative, hidden = MOMENT_ERRORS[case.options[f"{name}_dtype"]]
        interval.assert_holds(x, name, relative, hidden * np.abs(interval.ends).max())


def assert_sharded(case, leaf, param, *state):
    """ZeRO shards a leaf's state if, and only if, a dimension of the parameter's shard allows."""
    shard = [n // case.sizes.get(axis, 1) for n, axis in zip(leaf.shape, leaf.axes, strict=True)]
    zero_axes = set(jax.tree.leaves(case.options["shard_axis"])) - set(leaf.axes)
    num_shards = math.prod(case.sizes[axis] for axis in zero_axes)
    num_shards = num_shards if any(n % num_shards == 0 for n in shard) else 1
    assert list(param.addressable_shards[0].data.shape) == shard
    for x in state:
        if x is not None:
            x = getattr(x, "values", x)
            assert (x.shape, x.addressable_shards[0].data.size * num_shards) == (
                leaf.shape,
                math.prod(shard),
            )


def random_gradient(generator, leaf):
    """Returns a gradient in its dtype. A pair is fp32 here, and is split on the device."""
    x = leaf.grad_size * generator.normal(size=leaf.shape) * (generator.random(leaf.shape) > 0.1)
    dtype = f32 if leaf.grad_dtype == "pair" else leaf.grad_dtype
    return np.array(x, leaf.dtype if leaf.dtype == np.int32 else dtype)


# An example compiles for about a second, which leaves no time to shrink one.
@seeded(40, phases=[Phase.generate])
@given(cases(), one_of(layout.BUCKET_LEAVES, 2))
def test_a_step_is_the_textbooks_up_to_fp32_rounding(case, bucket_leaves):
    with mock.patch.object(layout, "BUCKET_LEAVES", bucket_leaves):
        check_steps(case)


@seeded(6, phases=[Phase.generate])
@given(cases(most_devices=2))
def test_so_is_the_kernels(case):
    case.options["implementation"], case.fused = "pallas", True
    with jaxmp_kernels.interpret_mode():
        check_steps(case)


def check_steps(case):
    members, structure = jax.tree.flatten(case.tree)
    trained = [i for i, leaf in enumerate(members) if leaf.trains]
    generator = np.random.default_rng(case.seed)
    specs = structure.unflatten(P(*x.axes) for x in members)
    tx = make_optimizer(case, specs)

    def place(arrays):
        tree = structure.unflatten(arrays)
        if case.axis_type is None:
            return jax.device_put(tree)
        return put(tree, mesh_of(case.axis_type, **case.sizes), specs)

    def by_leaf(*trees):
        return list(zip(*map(structure.flatten_up_to, trees), strict=True))

    @jax.jit
    def step(grads, state, params):
        grads = jax.tree.map(
            lambda leaf, g: jaxmp.split(g) if leaf.trains and leaf.grad_dtype == "pair" else g,
            case.tree,
            grads,
        )
        # Optax's apply_updates itself promotes.
        with jax.numpy_dtype_promotion("strict" if case.fused else "standard"):
            return (tx.step if case.fused else via_updates(tx))(grads, state, params)

    # This is a separate jit, since under Auto axes XLA would reshard the step's results for it.
    @jax.jit
    def read(params, state):
        return jaxmp.master_params(params, state), *jaxmp.moments(state)

    initial = [np.array(x.weight_size * generator.normal(size=x.shape), x.dtype) for x in members]
    params, t = place(initial), 0
    state, before = jax.jit(tx.init)(params), [(x, x, 0, 0) for x in initial]
    for number in range(STEPS):
        grads = [random_gradient(generator, leaf) for leaf in members]
        if number == case.bad_step:
            spoilt = grads[generator.choice(trained)]
            spoilt.flat[generator.integers(spoilt.size)] = generator.choice([np.inf, np.nan])
        old = params, state.mu, state.nu, state.remainder, state.master, state.count
        params, state = step(place(grads), state, params)
        if number == case.bad_step:
            new = params, state.mu, state.nu, state.remainder, state.master, state.count
            assert_same_bits(new, old)
            continue

        t, found = t + 1, jax.device_get(jaxmp.stats(state))
        after = by_leaf(*jax.device_get((params, *read(params, state))))
        assert (found.count, found.skipped) == (t, number + 1 - t)
        values = np.concatenate([[], *(as_float64(grads[i]).ravel() for i in trained)])
        norm = Interval(np.linalg.norm(values)) / (case.options["loss_scale"] or 1)
        # The worst case of a sum in any order, which the root halves.
        norm.assert_holds(found.grad_norm, "The norm", values.size * 2.0**-25)
        for i, leaf in enumerate(members):
            if leaf.trains:
                bounds = textbook_step(
                    case, leaf, t, float(found.grad_norm), grads[i], *before[i][1:]
                )
                assert_stored_within(case, leaf, bounds, *after[i])
            else:
                assert_same_bits(after[i][0], initial[i])
        before = after

    stored = by_leaf(params, state.mu, state.nu, state.remainder, state.master)
    for leaf, arrays in zip(members, stored, strict=True):
        if leaf.trains:
            assert_sharded(case, leaf, *arrays)
        else:
            assert not jax.tree.leaves(arrays[1:])
