"""The benchmarks' processes take turns, and one that fails or hangs costs the others nothing."""

import textwrap

import pytest

import turns


@pytest.fixture
def script(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", turns.__file__.removesuffix("turns.py"))
    return lambda code: ("-c", f"import os, time; from turns import *\n{textwrap.dedent(code)}")


def test_a_failure_and_two_hangs_lose_no_other_result(script, capfd):
    commands = {
        "fails": script("wait_for_turn(); raise ValueError"),
        "hangs in its turn": script("wait_for_turn(timed=False); time.sleep(60)"),
        "never ready": script("time.sleep(60)"),
    }
    results = []
    for name, command in commands.items():
        group = {name: command, "sound": script("wait_for_turn(); finish({'ms': 1})")}
        with pytest.raises(SystemExit, match=f"above: {name}\\.$"):
            results.extend(turns.in_turns(group, at_once=1, limits=(4, 3)))
    assert results == [("sound", {"ms": 1})] * 3
    errors = capfd.readouterr().err
    assert "hangs in its turn took more than 3 s" in errors
    assert "never ready took more than 4 s" in errors


def test_the_others_stand_still_only_while_a_process_times(script, tmp_path):
    ticks, done = tmp_path / "ticks", tmp_path / "done"
    ticks.touch()
    compiles = f"""
        with open({str(ticks)!r}, "ab", 0) as file:
            while not os.path.exists({str(done)!r}):
                file.write(b".")
                time.sleep(0.005)
        finish("resumed")
    """
    times = f"""
        count = lambda: os.path.getsize({str(ticks)!r})
        wait_for_turn(timed=False)
        first = count()
        while count() < first + 10:
            time.sleep(0.01)
        start_timing()
        time.sleep(1)
        before = count()
        time.sleep(0.3)
        open({str(done)!r}, "w").close()
        finish(count() - before)
    """
    commands = {"compiles": script(compiles), "times": script(times)}
    assert dict(turns.in_turns(commands, limits=(30, 30))) == {"times": 0, "compiles": "resumed"}
