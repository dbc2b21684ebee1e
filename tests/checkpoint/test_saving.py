"""A save is committed only after it has been opened again, whatever else is in its folder."""

import collections
import math
import shutil
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from orbax.checkpoint import v1 as ocp

import jaxmp
from bare_models import abstract_step, numbered
from commands import FIXTURES, files, losses, rows, run, train
from helpers import assert_same_bits
from jaxmp.checkpoint import orbax_io, run_record
from jaxmp.config.schema import TrainConfig
from jaxmp.config.sections import OptimizerConfig
from jaxmp.trainer.resuming import with_original_schedule
from processes import free_port, run_job

WRITTEN = (
    *("_CHECKPOINT_METADATA", "orbax.checkpoint", "commit_success.txt", "state/_METADATA"),
    *("state/_sharding", "state/array_metadatas/process_0", "state/manifest.ocdbt", "state/d/*"),
    *("state/ocdbt.process_0/manifest.ocdbt", "state/ocdbt.process_0/d/*"),
)


@pytest.fixture(scope="module")
def step():
    return abstract_step(w=(40, 30))


def after_each_write(monkeypatch, damage):
    def save_async(path, *arguments, real=ocp.save_async, **options):
        response = real(path, *arguments, **options)
        finish = response.result
        response.result = lambda: (finish(), damage(Path(path)))
        return response

    monkeypatch.setattr(ocp, "save_async", save_async)


def save(folder, step, *numbers, **options):
    with jaxmp.Checkpoints(folder, step, **options) as checkpoints:
        for number in numbers:
            checkpoints.save(numbered(step, number))


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_list_of_written_files_is_complete(tmp_path, step):
    save(tmp_path, step, 1)
    listed = {path for pattern in WRITTEN for path in (tmp_path / "1").glob(pattern)}
    assert set(files(tmp_path)) - listed == {tmp_path / "1/checksums.0.json"}


@pytest.mark.parametrize("pattern", WRITTEN)
def test_a_save_that_lacks_a_file_fails_and_keeps_the_one_before(
    tmp_path, step, monkeypatch, pattern
):
    save(tmp_path, step, 1)
    before = files(tmp_path)
    after_each_write(monkeypatch, lambda draft: [x.unlink() for x in draft.glob(pattern)])
    with pytest.raises(OSError, match=r"does not open again.*step 1 is kept") as caught:
        save(tmp_path, step, 2, keep=1)
    assert pattern.rstrip("*") in str(caught.value) or "a chunk of the array" in str(caught.value)
    assert files(tmp_path) == before


def test_a_file_that_was_truncated_while_saving_stops_the_run(old_run, monkeypatch, capsys):
    def truncate(draft):
        path = max(draft.glob("state/ocdbt.process_0/d/*"), key=lambda x: x.stat().st_size)
        path.write_bytes(path.read_bytes()[:1000])

    before = files(old_run / "checkpoints")
    after_each_write(monkeypatch, truncate)
    assert train(old_run, "--steps 8 --checkpoint-every 5 --keep-checkpoints 1") == 2
    assert "Could not save step 5" in capsys.readouterr().err
    assert files(old_run / "checkpoints") == before


def test_orbax_gets_the_runs_one_time_limit(old_run, monkeypatch):
    def start_writing(*arguments, real=orbax_io.start_writing):
        limits.append(arguments[-1])
        return real(*arguments)

    limits = []
    monkeypatch.setattr(orbax_io, "start_writing", start_writing)
    assert train(old_run, "--steps 5 --stall-timeout 7200") == 0
    assert limits == [7200]


def test_a_save_that_outlasts_its_limit_names_it(tmp_path, step, monkeypatch):
    from orbax.checkpoint._src.futures import future

    def result(self, timeout=None, real=future.CommitFutureAwaitingContractedSignals.result):
        threading.Event().wait(1.1)
        return real(self, timeout)

    monkeypatch.setattr(future.CommitFutureAwaitingContractedSignals, "result", result)
    with pytest.raises(OSError, match=r"longer than 1 s\. Raise --stall-timeout"):
        save(tmp_path, step, 1, timeout=1)


def test_a_barrier_that_another_process_misses_counts_as_a_timeout(tmp_path):
    code = f"""if True:
        import sys, jax
        address, process = "127.0.0.1:{free_port()}", int(sys.argv[1])
        jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
        jax.devices()
        if process == 0:
            from jaxmp.checkpoint import orbax_io
            try:
                orbax_io.new_barrier(1)("alone")
            except Exception as error:
                print("timeout:", orbax_io.is_timeout(error))
    """
    codes, outputs = run_job(tmp_path, [(["-c", code, number], {}) for number in range(2)])
    assert codes == [0, 0], "\n".join(outputs)
    assert "timeout: True" in outputs[0]
    assert not orbax_io.is_timeout(TimeoutError(110, "Connection timed out"))  # As NFS raises.


def test_a_timeout_is_at_least_a_second_and_may_be_infinite(tmp_path, step):
    save(tmp_path, step, 1, timeout=math.inf)
    with pytest.raises(ValueError, match="timeout, in seconds, must be at least 1, not 0"):
        save(tmp_path, step, timeout=0)


def test_pruning_removes_a_link_and_leaves_its_target(tmp_path, step):
    folder, archive = tmp_path / "checkpoints", tmp_path / "archive"
    save(folder, step, 1)
    (folder / "1").rename(archive)
    (folder / "1").symlink_to(archive)
    (folder / "0.orbax-checkpoint-tmp-old").symlink_to(archive)  # As the first release left it.
    before = files(archive)
    assert jaxmp.Checkpoints(folder, step).restore().step == 1
    save(folder, step, 2, 3, keep=1)
    assert names_in(folder) == ["3"]
    assert files(archive) == before


def test_a_link_whose_target_is_gone_is_reported(tmp_path, step):
    save(tmp_path, step, 1)
    (tmp_path / "2").symlink_to("unmounted/2")
    with pytest.raises(ValueError, match="a link to unmounted/2, which is not there"):
        jaxmp.Checkpoints(tmp_path, step).restore()


def test_a_checkpoint_that_cannot_be_deleted_ends_no_run(tmp_path, step, monkeypatch):
    def refuse(path):
        raise PermissionError(13, "Permission denied")

    save(tmp_path, step, 1)
    monkeypatch.setattr(shutil, "rmtree", refuse)
    with pytest.warns(UserWarning, match="Could not delete .*Permission denied"):
        save(tmp_path, step, 2, 3, keep=1)
    assert jaxmp.Checkpoints(tmp_path, step).restore().step == 3


def test_parameters_whose_names_would_collide_are_refused_before_any_step(tmp_path):
    step = abstract_step(**{"a.b": (2,), "a": {"b": (2,)}})
    with pytest.raises(ValueError, match=r"would both be saved as params\.w\.a\.b"):
        jaxmp.Checkpoints(tmp_path, step)


def test_keys_that_read_alike_are_refused():
    params = collections.OrderedDict({1: jnp.ones(2), "1": jnp.ones(3)})
    with pytest.raises(ValueError, match="Two arrays have the same path, '1'"):
        jaxmp.adamw(0.1).init(params)


def test_a_chains_state_that_was_saved_in_16_bits_is_widened(tmp_path):
    step = abstract_step(optax.chain(jaxmp.adamw(0.1), optax.ema(0.9)), w=(4,))
    state, values = step.init(), np.array([1, 2, 3, 4.5], np.float32)
    ours, average = state.optimizer
    narrow = jax.tree.map(lambda x: (x + values).astype(jnp.bfloat16), average.ema)
    with jaxmp.Checkpoints(tmp_path, step) as checkpoints:
        checkpoints.save(state._replace(optimizer=(ours, average._replace(ema=narrow))))
        assert_same_bits(checkpoints.restore().optimizer[1].ema, values)


@pytest.mark.parametrize("moments", [None, jnp.int8])
def test_empty_and_oddly_named_parameters_are_kept(tmp_path, moments):
    shapes = {"none": (0, 4), "a/b": (2,), "a": (3,), "é [*": (), "c.d": (2,), "e/": (1,)}
    step = abstract_step(jaxmp.adamw(0.1, mu_dtype=moments), **shapes)
    state, _ = step(step.init(), np.ones((2, 1), np.float32))
    with jaxmp.Checkpoints(tmp_path, step) as checkpoints:
        checkpoints.save(state)
        restored = checkpoints.restore()
    assert_same_bits(jax.device_get(restored), jax.device_get(state))
    assert restored.params["w"]["none"].shape == (0, 4)


@pytest.mark.parametrize("with_checksums", [True, False])
def test_a_run_that_was_saved_without_its_index_is_repaired(tmp_path, caplog, with_checksums):
    """The first release made this fixture below `proj [v2]`. Never make it again."""
    out = Path(shutil.copytree(FIXTURES / "run-no-index", tmp_path / "proj [v2]/run"))
    assert not list(out.glob("checkpoints/*/state/manifest.ocdbt"))
    if not with_checksums:
        (out / "checkpoints/2/checksums.0.json").unlink()
    assert run("export", str(out), str(tmp_path / "exported")) == 0
    assert "Repaired" in caplog.text
    assert train(out, "--steps 4") == 0
    np.testing.assert_allclose(losses(out), losses(FIXTURES / "run-checksums"), rtol=1e-3)


def test_a_continued_run_keeps_the_warm_up_that_it_began_with(old_run, capsys):
    """It began with one step of warm-up, and a tenth of 60 steps would be six."""
    tiny = (FIXTURES / "tiny.yaml").read_text().replace(", decay_steps: 10", "")
    (config := old_run.parent / "tiny.yaml").write_text(tiny)
    data = FIXTURES / "text.txt"
    assert run(f"train --config {config} --data {data} --out {old_run} --steps 60") == 0
    cosine = [0.002 + 0.009 * (1 + np.cos(np.pi * (step - 1) / 59)) for step in range(5, 61)]
    np.testing.assert_allclose([row["learning_rate"] for row in rows(old_run)[4:]], cosine, 1e-5)
    assert "warmup" not in (shown := capsys.readouterr().out)
    before = rows(old_run)[3]["learning_rate"]
    assert f"the learning rate jumps from {before:.3g} to {cosine[0]:.3g} at step 5" in shown

    def warmup(config):
        return with_original_schedule(config, run_record.find(old_run)).optimizer.warmup_steps

    assert warmup(TrainConfig(steps=900)) == 1
    assert warmup(TrainConfig(steps=900, optimizer=OptimizerConfig(warmup_steps=70))) == 70
