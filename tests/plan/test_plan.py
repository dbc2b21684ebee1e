"""`jaxmp plan` against real arrays, compiled programs, published sizes and an H100's peaks."""

import collections
import dataclasses
import json
import re

import jax
import pytest

import hlo
import jaxmp
from commands import FIXTURES
from common import RESULTS
from jaxmp.cli.settings import parse_train
from jaxmp.config.build import make_step
from jaxmp.engine.pipeline.schedule import one_forward_one_backward
from jaxmp.engine.state import bytes_per_device
from jaxmp.plan import abstract_run
from jaxmp.plan.estimate import bubble, estimate

TINY = "--model.hidden 16 --model.heads 2 --model.sequence-length 8 --model.layers 2"


def settings(flags):
    return parse_train(flags.split())


def real_step(config):
    mesh = jaxmp.make_mesh(config.mesh.data, config.mesh.tensor, config.mesh.pipeline)
    return make_step(config, mesh), mesh


def on_the_fullest_device(tree):
    held = collections.Counter()
    for shard in (shard for x in jax.tree.leaves(tree) for shard in x.addressable_shards):
        held[shard.device] += shard.data.nbytes
    return max(held.values())


@pytest.mark.parametrize(
    "flags",
    [
        f"{TINY} --model.layers 3 --mesh.data 2 --mesh.tensor 2 --mesh.pipeline 2",
        f"{TINY} --model.layers 1 --mesh.data 4 --precision fp16-O2 --optimizer.mu-dtype int8",
        f"--init-from {FIXTURES / 'run-v1'} --peft lora --mesh.data 2 --optimizer.no-zero",
    ],
    ids=["unequal stages", "masters and scales", "a frozen base"],
)
def test_the_state_is_what_devices_really_hold(flags):
    config = settings(flags)
    memory, state = estimate(config).memory, real_step(config)[0].init()
    assert memory.parameters == on_the_fullest_device((state.params, state.frozen))
    assert memory.optimizer == on_the_fullest_device((state.step, state.optimizer))


def test_a_device_holds_one_microbatch_at_a_time():
    """With a data axis, the last microbatch runs outside the loop."""
    flags = f"{TINY} --model.sequence-length 256 --micro-batch 4 --mesh.data 2 --global-batch"
    one, three = (estimate(settings(f"{flags} {size}")).memory.activations for size in (8, 24))
    assert three < 1.1 * one


def sent_by_a_compiled_step(config):
    """Returns the bytes that rings send over each axis. A loop counts as often as it runs."""
    step, mesh = real_step(config)
    text = step.lower(step.abstract_state(), abstract_run.batch_types(config)).compile().as_text()
    sent = dict.fromkeys(mesh.axis_names, 0)
    for found in hlo.collectives(text, mesh):
        rounds = 2 if found.kind == "all-reduce" else 1
        if len(found.axes) == 1:  # Only the loss and the norm cross several.
            share = 1 - 1 / mesh.shape[found.axes[0]]
            sent[found.axes[0]] += rounds * share * found.bytes * (found.loop_trips or 1)
    return sent


@pytest.mark.parametrize(
    "flags",
    [
        "--mesh.data 4 --mesh.tensor 2 --mesh.sequence-parallel --micro-batch 1",
        "--mesh.data 2 --optimizer.no-zero",
    ],
)
def test_traffic_is_that_of_the_compiled_collectives(flags):
    # In fp32, since a CPU widens 16-bit collectives.
    config = settings(f"{TINY} --model.layers 1 --precision fp32 {flags}")
    planned, compiled = estimate(config).sent, sent_by_a_compiled_step(config)
    assert compiled["data"] > 10_000
    assert planned == pytest.approx(compiled, abs=32)


def test_a_pipeline_rank_sends_what_its_own_passes_do():
    """From 8 to 16 microbatches a rank adds passes, and neither reductions nor memory."""
    flags = f"{TINY} --mesh.tensor 2 --mesh.pipeline 2 --micro-batch 2"
    few, many = (estimate(settings(f"{flags} --global-batch {size}")) for size in (16, 32))
    hidden = 2 * 8 * 16 * 2
    assert many.sent["pipeline"] - few.sent["pipeline"] == 8 * hidden
    # Megatron's four all-reduces per layer. Rank 0 has two more, in fp32, for the embedding.
    assert many.sent["tensor"] - few.sent["tensor"] == 8 * hidden * (4 + 2 * 2)
    assert many.memory.total == pytest.approx(few.memory.total, rel=0.02)


def test_interleaved_stages_reduce_each_gradient_once():
    flags = "--model.layers 4 --mesh.data 2 --mesh.pipeline 2 --mesh.virtual-stages 2"
    plan = estimate(settings(f"{TINY} {flags} --micro-batch 1"))
    hidden, block, embeddings, norm = 8 * 16 * 2, 12 * 16**2 + 13 * 16, (256 + 8) * 16, 2 * 16
    # The first rank scatters fp32 gradients, none for the last norm, and gathers bf16 parameters.
    sent = 4 * (2 * block + embeddings) + 2 * (2 * block + embeddings + norm)
    assert plan.sent["data"] == pytest.approx(sent / 2, abs=32)
    # Idle or not, a rank sends back in each tick, and forward until the last forward pass.
    schedule = one_forward_one_backward(2, 2, 8)
    sends = (1 + len(schedule.backward.stage)) + (1 + schedule.cooldown)
    shared = 4 * (embeddings + norm) / 2
    assert plan.sent["pipeline"] == pytest.approx(sends * hidden + shared, abs=32)
    assert plan.bubble == pytest.approx(1 / (8 * 2 + 1))


@pytest.mark.parametrize(
    ("ranks", "chunks", "microbatches"), [(1, 1, 5), (4, 1, 1), (4, 1, 7), (8, 1, 128), (4, 3, 8)]
)
def test_the_bubble_is_the_published_one(ranks, chunks, microbatches):
    """Narayanan et al. 2021 give (P - 1) / (V M) of the working time."""
    ratio = (ranks - 1) / (chunks * microbatches)
    assert bubble(ranks, chunks, microbatches) == pytest.approx(ratio / (1 + ratio))


@pytest.mark.parametrize(
    ("preset", "devices", "billions"), [("t5-41b", 256, 41), ("gpt3-175b", 1024, 175)]
)
@pytest.mark.pinned_only
def test_zero_saves_all_that_it_should_in_the_large_presets(preset, devices, billions):
    """The table in docs/planning.md must also give the right size for their state."""
    config = settings(preset)
    state = abstract_run.abstract_step(config).abstract_state()
    data = config.mesh.data
    count = sum(x.size for x in jax.tree.leaves(abstract_run.model_of(config)))
    assert (abstract_run.mesh_of(config).size, round(count / 1e9)) == (devices, billions)
    plain = dataclasses.replace(config, optimizer=dataclasses.replace(config.optimizer, zero=False))
    on = bytes_per_device(state.optimizer)
    off = bytes_per_device(abstract_run.abstract_step(plain).abstract_state().optimizer)
    # Two fp32 moments and an int16 remainder, for each bf16 parameter.
    expected = 10 * bytes_per_device(state.params) / 2 * (1 - 1 / data)
    assert 0.99 <= (off - on) / expected <= 1
    manual = (RESULTS.parents[1] / "docs/planning.md").read_text()
    for zero, size in (("on", on), ("off", off)):
        assert re.search(rf"`{preset}` \| {zero} \|.*\| {size / 2**30:.2f} \|", manual)


def test_the_saving_leaves_out_padding_and_vectors_that_do_not_divide():
    flags = f"{TINY} --model.layers 1 --model.mlp-hidden 48 --mesh.data 3 --global-batch 3"
    on, off = (estimate(settings(flags + more)) for more in ("", " --optimizer.no-zero"))
    saved = off.memory.optimizer - on.memory.optimizer
    divided = (2 * 16 * 48 + 48) * 2 / 3  # The MLP's two weights and first bias.
    padded = (4 * (16 - 6) + (256 - 86) + (8 - 3)) * 16  # Attention, tokens and positions.
    assert saved == 10 * (divided + padded)
    assert on.zero_saving == pytest.approx(saved / (off.memory.optimizer * 2 / 3), rel=1e-3)
    assert off.zero_saving is None


@pytest.mark.pinned_only
def test_forty_data_ranks_shard_the_state_of_a_t5_41b_layer():
    config = settings("t5-41b --model.layers 1 --mesh.data 40 --mesh.pipeline 2")
    state = abstract_run.abstract_step(config).abstract_state()
    unsharded = 10 * bytes_per_device(state.params) / 2
    assert bytes_per_device(state.optimizer) == pytest.approx(unsharded / 40, rel=0.02)


def test_each_stage_shards_more_and_sends_more():
    flags = f"{TINY} --model.layers 2 --mesh.data 4 --global-batch 12 --micro-batch 1"
    one, two, three = (estimate(settings(f"{flags} --zero-stage {n}")) for n in (1, 2, 3))
    count, table, blocks = one.parameters, 256 * 16, 2 * (12 * 16**2 + 2 * 16)
    held = [(x.memory.parameters / count, x.memory.gradients / count) for x in (one, two, three)]
    assert held == [(2, 4), (2, 1), (0.5, 1)]
    # The LM head gathers and scatters the tied table once more. Blocks are gathered twice,
    # but for their biases, which no backward pass reads.
    scattered, gathered = 3 * 4 * (count + table), 3 * 2 * (count + table + blocks)
    sent = [4 * count + 2 * count, scattered + 2 * count, scattered + gathered]
    assert [x.sent["data"] for x in (one, two, three)] == pytest.approx(
        [size * 3 / 4 for size in sent], abs=32
    )


def test_a_model_that_no_machine_holds_is_planned():
    hidden = 2**19
    plan = estimate(settings(f"--model.layers 1 --model.hidden {hidden} --model.heads 4096"))
    assert plan.parameters == pytest.approx(12 * hidden**2, rel=1e-3)
    assert (plan.memory.total > 16 * plan.parameters, plan.fits) == (True, "no")


@pytest.mark.parametrize(
    ("case", "parameters"),
    [("gpt2-124m", 124_439_808 + (50304 - 50257) * 768), ("gpt-1.3b", pytest.approx(1.3e9, 0.02))],
)
def test_the_total_is_within_10_percent_of_an_h100s_peak(case, parameters):
    measured = json.loads((RESULTS / "train_step.json").read_text())[f"{case}: jaxmp"]
    plan = estimate(settings(case))
    assert plan.parameters == parameters
    assert plan.memory.gradients == 4 * plan.parameters
    assert plan.memory.total / 2**30 == pytest.approx(measured["peak_gib"], rel=0.1)
