"""What `make` and pip install, and what `import jaxmp` gives."""

import ast
import importlib
import os
import re
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

import jaxmp
from processes import ROOT


@pytest.fixture
def dry_run(tmp_path):
    """Runs `make -n setup` in an empty folder, with an nvidia-smi that reports the given GPUs."""

    def call(driver, capabilities):
        script = f"""#!/bin/sh
            for capability in {capabilities}; do
                case "$1" in *driver_version) echo {driver}.65.06;; *) echo $capability;; esac
            done
        """
        (tmp_path / "nvidia-smi").write_text(script)
        (tmp_path / "nvidia-smi").chmod(0o755)
        for name in ("pyproject.toml", "constraints.txt"):
            (tmp_path / name).touch()
        command = ["make", "-n", "-f", ROOT / "Makefile", "setup"]
        environment = {"PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}"}
        result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True)
        return (result.stdout + result.stderr).decode()

    return call


@pytest.mark.parametrize(
    ("driver", "capabilities", "extra"),
    [
        (580, "7.0", "cuda12"),
        (580, "9.0 7.0 9.0", "cuda12"),
        (580, "N/A", "cuda12"),
        (575, "9.0", "cuda12"),
        (580, "7.5", "cuda"),
        (590, "12.0 10.0", "cuda"),
        (580, "", "wandb"),
    ],
)
def test_make_takes_the_cuda_that_runs_on_every_gpu(dry_run, driver, capabilities, extra):
    assert re.findall(r"(\w+)\]'", dry_run(driver, capabilities)) == [extra]


def test_make_refuses_an_environment_whose_cuda_is_too_new(dry_run, tmp_path):
    (tmp_path / ".venv/lib/python3.12/site-packages/jax_cuda13_plugin").mkdir(parents=True)
    assert "Remove .venv" in dry_run(580, "7.0")
    assert "Remove .venv" not in dry_run(580, "9.0")


@pytest.mark.parametrize(
    ("name", "version"),
    [
        ("pyyaml", "6.0"),  # It does not build on Python 3.12.
        ("tensorboard", "2.20.0"),  # It imports pkg_resources, which setuptools has dropped.
    ],
)
def test_the_bounds_exclude_releases_that_do_not_work(name, version):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = [*project["dependencies"], *project["optional-dependencies"]["tensorboard"]]
    [requirement] = [x for x in map(Requirement, lines) if x.name == name]
    assert version not in requirement.specifier


def test_type_checkers_see_the_names_that_are_loaded_lazily():
    source = ast.parse((ROOT / "jaxmp/__init__.py").read_text())
    [typed] = [node.body for node in source.body if isinstance(node, ast.If)]
    modules = {alias.asname: node.module for node in typed for alias in node.names}
    assert sorted(modules) == jaxmp.__all__
    assert set(modules) <= set(dir(jaxmp))
    for name, module in modules.items():
        assert getattr(jaxmp, name) is getattr(importlib.import_module(module), name)


def test_importing_jaxmp_does_not_import_jax():
    code = "import sys, jaxmp; sys.exit('jax' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
