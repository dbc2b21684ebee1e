import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import jaxmp
from helpers import PEERS
from tiny_models import make_model

ROOT = Path(__file__).parents[1]


def python(*arguments, **options):
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=240,
        **options,
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_optax_chain():
    output = python(ROOT / "examples/optax_chain.py")
    assert "optax.adamw: weight 1.00000" in output
    assert "jaxmp.adamw: weight 0.89844, master 0.89998" in output


def test_flax_on_a_mesh():
    output = python(ROOT / "examples/flax_on_a_mesh.py")
    first, *_, last = map(float, re.findall(r"loss (\S+)", output))
    assert last < first / 20
    assert "2.5 bytes of state a parameter on each of 4 devices" in output


def test_own_transformer():
    whole, resumed = python(ROOT / "examples/own_transformer.py").split("Resumed")
    first, _, *expected = map(float, re.findall(r"loss ([\d.]+)", whole))
    assert expected[-1] < first / 2
    # The matmuls are in bf16, and another mesh sums them in another order.
    found = list(map(float, re.findall(r"loss ([\d.]+)", resumed)))
    assert found == pytest.approx(expected, abs=5e-3)
    assert "shard is (2, 16, 256)" in whole
    assert "shard is (2, 32, 256)" in resumed


def test_own_model_on_three_axes():
    output = python(ROOT / "examples/own_model_on_three_axes.py")
    first, *_, held_out, restored = map(float, re.findall(r"loss (\S+)", output))
    assert held_out < first / 10
    assert abs(restored - held_out) < 0.01


def test_fine_tune_gpt2(tmp_path):
    """On a small random base, since tests use no network."""
    tokenizer = jaxmp.load_tokenizer(PEERS / "tokenizer")
    base = make_model(vocab_size=tokenizer.size, sequence_length=48)
    jaxmp.save_pretrained(base, tmp_path, tokenizer=tokenizer)
    options = f"--base {tmp_path} --steps 200 --learning-rate 0.02".split()
    output = python(ROOT / "examples/fine_tune_gpt2.py", *options)
    before, after = map(float, re.findall(r"loss (\S+),", output))
    assert after < before / 2
    assert len(set(re.findall(r"is' -> (.*)", output))) == 2


def test_classify_tickets(tmp_path):
    """On a small random base, since tests use no network."""
    tokenizer = jaxmp.load_tokenizer(PEERS / "tokenizer").fit("encoder")
    base = make_model(family="bert", vocab_size=tokenizer.size, sequence_length=48)
    jaxmp.save_pretrained(base, tmp_path, tokenizer=tokenizer)
    options = f"--base {tmp_path} --optimizer.learning-rate 0.01 --precision fp32".split()
    output = python(ROOT / "examples/classify_tickets.py", *options)
    assert "records: 40\n" in output
    assert float(re.findall(r"accuracy: (\S+)%", output)[0]) >= 90
    true = re.findall(r"', '(.*)'\)\n", output.partition("New tickets")[2])
    assert len(true) == 3
    assert re.findall(r'{"label": "(.*?)"', output) == true


def test_import_loads_neither_orbax_nor_the_command_lines_libraries():
    loaded = python("-c", "import sys, jaxmp; jaxmp.adamw(0.1); print(*sys.modules)").split()
    assert "optax" in loaded
    assert not {"orbax", "flax", "tyro", "rich", "yaml"} & set(loaded)


def test_the_wheel_trains_outside_the_checkout(tmp_path):
    python("-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    python("-m", "zipfile", "-e", *tmp_path.glob("*.whl"), tmp_path / "site")
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    code = "import jaxmp, jaxmp_kernels; print(jaxmp.__file__, jaxmp_kernels.__file__)"
    assert python("-c", code, **outside).count(str(tmp_path / "site")) == 2
    flags = "--steps 60 --cpu-devices 2 --sample-bytes 40"
    output = python("-m", "jaxmp", "train", *flags.split(), **outside)
    first, *_, last = map(float, re.findall(r"loss (\S+)", output))
    assert first > 5
    assert last < 3.2
    assert "2 x cpu" in output
    assert "standard library" in output
    assert len(output.partition("Sample:\n")[2]) > 25
    assert (tmp_path / "runs/gpt-tiny/checkpoints/60").is_dir()
