"""ZeRO-2 and ZeRO-3: what a device holds, and that results and checkpoints ignore the stage.

test_meshes.py compares twenty steps at each stage with one device.
"""

import functools
import math

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxmp
from helpers import assert_close, assert_same_bits, collectives, random_tree
from jaxmp import nn, peft
from jaxmp.engine.state import bytes_per_device
from jaxmp.models import GPTConfig
from jaxmp.optim.layout import ReplicatedStateWarning
from jaxmp.utils import trees
from tiny_models import flat, logits_of, make_batch, make_model

COMPACT = {"mu_dtype": "int8", "nu_dtype": "int8"}


def adam(**options):
    return jaxmp.adamw(0.01, eps=1e-4, clip_norm=1.0, **options)


def train(step, state=None, steps=2):
    state, losses = step.init() if state is None else state, []
    for _ in range(steps):
        state, metrics = step(state, make_batch(seed=int(state.step)))
        losses.append(float(metrics.loss))
    return state, np.array(losses)


def abstract_gpt(data, tx=None, method=None, layers=4, hidden=512, **options):
    config = GPTConfig(layers=layers, hidden=hidden, heads=4, sequence_length=8, vocab_size=256)

    def build():
        model = config.build(policy=jaxmp.Policy.from_name("bf16-O2"), rngs=nnx.Rngs(0))
        return peft.apply(model, method) if method else model

    count = sum(x.size for x in jax.tree.leaves(nnx.eval_shape(build)))
    return jaxmp.make_train_step(build, tx or adam(), jaxmp.make_mesh(data), **options), count


def largest_shard(arrays):
    return max(math.prod(x.sharding.shard_shape(x.shape)) / x.size for x in arrays if x.ndim > 1)


@pytest.mark.parametrize("data", [3, 4, 7])
@pytest.mark.parametrize(
    ("options", "moments", "whole", "sharded"),
    [
        ({"zero_stage": 1, "pad_shards": True}, {}, 2, 10),
        ({"zero_stage": 2}, {}, 2, 10),
        ({"zero_stage": 3}, {}, 0, 12),
        ({"zero_stage": 3}, COMPACT, 0, 6.125),
        ({"zero_stage": 3, "method": peft.IA3()}, {}, 0, 2),
    ],
)
def test_a_device_holds_its_share_on_any_number_of_ranks(data, options, moments, whole, sharded):
    step, count = abstract_gpt(data, adam(shard_axis="data", **moments), **options)
    per_parameter = bytes_per_device(step.abstract_state()) / count
    assert per_parameter == pytest.approx(whole + sharded / data, rel=0.08)


def test_stage_1_keeps_the_released_shapes_unless_it_may_pad():
    with pytest.warns(ReplicatedStateWarning, match="pad_shards=True"):
        step, _ = abstract_gpt(3, adam(shard_axis="data"), layers=1)
    state = step.abstract_state()
    shapes = functools.partial(jax.tree.map, np.shape)
    assert shapes(state.optimizer.mu) == shapes(state.optimizer.remainder) == shapes(state.params)


def test_an_optimizer_that_cannot_take_padding_says_what_stays_whole():
    with pytest.warns(ReplicatedStateWarning, match=r"mlp.*3 data ranks.*jaxmp.adamw on its own"):
        abstract_gpt(3, optax.adafactor(0.01), layers=1, zero_stage=3)


CLIP = optax.clip_by_global_norm(0.1)
TAKE_PADDING = {
    "optax": optax.chain(CLIP, optax.adamw(0.01)),
    "chain": optax.chain(CLIP, jaxmp.adamw(0.01, shard_axis="data", **COMPACT), optax.ema(0.5)),
    "wrapped": jaxmp.with_master_weights(optax.adam(0.01, eps=0.0), clip_norm=0.1),
    "every other step": optax.MultiSteps(optax.adagrad(0.1), 2),
}
REFUSE_PADDING = {
    "mean": optax.chain(optax.clip_by_block_rms(0.01), optax.sgd(0.1)),
    "factored": optax.adafactor(0.01, min_dim_size_to_factor=4),
    "a sum of 0 / 0": optax.chain(optax.scale_by_adam(eps=0.0), CLIP, optax.scale(-0.1)),
    "the same in ours": optax.chain(optax.scale_by_adam(eps=0.0), adam()),
    "a sum of weights": optax.lamb(0.01),
    "matmul": optax.contrib.muon(0.01),
    "a scale by shape": optax.chain(CLIP, jaxmp.muon(0.01)),
    "noise": optax.noisy_sgd(0.01, key=0),
    "by shape": optax.adamw(0.01, mask=lambda p: jax.tree.map(lambda x: len(x) == 7, p)),
}


@pytest.mark.parametrize("name", TAKE_PADDING | REFUSE_PADDING)
def test_an_optimizer_gets_padding_only_if_that_changes_nothing(name):
    params = random_tree({"w": (7, 64), "v": (64, 5), "b": (5,), "none": (6, 0)}, np.float32)

    def loss(params, x):
        return ((x @ params["w"] @ params["v"] + params["b"]) ** 2).mean() + params["none"].sum()

    def run(data, **options):
        tx, x = (TAKE_PADDING | REFUSE_PADDING)[name], random_tree({"x": (6, 7)}, np.float32)["x"]
        step = jaxmp.make_train_step(loss, tx, jaxmp.make_mesh(data), params=params, **options)
        state = step.init()
        for _ in range(2):
            state = step.stack(step.unstack(step(state, x)[0]))
        return state, step.unstack(state)

    (state, found), (_, expected) = run(3, zero_stage=3), run(1)
    assert state.params["w"].shape == ((9, 64) if name in TAKE_PADDING else (7, 64))
    assert jax.tree.map(np.shape, found) == jax.tree.map(np.shape, expected)
    assert_close(found.params, expected.params, 1e-3 if name == "chain" else 1e-5)  # int8 rounds.


@functools.cache
def compiled(zero_stage, layers):
    step, count = abstract_gpt(8, layers=layers, hidden=128, zero_stage=zero_stage, microbatches=2)
    return step.lower(step.abstract_state(), make_batch(16)).compile(), count


@pytest.mark.parametrize("zero_stage", [2, 3])
def test_each_microbatch_scatters_its_gradients_and_gathers_16_bits_twice(zero_stage):
    program, count = compiled(zero_stage, 2)
    totals = {}
    for c in collectives(program):
        if c.size > 1:
            totals[c.kind, c.dtype, c.in_loop] = (
                totals.get((c.kind, c.dtype, c.in_loop), 0) + c.size
            )
    table, blocks = 256 * 128, 2 * 12 * 128**2
    # The embedding and the LM head each gather the tied table, and each scatter its gradient.
    gathered = count if zero_stage == 2 else count + table + blocks
    assert totals == {
        ("reduce-scatter", "f32", True): (count + table) / 8,
        ("all-gather", "u16", zero_stage == 3): pytest.approx(gathered, rel=0.01),
    }


@pytest.mark.slow
def test_another_block_costs_a_device_only_its_share():
    """Keeping the block's gathered weights would add 2 bytes a parameter, and its gradients 4."""
    (small, few), (large, many) = compiled(3, 2), compiled(3, 6)
    grown = large.memory_analysis().temp_size_in_bytes - small.memory_analysis().temp_size_in_bytes
    assert grown / (many - few) < 2


@pytest.mark.parametrize(
    ("make_tx", "mesh", "zero_stage"),
    [
        (lambda: optax.chain(optax.clip_by_global_norm(1.0), adam()), (2, 2), 2),
        (lambda: optax.chain(optax.clip_by_block_rms(0.01), optax.sgd(1.0, 0.9)), (2, 1, 2), 3),
    ],
)
def test_any_optimizer_keeps_its_state_sharded(make_tx, mesh, zero_stage):
    expected, losses = train(
        jaxmp.make_train_step(make_model(layers=2), make_tx(), jaxmp.make_mesh())
    )
    mesh = jaxmp.make_mesh(*mesh)
    step = jaxmp.make_train_step(make_model(layers=2), make_tx(), mesh, zero_stage=zero_stage)
    state, found = train(step)
    assert_close(found, losses, 2e-6)
    assert_close(flat(step.unstack(state).params), flat(expected.params), 1e-5)
    assert largest_shard(jax.tree.leaves(state.optimizer)) <= 1 / 2


class Unsplit(nnx.Module):
    """Has Flax's layers and jaxmp's, and no blocks that the step could gather in turn."""

    def __init__(self, layers, width, precision="bf16-O2"):
        rngs, policy = nnx.Rngs(0), jaxmp.Policy.from_name(precision)
        self.embed = nnx.Embed(29, width, rngs=rngs)
        self.ours = nnx.List(
            nn.Linear(width, width, policy=policy, rngs=rngs) for _ in range(layers)
        )
        self.flax = nnx.List(nnx.Linear(width, width, rngs=rngs) for _ in range(layers))

    def loss(self, batch):
        x = self.embed(batch["ids"])
        for ours, theirs in zip(self.ours, self.flax, strict=True):
            x += theirs(jax.nn.tanh(ours(x)))
        logits = self.embed.attend(x)
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"]).mean()


@pytest.mark.parametrize("method", [None, peft.LoRA(rank=2, targets=("ours", "flax"))])
def test_an_unsplit_model_trains_as_on_one_device(method):
    def run(data, **options):
        model = Unsplit(2, 16, "fp32")
        model = peft.apply(model, method) if method else model
        step = jaxmp.make_train_step(model, adam(), jaxmp.make_mesh(data), **options)
        state, losses = train(step, steps=3)
        total, count = step.evaluate(state, make_batch())
        return [*losses, total / count], flat(step.unstack(state).params)

    (losses, params), expected = run(3, zero_stage=3, microbatches=2), run(1)
    assert_close(losses, expected[0], 2e-6)
    assert_close(params, expected[1], 1e-5)


def test_an_unsplit_model_is_never_gathered_whole():
    def temporaries(layers):
        build, mesh = functools.partial(Unsplit, layers, 256), jaxmp.make_mesh(8)
        step = jaxmp.make_train_step(build, adam(), mesh, zero_stage=3, microbatches=2)
        program = step.lower(step.abstract_state(), make_batch(16)).compile()
        return program.memory_analysis().temp_size_in_bytes

    # Whole weights would take 3 bytes a parameter on average, and whole gradients 4.
    assert (temporaries(8) - temporaries(2)) / (6 * 2 * 256**2) < 2


def test_an_overflow_on_one_rank_skips_the_step_on_all():
    tx = adam(loss_scale=jaxmp.DynamicLossScale(initial=2.0**40))
    mesh = jaxmp.make_mesh(3)
    step = jaxmp.make_train_step(make_model("fp16-O2"), tx, mesh, zero_stage=3, microbatches=2)
    state = step.init()
    before = jax.device_get((state.params, state.optimizer.master))
    state, metrics = step(state, make_batch())
    assert metrics.skipped
    assert_same_bits((state.params, state.optimizer.master), before)

    scale = state.optimizer.loss_scale
    scale = scale._replace(scale=jax.device_put(np.float32(256), scale.scale.sharding))
    state, losses = train(
        step, state._replace(optimizer=state.optimizer._replace(loss_scale=scale))
    )
    reference = jaxmp.make_train_step(
        make_model("fp16-O2"), adam(loss_scale=256), jaxmp.make_mesh()
    )
    start = reference.init()
    assert_close(losses, train(reference, start._replace(step=start.step + 1))[1], 2**-10)


@pytest.mark.slow  # test_muon.py makes such a tour with fp32 moments.
def test_a_checkpoint_resumes_at_any_stage_on_any_mesh(tmp_path):
    """Every layout holds the same bits, with remainders and int8 moments, and trains on alike."""

    def make_step(*mesh, **options):
        model, tx = make_model("bf16-O2", layers=2, hidden=64), adam(shard_axis="data", **COMPACT)
        return jaxmp.make_train_step(model, tx, jaxmp.make_mesh(*mesh), **options)

    first = make_step(3, 2, zero_stage=3, microbatches=2, accumulate_dtype="remainder")
    state, _ = train(first)
    saved = jax.device_get(first.unstack(state))
    assert largest_shard(jax.tree.leaves(first.unstack(state).params)) <= 1 / 2
    with jaxmp.Checkpoints(tmp_path / "0", first) as checkpoints:
        checkpoints.save(state)
    _, expected = train(first, state)

    others = make_step(1), make_step(3, 1, 2, zero_stage=2), make_step(5, pad_shards=True), first
    for number, step in enumerate(others):
        with jaxmp.Checkpoints(tmp_path / str(number), step) as checkpoints:
            state = checkpoints.restore()
        assert_same_bits(step.unstack(state), saved)
        with jaxmp.Checkpoints(tmp_path / str(number + 1), step) as checkpoints:
            checkpoints.save(state)
        if number == 0:
            assert_close(train(step, state)[1], expected, 2**-7)
    assert_same_bits(train(first, state)[1], expected)


@pytest.mark.parametrize("data", [2, 3])
def test_loading_and_exporting_keep_the_weights_sharded(data, tmp_path):
    original = make_model(layers=4)
    jaxmp.save_pretrained(original, tmp_path / "before")
    mesh = jaxmp.make_mesh(data)
    abstract = nnx.eval_shape(lambda: original)
    step = jaxmp.make_train_step(abstract, adam(), mesh, zero_stage=3)
    state = step.init(pretrained=jaxmp.open_pretrained(tmp_path / "before"))
    model = step.model(state)
    on_devices = [x for x in jax.tree.leaves((state, model)) if isinstance(x, jax.Array)]
    assert largest_shard(on_devices) < 0.51
    with jax.set_mesh(mesh):
        found = logits_of(model, make_batch())
    assert_close(found, logits_of(original, make_batch()), 2e-6)
    jaxmp.save_pretrained(model, tmp_path / "after")
    files = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("before", "after")]
    assert files[0] == files[1]


def test_weights_that_come_sharded_stay_so_or_the_step_says_so():
    mesh = jaxmp.make_mesh(4)

    def sharded_model():
        return jax.device_put(make_model(), NamedSharding(mesh, P("data")))

    with pytest.warns(UserWarning, match="came sharded.*zero_stage=3"):
        jaxmp.make_train_step(sharded_model(), adam(), mesh).init()
    state = jaxmp.make_train_step(sharded_model(), adam(), mesh, zero_stage=3).init()
    assert largest_shard(trees.by_path(state.params).values()) == 1 / 4
    assert_same_bits(state.params, nnx.state(make_model()))


@pytest.mark.parametrize("data", [2, 3])
def test_another_stages_state_is_refused_until_it_is_converted(data):
    mesh = jaxmp.make_mesh(data)
    one, three = (jaxmp.make_train_step(make_model(), adam(), mesh, zero_stage=n) for n in (1, 3))
    for step, other in ((one, three), (three, one)):
        state, batch = other.init(), {"batch": make_batch()}
        for call, more in ((step, batch), (step.evaluate, batch), (step.model, {})):
            with pytest.raises(ValueError, match=r"step.stack\(other_step.unstack\(state\)\)"):
                call(state, **more)
        assert_same_bits(step.stack(other.unstack(state)), step.init())


@pytest.mark.parametrize("zero_stage", [1, 3])
def test_a_penalty_on_a_weights_leaves_is_refused_and_one_on_its_value_trains(zero_stage):
    class Penalized(Unsplit):
        def loss(self, batch):
            return sum((x**2).sum() for x in self.read(nnx.state(self.ours)))

    def first_step(read):
        model = Penalized(1, 16, "fp32")
        model.read, before = read, np.asarray(model.ours[0].weight[...])
        mesh = jaxmp.make_mesh(2)
        step = jaxmp.make_train_step(model, optax.sgd(0.25), mesh, zero_stage=zero_stage)
        return before, train(step, steps=1)[0].params["ours"][0]["weight"]

    with pytest.raises(TypeError, match=r"pytree leaves of a jaxmp.nn weight.*weight\[...\]"):
        first_step(jax.tree.leaves)
    with pytest.raises(TypeError, match="pytree leaves"):
        first_step(lambda state: jax.lax.cond(True, *[lambda: jax.tree.leaves(state)] * 2))

    def relative(state):  # This reads the leaves too, but wants no gradient through them.
        norm = jax.lax.stop_gradient(optax.tree.norm(jax.tree.leaves(state)))
        return [x[...] / norm for _, x in nnx.to_flat_state(state)]

    before, after = first_step(relative)
    assert_close(after, before * (1 - 0.5 / (before**2).sum()), 1e-6)


@pytest.mark.parametrize("zero_stage", [1, 3])
def test_a_state_from_the_host_trains_on(zero_stage):
    tx, mesh = adam(shard_axis="data"), jaxmp.make_mesh(3)
    step = jaxmp.make_train_step(lambda: Unsplit(1, 6, "fp32"), tx, mesh, zero_stage=zero_stage)
    assert_same_bits(train(step, jax.device_get(step.init())), train(step))


@pytest.mark.parametrize("zero_stage", [0, 4, 2.5, "3", None])
def test_other_stages_are_refused(zero_stage):
    with pytest.raises((TypeError, ValueError), match="zero_stage must be"):
        jaxmp.make_train_step(make_model(), adam(), jaxmp.make_mesh(), zero_stage=zero_stage)
