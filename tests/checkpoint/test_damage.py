"""What `jaxmp train` does with a run folder that is damaged, foreign or from a newer release."""

import json
import shutil
from pathlib import Path

import pytest

import jaxmp
from commands import FIXTURES, files, rows, run, train
from helpers import PEERS
from jaxmp.checkpoint import integrity
from jaxmp.trainer.meter import Meter
from tiny_models import make_model

FLAGS = "--steps 4 --checkpoint-every 2"


@pytest.fixture
def out(tmp_path):
    """Made by `train(out, FLAGS)`. Never make it again: users have such runs."""
    return Path(shutil.copytree(FIXTURES / "run-checksums", tmp_path / "run"))


def arrays_of(checkpoint):
    return max(checkpoint.glob("state/ocdbt.process_0/d/*"), key=lambda x: x.stat().st_size)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize("damage", [flip_a_bit, truncate, Path.unlink])
def test_damage_to_any_file_of_a_checkpoint_is_found(out, damage):
    checkpoint = out / "checkpoints/4"
    assert integrity.find_damage(checkpoint) is None
    for path, data in files(checkpoint).items():
        if path.name != "checksums.0.json" if damage is Path.unlink else data:
            damage(path)
            shares = [integrity.find_damage(checkpoint, n, 3) for n in range(3)]
            assert any(shares), path
            assert path.name in "".join(filter(None, shares)) or path.name == "checksums.0.json"
            path.write_bytes(data)


@pytest.mark.parametrize("damage", [truncate, Path.unlink])
def test_without_checksums_a_trial_read_finds_what_is_truncated_or_missing(old_run, damage):
    checkpoint = old_run / "checkpoints/4"
    assert integrity.find_damage(checkpoint) is None
    names = ("_CHECKPOINT_METADATA", "state/_METADATA", "state/manifest.ocdbt", "state/d/*")
    for path in (arrays_of(checkpoint), *(next(checkpoint.glob(name)) for name in names)):
        data = path.read_bytes()
        damage(path)
        assert integrity.find_damage(checkpoint), path
        path.write_bytes(data)


def test_a_damaged_newest_checkpoint_is_reported_and_kept_and_the_one_before_is_used(out, capsys):
    intact = out.parent / "intact"
    assert train(intact, "--steps 2") == 0
    for made in (intact, out):  # So that both have the same bits on any CPU.
        shutil.rmtree(made / "checkpoints/2")
        shutil.copytree(FIXTURES / "run-checksums/checkpoints/2", made / "checkpoints/2")
    flip_a_bit(arrays_of(out / "checkpoints/4"))
    damaged = list(files(out / "checkpoints/4").values())
    flags = "--steps 8 --checkpoint-every 2"
    assert train(intact, flags) == 0
    capsys.readouterr()
    assert train(out, flags) == 0
    shown = capsys.readouterr()
    assert f"The checkpoint {out}/checkpoints/4 is damaged: state/ocdbt" in shown.err
    assert "It is kept as damaged-4, and step 2 is used" in shown.err
    assert "Resuming after step 2" in shown.out
    assert rows(out)[2:] == rows(intact)[2:]
    assert sorted(x.name for x in (out / "checkpoints").iterdir()) == ["6", "8", "damaged-4"]
    assert sorted(files(out / "checkpoints/damaged-4").values()) == sorted(damaged)


@pytest.mark.filterwarnings("default:The checkpoint .* is damaged")
def test_readers_of_a_run_pass_over_damage_and_change_nothing(out, capsys):
    truncate(arrays_of(out / "checkpoints/4"))
    before = files(out)
    assert run(f"export {out} {out.parent / 'exported'}") == 0
    shown = capsys.readouterr()
    assert "checkpoints/4 is damaged" in shown.err
    assert f"Wrote {out}, step 2" in shown.out
    assert files(out) == before


def test_with_no_intact_checkpoint_nothing_is_touched(out, capsys):
    (out / "checkpoints/2/state/_METADATA").unlink()
    shutil.rmtree(out / "checkpoints/4/state")
    before = files(out)
    assert train(out, "--steps 6") == 2
    error = capsys.readouterr().err
    assert "checkpoints/4 is damaged" in error
    assert "checkpoints/2 is damaged: state/_METADATA is missing. Put back a copy" in error
    assert files(out) == before


def test_the_library_passes_over_damage_only_on_request(tmp_path):
    step = jaxmp.make_train_step(make_model(), jaxmp.adamw(0.1), jaxmp.make_mesh())
    state, reports = step.init(), []
    with jaxmp.Checkpoints(tmp_path, step, keep=None) as checkpoints:
        for number in range(3):
            checkpoints.save(state._replace(step=state.step + number))
    flip_a_bit(arrays_of(tmp_path / "2"))
    (tmp_path / "damaged-2").mkdir()
    with pytest.raises(ValueError, match=r"does not match its checksum\. Restore an earlier step"):
        checkpoints.restore()
    assert checkpoints.restore(on_damage=reports.append).step == 1
    assert "It is kept as damaged-2-2" in reports[0]
    assert checkpoints.restore(0).step == 0
    with pytest.raises(ValueError, match="keep must be at least 1"):
        jaxmp.Checkpoints(tmp_path, step, keep=0)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("checkpoints/4/_CHECKPOINT_METADATA", 'version": 1', 'version": 5', "checkpoint format 5"),
        ("checkpoints/4/checksums.0.json", 'version": 1', 'version": 2', "checksum format 2"),
        ("run.json", 'version": 3', 'version": 99', "run format 99"),
        ("run.json", '"gpt"', '"mamba"', "names the model family 'mamba'"),
        ("run.json", 'version": 3', 'version": "3"', "or is damaged (TypeError"),
        ("run.json", '"sha256"', '"sha"', "or is damaged (KeyError: 'sha256')"),
        ("run.json", "}", "", "run.json is not valid JSON"),
    ],
)
def test_what_this_release_cannot_read_is_refused(out, capsys, file, old, new, message):
    edit(out / file, old, new)
    before = files(out)
    assert train(out, "--steps 6") == run(f"generate {out} --prompt a") == 2
    assert capsys.readouterr().err.count(message) == 2
    assert files(out) == before


def test_another_tokenizer_or_dataset_of_the_same_length_is_refused(out, tmp_path, capsys):
    (text := tmp_path / "other.txt").write_text((FIXTURES / "text.txt").read_text().upper())
    before = files(out)
    assert train(out, f"--data {text}") == train(out, f"--tokenizer {PEERS / 'tokenizer'}") == 2
    error = capsys.readouterr().err
    assert f"and now 348 tokens of {text} with SHA-256" in error
    assert f"--tokenizer was bytes and is now {PEERS / 'tokenizer'}" in error
    assert files(out) == before


@pytest.mark.parametrize("name", ["notes.txt", "run.json", "metrics.jsonl", "checkpoints/1/x"])
def test_a_folder_that_is_not_a_run_is_left_alone(tmp_path, capsys, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text('{"mine": 1}')
    assert train(tmp_path) == train(tmp_path / name) == 2
    assert capsys.readouterr().err.count("a jaxmp run") == 2
    assert files(tmp_path) == {tmp_path / name: b'{"mine": 1}'}


def test_a_lost_record_is_named_and_one_with_a_byte_order_mark_is_read(out, capsys):
    record = (out / "run.json").read_text()
    (out / "run.json").unlink()
    assert train(out, FLAGS) == 2
    assert "and no run.json. Put a copy of that back" in capsys.readouterr().err
    (out / "run.json").write_text(record, "utf-8-sig")
    assert train(out, FLAGS) == 0


@pytest.mark.filterwarnings("default:The earlier metrics")
def test_the_metrics_of_a_run_whose_checkpoints_are_gone_are_not_overwritten(out, capsys):
    shutil.rmtree(out / "checkpoints")
    before = files(out)
    assert train(out, f"{FLAGS} --seed 5") == 2
    assert "--seed was 0 and is now 5" in capsys.readouterr().err
    assert files(out) == before
    assert train(out, "--steps 1") == 0
    assert (out / "metrics-1.jsonl").read_bytes() == before[out / "metrics.jsonl"]
    assert len(rows(out)) == 1


def test_a_run_that_diverges_keeps_its_good_checkpoints(out, capsys):
    # The weights grow so fast that no later batch is near enough to the limit to stay finite.
    flags = "--optimizer.learning-rate 1000 --optimizer.weight-decay 1e4 --keep-checkpoints 3"
    assert train(out, f"--steps 99 --checkpoint-every 4 {flags}") == 2
    assert "None of them was saved" in capsys.readouterr().err
    first_skipped = next(row["step"] for row in rows(out) if row["skipped"])
    steps = [int(path.name) for path in (out / "checkpoints").iterdir()]
    assert 4 in steps
    assert max(steps) < first_skipped


def test_a_save_that_falls_on_a_skipped_step_follows_the_next_good_one(out, monkeypatch):
    def row(meter, step, *args, real=Meter.row, **options):
        return real(meter, step, *args, **options) | {"skipped": step == 6}

    monkeypatch.setattr(Meter, "row", row)
    assert train(out, "--steps 9 --checkpoint-every 6 --keep-checkpoints 3") == 0
    assert sorted(path.name for path in (out / "checkpoints").iterdir()) == ["4", "7", "9"]


@pytest.mark.filterwarnings("default:Could not write")
@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's /dev/full")
def test_a_lost_trace_or_tensorboard_log_costs_no_step(out, capsys, monkeypatch):
    pytest.importorskip("tensorboard")

    def open_full(path, *args, real=Path.open, **options):
        return real(Path("/dev/full") if "tfevents" in path.name else path, *args, **options)

    monkeypatch.setattr(Path, "open", open_full)
    (out / "profile").touch()
    assert train(out, "--steps 6 --profile --tensorboard") == 0
    error = capsys.readouterr().err
    assert f"Could not write the trace to {out / 'profile'}" in error
    assert error.count(f"Could not write {out / 'tensorboard'}: No space left on device") == 1
    assert (out / "checkpoints/6").exists()


@pytest.mark.filterwarnings("default:.*metrics.jsonl")
def test_lost_metrics_are_reported_and_a_stale_lock_is_ignored(out, capsys):
    lines = (out / "metrics.jsonl").read_text().splitlines(keepends=True)
    (out / "metrics.jsonl").write_text(lines[0] + "\0\0\n" + lines[2] + lines[3][:20])
    (out / "run.lock").write_text("process 1 on a host that is gone")
    assert train(out, "--steps 5") == 0
    error = capsys.readouterr().err
    assert "line 2 is not a step's metrics" in error
    assert "lacks 2 of the first 4 steps" in error
    assert [row["step"] for row in rows(out)] == [1, 3, 5]


def test_a_checkpoint_cannot_name_code_to_run(out, tmp_path, monkeypatch, capsys):
    marker = tmp_path / "ran"
    (tmp_path / "planted.py").write_text(f"open({str(marker)!r}, 'w').close()\nHandler = int")
    monkeypatch.syspath_prepend(tmp_path)
    (out / "checkpoints/4/checksums.0.json").unlink()
    notes = json.loads((file := out / "checkpoints/4/_CHECKPOINT_METADATA").read_text())
    file.write_text(json.dumps(notes | {"item_handlers": {"state": "planted.Handler"}}))
    pickled = f"cbuiltins\nopen\n(V{marker}\nVw\ntR.".encode()
    for name in ("checkpoint", "state/checkpoint"):  # Where older Orbax kept small values.
        (out / "checkpoints/4" / name).write_bytes(pickled)
    assert {train(out, FLAGS), run(f"export {out} {tmp_path / 'exported'}")} <= {0, 2}
    assert not marker.exists()
