"""The flags that are read ahead of tyro, because the other flags' defaults depend on them."""

import dataclasses
from pathlib import Path

import pytest

from helpers import PEERS
from jaxmp.cli.settings import parse_plan, parse_train
from jaxmp.models import GPTConfig
from jaxmp.models.families import FAMILIES
from jaxmp.models.family import Family
from jaxmp.utils.ranges import Count


@dataclasses.dataclass(frozen=True)
class WindowedConfig(GPTConfig):
    family = "windowed"

    windows: tuple[Count, ...] = ()
    """Attention window of each layer."""
    sinks: bool = False


@pytest.fixture
def windowed(monkeypatch):
    family = Family(WindowedConfig, presets={"windowed-tiny": {"model": WindowedConfig()}})
    monkeypatch.setitem(FAMILIES, "windowed", family)


@pytest.mark.usefixtures("windowed")
def test_a_family_that_is_registered_late_has_flags_help_and_ranges(tmp_path, capsys):
    config = parse_train(["--model.windows", "4", "8", "windowed-tiny"])
    assert config.model == WindowedConfig(windows=(4, 8))
    assert parse_train(["--model.sinks", "windowed-tiny"]).model.sinks
    with pytest.raises(SystemExit):
        parse_train(["windowed-tiny", "--help"])
    shown = capsys.readouterr().out
    assert "Attention window" in shown
    assert "windowed-tiny." in shown
    (file := tmp_path / "run.yaml").write_text("model:\n  windows: [4, 0]")
    with pytest.raises(ValueError, match=r"line 2: model\.windows must be at least 1"):
        parse_train(["windowed-tiny", "--config", str(file)])


def test_flags_override_the_file_before_the_defaults_are_chosen(tmp_path):
    file = tmp_path / "run.yaml"
    file.write_text(
        f"init_from: {PEERS}/t5-gated\ntokenizer: bytes\npeft: ptuning\n"
        "model: {gated: true, sequence_length: 20}"
    )
    config = parse_train([f"--config={file}"])
    assert (config.out, config.ptuning.tokens) == (Path("runs/t5-gated-ptuning"), 5)
    assert parse_train([f"--config={file}", "--model.sequence_length=8"]).ptuning.tokens == 2
    config = parse_train(["t5-tiny", f"--config={file}", "--init_from", "None", "--peft=None"])
    assert (config.out, config.init_from, config.model.hidden) == (Path("runs/t5-tiny"), None, 96)


@pytest.mark.parametrize("typo", ["--mesh.stage-layer 1 1", "--peft lore"])
def test_a_typo_is_reported_before_the_weights_are_opened(tmp_path, capsys, typo):
    with pytest.raises(SystemExit):
        parse_train(["--init-from", str(tmp_path / "missing"), *typo.split()])
    assert typo.split()[0] in capsys.readouterr().err


def test_a_plan_fixes_the_mesh_sizes_of_flags_and_the_file_but_not_of_the_preset(tmp_path):
    (file := tmp_path / "run.yaml").write_text("mesh: {tensor: 4, data: 2}")
    assert parse_plan(["gpt3-175b"]).given_axes == {}
    request = parse_plan(["gpt3-175b", f"--config={file}", "--mesh.data=None", "--mesh.pipeline=1"])
    assert request.given_axes == {"tensor": 4, "pipeline": 1}
