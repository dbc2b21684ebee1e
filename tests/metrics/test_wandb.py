"""--wandb through the real client. It is offline, or has a loopback port where nothing listens."""

import json
import struct

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from commands import rows, train

BLOCK, HEADER = 2**15, struct.Struct("<IHB")


@pytest.fixture(autouse=True)
def client(monkeypatch, tmp_path):
    settings = {"MODE": "offline", "BASE_URL": "http://127.0.0.1:9", "ERROR_REPORTING": "false"}
    settings |= {f"{x}_DIR": str(tmp_path / x) for x in ("CACHE", "CONFIG", "DATA")}
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    yield
    wandb.teardown()


def records(path):
    """Reads the client's file, which is a LevelDB log of protocol buffers."""
    data, place, pending = path.read_bytes(), HEADER.size, b""
    while place + HEADER.size <= len(data):
        _, length, kind = HEADER.unpack_from(data, place)
        pending += data[place + HEADER.size :][:length]
        place += HEADER.size + length
        place += rest if (rest := -place % BLOCK) < HEADER.size else 0
        if kind in (1, 4):  # This is a whole record, or its last part.
            yield Record.FromString(pending)
            pending = b""


def test_a_resumed_run_continues_its_record_with_every_step_once(old_run):
    assert train(old_run, "--steps 6 --wandb") == train(old_run, "--steps 7") == 0
    assert train(old_run, "--steps 9 --wandb") == 0
    logs = sorted(old_run.glob("wandb/offline-*/*.wandb"), key=lambda x: x.stat().st_mtime)
    found = [record for path in logs for record in records(path)]
    first, second = (x.run for x in found if x.HasField("run"))
    assert (first.run_id, first.project, first.display_name) == (second.run_id, "jaxmp", "run")
    history = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in x.history.item}
        for x in found
        if x.HasField("history")
    ]
    assert [(x["_step"], x["loss"]) for x in history] == [
        (x["step"], x["loss"]) for x in rows(old_run)
    ]
    assert history[-1]["val_loss"] == rows(old_run)[-1]["val_loss"]


@pytest.mark.parametrize("fault", ["no login", "no folders", "log", "finish"])
def test_a_logger_that_fails_costs_no_step(old_run, monkeypatch, capsys, fault):
    def fail(*_, **__):
        raise RuntimeError("out of order")

    if fault == "no login":
        monkeypatch.setenv("WANDB_MODE", "online")
    elif fault == "no folders":
        (old_run / "wandb").touch()
        (old_run / "tensorboard").touch()
    else:
        monkeypatch.setattr(wandb.Run, fault, fail)
    assert train(old_run, "--steps 6 --wandb --tensorboard") == 0
    error = capsys.readouterr().err
    assert error.count("--wandb has failed") == 1
    assert {"no login": "wandb login", "no folders": "--tensorboard has failed"}.get(
        fault, "out of order"
    ) in error
    assert (old_run / "checkpoints/6").is_dir()
