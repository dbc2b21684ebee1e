"""Signals, full disks and exhausted memory, against `jaxmp train` in processes of its own."""

import os
import re
import signal
import subprocess
import sys
import time

import pytest

from commands import files, rows, tiny_run, train
from jaxmp.cli import interrupts, main
from kill_and_resume import kill_and_resume
from processes import free_port, job, run_job, shared_compilations, wait_for_step

ENDLESS = "--steps 1000000 --checkpoint-every 1000000"


@pytest.fixture(autouse=True)
def share_compilations_with_subprocesses(monkeypatch):
    # A cache key covers the devices, so a lone subprocess gets as many as this process has.
    for name, value in (shared_compilations() | {"JAX_NUM_CPU_DEVICES": "8"}).items():
        monkeypatch.setenv(name, value)


@pytest.fixture(autouse=True)
def handle_ctrl_c():
    """A shell's background job ignores SIGINT, and hands that down to its processes."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def launch(out, flags, limit=None):
    """`limit` is a resource and its bytes. It might truncate a cache entry, so none is written."""
    arguments = ["train", *tiny_run(out, flags)]
    if limit is None:
        return ["-m", "jaxmp", *arguments], {}
    name, size = limit
    code = f"import resource as r, runpy; r.setrlimit(r.{name}, [{size}] * 2); "
    code += "runpy.run_module('jaxmp', run_name='__main__')"
    return ["-B", "-c", code, *arguments], {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "1e9"}


def two_processes(out, flags, limits=(None, None)):
    flags += (
        f" --cpu-devices 1 --mesh.data 2 --num-processes 2 --coordinator 127.0.0.1:{free_port()}"
    )
    return [launch(out, f"{flags} --process-id {n}", limit) for n, limit in enumerate(limits)]


def saved(out):
    return sorted(path.name for path in (out / "checkpoints").iterdir())


def test_a_killed_run_resumes_bit_for_bit(tmp_path):
    def finish(arguments, out):
        assert main(["train", *arguments, "--out", str(out)]) == 0

    arguments = tiny_run("unused", "--steps 40 --checkpoint-every 4")
    kills, differences = kill_and_resume(tmp_path, arguments, 3, finish=finish)
    assert sum(kills.values()) == 3
    assert differences
    assert not any(differences.values())


def test_sigterm_saves_and_no_second_run_enters_meanwhile(tmp_path, capsys):
    out = tmp_path / "run"
    with job(tmp_path, [launch(out, ENDLESS)]) as [process]:
        wait_for_step(out, 3, [process])
        record = (out / "run.json").read_text()
        assert train(out, "--steps 5") == 2
        assert f"Another run is writing {out} (process {process.pid} on" in capsys.readouterr().err
        assert (out / "run.json").read_text() == record
        process.terminate()
        process.terminate()  # As a scheduler and a launcher each might.
        assert process.wait(60) == 143
    last = len(rows(out))
    assert f"stopped by SIGTERM. Step {last} is saved" in (tmp_path / "0.log").read_text()
    assert saved(out) == [str(last)]
    assert not (out / "run.lock").exists()

    assert (
        train(out, f"--steps {last + 2}")
        == train(tmp_path / "unbroken", f"--steps {last + 2}")
        == 0
    )
    assert f"Resuming after step {last}" in capsys.readouterr().out
    assert rows(out) == rows(tmp_path / "unbroken")


def test_ctrl_c_saves_although_it_ends_the_reader_of_the_output_too(tmp_path):
    arguments, _ = launch(tmp_path, ENDLESS + " --eval-every 1")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([sys.executable, *arguments], **pipes) as process:
        try:
            output = b""
            while b"validation loss" not in output and (line := process.stdout.readline()):
                output += line
            process.stdout.close()
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        finally:
            process.kill()
    assert saved(tmp_path) == [str(len(rows(tmp_path)))]
    assert re.fullmatch(rb"[ -~\n]+validation loss \S+\n", output)  # No colours, and no bar.


def test_a_run_outlives_its_terminal_and_saves_on_sighup(tmp_path):
    out, (terminal, device) = tmp_path / "run", os.openpty()
    arguments, _ = launch(out, ENDLESS + " --eval-every 1")
    with subprocess.Popen(
        [sys.executable, *arguments], stdout=device, stderr=subprocess.PIPE
    ) as process:
        try:
            os.close(device)
            while not (out / "metrics.jsonl").exists():
                os.read(terminal, 4096)
            os.close(terminal)
            wait_for_step(out, len(rows(out)) + 3, [process])
            process.send_signal(signal.SIGHUP)
            error = process.communicate(timeout=60)[1].decode()
        finally:
            process.kill()
    assert process.returncode == 129
    assert "Could not write the output: Input/output error" in error
    assert saved(out) == [str(len(rows(out)))]


def test_a_ctrl_c_during_the_imports_ends_with_one_line():
    code = """if True:
        import signal, sys
        from jaxmp.cli import main
        sys.addaudithook(
            lambda event, x: event == "import" and x[0] == "jaxlib" and signal.raise_signal(2)
        )
        sys.exit(main(["train"]))
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=50)
    assert (result.returncode, result.stderr) == (130, b"jaxmp: interrupted.\n")


def test_a_ctrl_c_that_python_drops_comes_again():
    class Finalized:
        def __del__(self):
            raise KeyboardInterrupt

    def work():
        Finalized()
        for _ in range(3000):
            time.sleep(0.01)

    with interrupts.repeated_if_dropped(), pytest.raises(KeyboardInterrupt):
        work()


def test_a_second_ctrl_c_does_not_wait():
    code = """if True:
        import signal, time, jaxmp
        from jaxmp.trainer.signals import StopRequest
        with StopRequest(jaxmp.make_mesh()):
            for pause in (0, 1.1, 60):
                signal.raise_signal(signal.SIGINT)
                print("alive", flush=True)
                time.sleep(pause)
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, timeout=50)
    assert (result.returncode, result.stdout.count(b"alive")) == (-signal.SIGINT, 2)


def test_all_processes_save_one_step_whichever_gets_the_signal(tmp_path):
    out, last = tmp_path / "run", 0
    for number, receivers in ((signal.SIGTERM, [1]), (signal.SIGINT, [0, 1])):
        with job(tmp_path, two_processes(out, ENDLESS)) as processes:
            wait_for_step(out, last + 3, processes)
            for receiver in receivers:
                processes[receiver].send_signal(number)
                time.sleep(0.01)
            assert [process.wait(60) for process in processes] == [128 + number] * 2
        last = len(rows(out))
        for log in ("0.log", "1.log"):
            assert f"Step {last} is saved" in (tmp_path / log).read_text()
        assert str(last) in saved(out)
    assert [row["step"] for row in rows(out)] == list(range(1, last + 1))

    # The second process's data is damaged, and its next save fails.
    first = min(map(int, saved(out)))
    [data, *_] = out.glob(f"checkpoints/{last}/state/ocdbt.process_1/d/*")
    data.write_bytes(data.read_bytes()[::-1])
    flags = f"{ENDLESS} --checkpoint-every 10 --peer-timeout 5"
    codes, outputs = run_job(tmp_path, two_processes(out, flags, (None, ("RLIMIT_FSIZE", 9000))))
    assert all(codes)
    assert f"It is kept as damaged-{last}, and step {first} is used" in outputs[0]
    assert f"File too large. The checkpoint of step {first} is kept" in outputs[1]
    assert [name for name in saved(out) if name.isdecimal()] == [str(first)]


def test_a_disk_that_takes_no_more_stops_the_run_at_once(old_run, tmp_path):
    before = files(old_run / "checkpoints")
    flags = "--steps 1000000 --checkpoint-every 5 --keep-checkpoints 1"
    codes, [output] = run_job(tmp_path, [launch(old_run, flags, ("RLIMIT_FSIZE", 20000))])
    assert codes == [2]
    assert output.splitlines()[-1] == (
        f"jaxmp: error: Could not save step 5 in {old_run}/checkpoints: File too large. The "
        "checkpoint of step 4 is kept. Fix that, and resume."
    )
    assert "Traceback" not in output
    assert before.items() <= files(old_run / "checkpoints").items()
    assert train(old_run, "--steps 6") == 0
    assert saved(old_run) == ["4", "6"]


@pytest.mark.parametrize("name", ["run.json", "metrics.jsonl"])
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs Linux's /dev/full")
def test_a_full_disk_is_named_and_leaves_the_files_intact(old_run, capsys, name):
    before = (old_run / name).read_bytes()
    (old_run / f"{name}.draft").symlink_to("/dev/full")
    assert train(old_run, "--steps 6") == 2
    assert f"Could not write {old_run / name}: No space left on device" in capsys.readouterr().err
    assert (old_run / name).read_bytes() == before


def test_running_out_of_memory_ends_with_the_settings_that_would_help(tmp_path):
    """Its attention scores would take terabytes."""
    (text := tmp_path / "text.txt").write_text("all work and no play " * 60_000)
    flags = f"--data {text} --model.sequence-length 400000 --val-fraction 0 --precision fp32"
    codes, [output] = run_job(tmp_path, [launch(tmp_path / "run", flags, ("RLIMIT_AS", 2**40))])
    assert codes == [2], output
    assert "Traceback" not in output
    advice = output.partition("jaxmp: error: A device ran out of memory")[2]
    for phrase in ("--micro-batch 2", "--model.checkpointing full", "bf16-O2", "jaxmp plan"):
        assert phrase in advice
    assert "--optimizer.zero" not in advice


@pytest.mark.gpu
def test_running_out_of_a_gpus_memory_ends_likewise(tmp_path):
    arguments = ["-m", "jaxmp", "train", "gpt2-124m", "--global-batch", 64, "--out", tmp_path / "r"]
    codes, [output] = run_job(tmp_path, [(arguments, {"XLA_CLIENT_MEM_FRACTION": "0.1"})])
    assert codes == [2], output
    advice = output.partition("jaxmp: error: A device ran out of memory")[2]
    assert "--micro-batch 8" in advice
    assert "JAX takes 10% of a GPU now" in advice
