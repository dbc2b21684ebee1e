"""Checkpoints below any path load again, or the path is refused before anything is written."""

import os
import shutil
import tempfile
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import jaxmp
from bare_models import abstract_step, numbered
from commands import FIXTURES, files, losses, run, train
from helpers import assert_same_bits
from properties.seeded import seeded

PIECES = (" ", "[v2]", "[", "]", "*", "**", "?", "{a,b}", "%20", "#", "'", '"', "$HOME", "~", "\n")
PIECES += ("é", "e\u0301", "数据", "данные", "نموذج", "😀", ":", "@", "|", "run", "7", ".", "-")
NAMES = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join)
LINKS = st.sampled_from([None, "to it", "from it"])


@pytest.fixture(scope="module")
def step():
    return abstract_step(w=(40, 30))


@seeded(15)
@given(names=st.lists(NAMES.filter(lambda x: x.strip(".")), min_size=1, max_size=3), link=LINKS)
@example(names=["proj [v2]", "a[1]"], link=None)
@example(names=["**"], link="to it")
def test_checkpoints_below_any_name_are_saved_pruned_and_restored(step, names, link):
    with tempfile.TemporaryDirectory() as root:
        given = real = Path(root, "odd", *names)
        if link:
            given, real = (Path(root, "plain"), real)[:: 1 if link == "to it" else -1]
            real.mkdir(parents=True)
            given.parent.mkdir(parents=True, exist_ok=True)
            given.symlink_to(real)
        with jaxmp.Checkpoints(given, step, keep=1) as checkpoints:
            for number in (1, 2):
                checkpoints.save(numbered(step, number))
        assert os.listdir(real) == ["2"]
        assert all(path.is_relative_to(real) for path in files(Path(root)))
        restored = jaxmp.Checkpoints(given, step).restore()
        assert_same_bits(jax.device_get(restored), jax.device_get(numbered(step, 2)))


def test_a_run_below_odd_names_resumes_and_exports_as_any_other(tmp_path):
    odd = tmp_path / "proj [v2]" / "数据 **"
    odd.mkdir(parents=True)
    (tmp_path / "link").symlink_to(odd)
    assert train(odd / "a[1]", "--steps 2") == train(tmp_path / "link/a[1]", "--steps 4") == 0
    np.testing.assert_allclose(losses(odd / "a[1]"), losses(FIXTURES / "run-checksums"), rtol=1e-3)
    assert run("export", str(odd / "a[1]"), str(odd / "[out]")) == 0
    assert_same_bits(*map(jaxmp.load_pretrained, (odd / "[out]", odd / "a[1]")))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        (os.fsdecode(b"caf\xe9"), "not UTF-8"),
        ("a\\b", "a backslash"),
        ("logs:", 'ends in "gs:"'),
        ("a.__lock", "TensorStore keeps for itself"),
    ],
)
def test_a_path_that_orbax_would_misread_is_refused_at_once(tmp_path, step, capsys, name, cause):
    assert train(tmp_path / name / "run") == 2
    assert cause in capsys.readouterr().err
    with pytest.raises(ValueError, match=cause):
        jaxmp.Checkpoints(tmp_path / name, step)
    assert not os.listdir(tmp_path)

    shutil.copytree(FIXTURES / "run-v3", tmp_path / name)
    with pytest.raises(ValueError, match=cause):
        jaxmp.load_pretrained(tmp_path / name)


def test_a_link_to_a_folder_that_is_not_mounted_is_refused_at_once(tmp_path, capsys):
    (tmp_path / "runs").symlink_to(tmp_path / "disk")
    assert train(tmp_path / "runs/a") == 2
    assert f"is a link to {tmp_path / 'disk'}, which is not there" in capsys.readouterr().err
