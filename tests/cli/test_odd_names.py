"""Names that would break a picture or drive a terminal."""

import os
from pathlib import Path
from xml.etree import ElementTree

import matplotlib
import pytest

from jaxmp.cli import main
from jaxmp.metrics.console import Report

NOT_UTF8 = os.fsdecode(b"caf\xe9")


def test_plot_shows_any_name_as_it_is_or_with_escapes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    labels = {"a\x01\x1b[2J\n": r"a\x01\x1b[2J\n", NOT_UTF8: r"caf\udce9", "\uffff": r"\uffff"}
    labels |= {name: name for name in ("_first", "$x^$", r"a\$b$", "<&--")}
    for name in labels:
        Path(name).mkdir()
        Path(name, "metrics.jsonl").write_text('{"step": 1, "loss": 2}\n')
    out = f"\x1b{NOT_UTF8}.svg"
    with matplotlib.rc_context({"svg.fonttype": "none"}):  # Text stays text, and can be compared.
        assert main(["plot", *labels, "--out", out]) == 0
    assert set(labels.values()) <= set(ElementTree.parse(out).getroot().itertext())
    assert capsys.readouterr().out == "Wrote \ufffdcaf\ufffd.svg\n"


@pytest.mark.parametrize("name", ["a\x1b[2Jb", "a\x9bb", NOT_UTF8])
def test_no_name_reaches_the_terminal_raw(tmp_path, capsys, name):
    report = Report(1, quiet=False)
    report.say(name)
    report.warn(name)
    assert main(["plot", str(tmp_path / name)]) == 2
    lines = "".join(capsys.readouterr()).splitlines()
    assert [line.isprintable() and "\ufffd" in line for line in lines] == [True] * 3
