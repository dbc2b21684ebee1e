"""A program written against a release keeps working: its calls still bind, and its flags parse.

Each `fixtures/interface-*.json` is what `describe` returned for a release. Never write one again.
For a new release, run `PYTHONPATH=tests python tests/test_released_interface.py` and store what
it prints.
"""

import inspect
import json
import re
from pathlib import Path

import pytest

import jaxmp
from docs import interface
from jaxmp.config.presets import PRESETS

RELEASES = sorted(Path(__file__).parent.glob("fixtures/interface-*.json"))
# docs/api.md names these in its sentences, and not in its tables' first column.
_IN_SENTENCES = {
    "Embedding.logits": jaxmp.nn.Embedding.logits,
    "Weight.read": jaxmp.nn.Weight.read,
    "BERT.order_logits": jaxmp.models.BERT.order_logits,
    **{
        f"{config.__name__}.build": config.build
        for config in (jaxmp.models.GPTConfig, jaxmp.models.T5Config, jaxmp.models.BERTConfig)
    },
}


def parameter_rows(parameters):
    """Returns each parameter's name, its kind, and its default if it has one."""
    rows = []
    for parameter in parameters:
        rows.append([parameter.name, parameter.kind.name])
        if parameter.default is not parameter.empty:
            rows[-1].append(re.sub(r"<class '[\w.]*?(\w+)'>", r"\1", repr(parameter.default)))
    return [row for row in rows if row[0] != "self"]


def signature_rows(function):
    return parameter_rows(inspect.signature(function).parameters.values())


def describe():
    signatures = {
        name: parameter_rows(interface.parameters(name)) for name in interface.public_names()
    }
    signatures |= {name: signature_rows(method) for name, method in _IN_SENTENCES.items()}
    return {
        "exports": {name: sorted(module.__all__) for name, module in interface.MODULES.items()},
        "signatures": dict(sorted(signatures.items())),
        "presets": sorted(PRESETS),
        "flags": {
            command: {flag: sorted(words) for flag, words in sorted(flags.items())}
            for command, flags in interface.flag_choices().items()
        },
    }


def breaks(old, new):
    """Returns the parameters through which a call of the signature `old` would now go wrong."""
    by_name = {row[0]: row for row in new}
    broken = []
    for position, (name, kind, *default) in enumerate(old):
        now = by_name.get(name)
        if kind.startswith("VAR_"):
            is_kept = any(row[1] == kind for row in new)
        elif kind == "KEYWORD_ONLY":
            is_kept = now is not None and now[1] in (kind, "POSITIONAL_OR_KEYWORD")
        else:
            is_kept = now is not None and now[1] == kind and new.index(now) == position
        if not is_kept or (default and now[2:] != default):
            broken.append(name)
    required = [row[0] for row in new if len(row) == 2 and not row[1].startswith("VAR_")]
    return broken + [name for name in required if name not in {row[0] for row in old}]


@pytest.mark.parametrize("file", RELEASES, ids=lambda file: file.stem)
def test_everything_that_a_release_had_is_still_there(file):
    released, today = json.loads(file.read_text()), describe()
    for module, names in released["exports"].items():
        assert set(names) <= set(today["exports"][module])
    for name, old in released["signatures"].items():
        assert breaks(old, today["signatures"][name]) == [], name
    assert set(released["presets"]) <= set(today["presets"])
    for command, flags in released["flags"].items():
        for flag, choices in flags.items():
            assert set(choices) <= set(today["flags"][command][flag]), f"{command} {flag}"


def test_the_first_release_is_stored():
    assert "interface-0.1.0" in [file.stem for file in RELEASES]


@pytest.mark.parametrize(
    ("new", "broken"),
    [
        (lambda a, b=1, *, c=2, **more: 0, []),
        (lambda a=0, b=1, c=2, d=3, **options: 0, []),
        (lambda x, b=1, *, c=2, **more: 0, ["a", "x"]),
        (lambda a, d=0, b=1, *, c=2, **more: 0, ["b"]),
        (lambda a, *, b=1, c=2, **more: 0, ["b"]),
        (lambda a, b, *, c=3, **more: 0, ["b", "c"]),
        (lambda a, b=1, *, d, **more: 0, ["c", "d"]),
        (lambda a, b=1, *, c=2: 0, ["more"]),
    ],
)
def test_which_changes_of_a_signature_break_a_call(new, broken):
    old = signature_rows(lambda a, b=1, *, c=2, **more: 0)
    assert breaks(old, signature_rows(new)) == broken


if __name__ == "__main__":
    # A list of words stands on one line, so that a diff of two releases can be read.
    text = json.dumps(describe(), indent=1)
    print(re.sub(r"\[\s+(\"[^\[\]]*?)\s+\]", lambda x: f"[{' '.join(x[1].split())}]", text))
