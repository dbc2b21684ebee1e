import errno
import fcntl
import os

import pytest

from jaxmp.trainer.lock import locked


def test_a_run_of_the_first_release_keeps_a_new_one_out(tmp_path):
    with (tmp_path / "run.lock").open("ab", buffering=0) as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(b"process 7 on node3")
        with pytest.raises(ValueError, match=r"Another run .*process 7 on node3"), locked(tmp_path):
            pass
    with locked(tmp_path):
        assert f"process {os.getpid()} on" in (tmp_path / "run.lock").read_text()
    assert not list(tmp_path.iterdir())


def test_a_file_system_without_locks_gets_a_warning(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.warns(UserWarning, match="cannot be locked .No locks available"), locked(tmp_path):
        pass
