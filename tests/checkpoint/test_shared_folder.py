"""Several hosts, one of which sees the run's folder late or never."""

import json

import pytest

from commands import rows, tiny_run
from jaxmp.checkpoint import integrity, shared_folder
from jaxmp.parallel import multihost
from processes import ROOT, free_port, run_job


def test_a_host_that_sees_new_files_late_takes_part_in_a_run(tmp_path):
    out, port = tmp_path / "run", free_port()
    flags = "--steps 2 --val-fraction 0 --cpu-devices 1 --mesh.data 2 --num-processes 2"
    flags += f" --coordinator 127.0.0.1:{port}"
    starts = ["-m", "jaxmp"], [ROOT / "tests/lagging_host.py", out]
    launches = [
        ([*start, "train", *tiny_run(out, f"{flags} --process-id {number}")], {})
        for number, start in enumerate(starts)
    ]
    codes, outputs = run_job(tmp_path, launches)
    assert codes == [0, 0], "\n".join(outputs)
    assert len(rows(out)) == 2
    assert integrity.find_damage(out / "checkpoints/2") is None
    listed = json.loads((out / "checkpoints/2/checksums.1.json").read_text())["files"]
    assert "state/ocdbt.process_1/manifest.ocdbt" in listed


def test_a_folder_is_called_unshared_only_after_longer_than_nfs_remembers(tmp_path, monkeypatch):
    pauses = []
    monkeypatch.setattr(shared_folder.time, "sleep", pauses.append)
    monkeypatch.setattr(multihost, "processes_that_differ", lambda _: [1])
    with pytest.raises(ValueError, match=r"process 1 still sees other files.*all hosts share"):
        shared_folder.common_view(tmp_path, str)
    assert sum(pauses) > 60
    pauses.clear()
    with pytest.raises(OSError, match=r"is not here.*all hosts share"):
        shared_folder.wait_for(tmp_path / "absent")
    assert sum(pauses) > 60
