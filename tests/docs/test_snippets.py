"""Every fenced block of the manual runs."""

import re

import huggingface_hub
import jax
import pytest
from huggingface_hub.errors import EntryNotFoundError

from docs import outputs, stand_ins
from docs.pages import blocks, each_page
from docs.runner import run_page


@pytest.fixture(scope="session")
def hub(tmp_path_factory):
    return tmp_path_factory.mktemp("hub")


@pytest.fixture(autouse=True)
def a_readers_folder(tmp_path, hub, monkeypatch):
    def download(name, file, **_):
        if not (path := stand_ins.hub_model(name, hub) / file).exists():
            raise EntryNotFoundError(file)
        return path

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **__: pytest.fail("No hosts."))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    stand_ins.write_sample_files(tmp_path)


@each_page
def test_the_blocks_run(page):
    run_page(page)


@each_page
def test_a_program_makes_the_devices_that_its_mesh_needs(page):
    """The tests have 8, and a reader may have one."""
    code = "".join(block.text for block in blocks(page) if block.language == "python")
    assert "jax_num_cpu_devices" in code or not re.search(r"make_mesh\([^)]*=[2-9]", code)


def test_a_stale_ranking_fails(tmp_path):
    table = "data tensor pipeline ... fits\n2 1 1 1 of 8 9.99 GiB ...\n"
    (page := tmp_path / "page.md").write_text(f"`jaxmp plan --devices 2`:\n```text\n{table}```\n")
    with pytest.raises(AssertionError, match="not printed: 2 1 1"):
        run_page(page)


def test_output_must_have_been_printed_in_that_order():
    printed = "step  1/10  loss 5.9\nstep 10/10  loss 5.1  done\nSaved in runs/a\n"
    outputs.check("step 1/10 loss 5.9\n...\nSaved in ...", printed, same_numbers=True)
    outputs.check("step 500/500  loss 2.107  done", printed, same_numbers=False)
    for shown in ("step 1/10 loss 5.8", "Saved in runs/a\nstep 1/10 ...", "Saved", "..."):
        with pytest.raises(AssertionError):
            outputs.check(shown, printed, same_numbers=True)


@pytest.mark.parametrize(
    ("language", "text", "cause"),
    [
        ("", "jaxmp train", "No runner for a block"),
        ("toml", "a = 1", "No runner for a block"),
        ("python", "print(1)\n```\n```text\n2", "not printed: 2"),
        ("text", "jaxmp: error: no", "nothing before this one"),
        ("sh", "jaxmp --version\n```\nIt prints:\n```text\n0.0.1", "not printed: 0.0.1"),
        ("python", "jaxmp.adamw(0.1)", "'jaxmp' is not defined"),
        ("yaml", "stepz: 1", "stepz"),
        ("jsonl", '{"text": ', "ended with 2"),
        ("sh", "ls", "No runner for the command"),
        ("sh", "jaxmp --version | cat", "no shell"),
        ("sh", "jaxmp generate runs/absent --prompt a", "runs/absent"),
        ("sh", "jaxmp train --data absent.txt", "ended with 2"),
        ("sh", "jaxmp train --model.heads 5", "does not divide"),
        ("sh", "jaxmp train --stepz 5", "^2"),
        ("sh", "mpirun -np 6 jaxmp train --mesh.tensor 4", "does not fit 6 devices"),
        ("sh", "mpirun -np 32 jaxmp train", "--global-batch 16 does not divide"),
        ("sh", "make absent", "non-zero"),
        ("sh", 'pip install ".[absent]"', "No such extra"),
        ("sh", "python benchmarks/first_step.py --absent", "^2"),
    ],
)
def test_a_wrong_block_fails(tmp_path, language, text, cause):
    (page := tmp_path / "page.md").write_text(f"```{language}\n{text}\n```\n")
    with pytest.raises((Exception, SystemExit), match=cause):
        run_page(page)
