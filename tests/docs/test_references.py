"""What the manual links to or names in inline code exists."""

import collections
import fnmatch
import itertools
import pkgutil
import re
import shlex
import tomllib
from urllib.parse import urlsplit

from docs import interface
from docs.interface import commands, flags_in, public_names
from docs.pages import PAGES, ROOT, anchors, each_page, links, spans
from jaxmp.cli.settings import parse_train
from jaxmp.config.presets import PRESETS

API, FROM_NEMO = ROOT / "docs/api.md", ROOT / "docs/from-nemo.md"
_SOURCES = ("jaxmp", "kernels", "tests", "benchmarks", "examples")
_OTHER_FLAGS = {"--version", "--signal", "--gpus-per-task"}  # The last two are Slurm's.
_INSTANCES = {"step": "TrainStep", "checkpoints": "Checkpoints", "tx": "Optimizer"}
_INSTANCES |= {"policy": "Policy"}


def our_spans(page):
    foreign = ("NeMo", "Megatron", "Apex")
    return [span for span in spans(page) if not (span.column or "").startswith(foreign)]


@each_page
def test_relative_links_and_anchors_resolve(page):
    def resolves(link):
        target = page.parent / link.path if link.path else page
        return target.exists() and (not link.fragment or link.fragment in anchors(target))

    relative = [link for link in map(urlsplit, links(page)) if not link.scheme]
    assert [link.geturl() for link in relative if not resolves(link)] == []


def test_the_readme_links_to_every_page_and_example():
    readme, *others = PAGES
    linked = {ROOT / link for link in links(readme)}
    assert {*others, *ROOT.glob("examples/*.py")} - linked == set()


def exists(flag, known):
    """`--mesh` and `--mesh.*` name a group."""
    return fnmatch.filter(known, flag) or fnmatch.filter(known, f"{flag}.*")


def flags_of_script(name):
    return set(re.findall(r'add_argument\(\s*"(--[\w-]+)"', (ROOT / name).read_text()))


def scripts_in(text):
    return re.findall(r"(?:benchmarks|examples)/\w+\.py", text)


@each_page
def test_inline_flags_exist(page):
    """A bare flag may be that of any command, or of a script that the page names."""
    anywhere = _OTHER_FLAGS.union(
        *commands().values(), *map(flags_of_script, scripts_in(page.read_text()))
    )
    unknown = []
    for text, *_ in our_spans(page):
        known = anywhere
        if command := re.match(r"jaxmp ([a-z]+)", text):
            known = commands()[command[1]]
        elif scripts := scripts_in(text):
            known, text = flags_of_script(scripts[0]), text.partition(" -- ")[0]
        unknown += [flag for flag in flags_in(text) if not exists(flag, known)]
    assert unknown == []


@each_page
def test_inline_source_files_exist(page):
    files = [f"/{path.as_posix()}" for folder in _SOURCES for path in (ROOT / folder).rglob("*.py")]
    named = set(re.findall(r"[\w/]+\.py\b", " ".join(span.text for span in our_spans(page))))
    absent = {name for name in named if not any(file.endswith(f"/{name}") for file in files)}
    assert absent <= {"kernels/__init__.py"}  # The manual warns of that one.


def public_name(dotted):
    """The key in `public_names` of `jaxmp.nn.Linear`, `Linear` or `step.init`, if there is one."""
    first, *rest = re.sub(r"^(jaxmp\.)?(nn\.|models\.|peft\.)?", "", dotted).split(".")
    name = ".".join([_INSTANCES.get(first, first) if rest else first, *rest])
    return name if name in public_names() else None


def wrong_keywords(text):
    call = re.fullmatch(r"([\w.]+)\((.*)\)", text)
    if not call or not (name := public_name(call[1])):
        return []
    known = interface.parameters(name)
    if any(parameter.kind == parameter.VAR_KEYWORD for parameter in known):
        return []
    outermost = re.sub(r"\(.*?\)", "", call[2])
    return sorted(set(re.findall(r"(\w+)=", outermost)) - {parameter.name for parameter in known})


@each_page
def test_inline_names_and_keywords_exist(page):
    for text, *_ in our_spans(page):
        assert wrong_keywords(text) == [], text
        if dotted := re.match(r"jaxmp(\.\w+)+", text):
            pkgutil.resolve_name(dotted[0])


def test_a_wrong_keyword_is_found():
    assert wrong_keywords("jaxmp.adamw(optax.f(a=1), clip_norm=1, clip=1)") == ["clip"]
    assert wrong_keywords("step.init(weights=...)") == ["weights"]


def test_the_reference_has_every_public_name_with_its_signature():
    listed = [span.text for span in spans(API) if span.column == "Name"]
    assert sorted(listed) == sorted(map(interface.signature, public_names()))


def test_the_manual_names_every_preset_extra_and_stored_format():
    def named(page):
        return {span.text for span in spans(ROOT / "docs" / page)}

    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    fixtures = {path.name for path in ROOT.glob("tests/fixtures/*-*")}
    assert set(PRESETS) <= named("api.md") & named("training.md")
    assert set(project["optional-dependencies"]) <= named("quick-start.md")
    assert fixtures <= named("development.md")


def positive(flags):
    return {re.sub(r"(?<=[-.])no-", "", flag) for flag in flags}


def test_the_reference_has_every_command_with_its_flags():
    """A switch needs one of its two forms. A section may take on another command's flags."""
    for command, flags in commands().items():
        section = [span.text for span in spans(API) if span.heading == f"jaxmp {command}"]
        listed = flags_in(" ".join(section))
        assert [flag for flag in listed if not exists(flag, flags)] == [], command
        covered = {"--help"}.union(*(fnmatch.filter(flags, flag) for flag in listed))
        for other in {"train", "predict"} - {command}:
            covered |= commands()[other] if f"jaxmp {other}" in section else set()
        assert positive(flags) - positive(covered) == set(), command


def test_our_side_of_the_nemo_tables_is_flags_and_public_names():
    """So the tests above see all of it. The flags' values parse, too."""
    ours = {span.text for span in spans(FROM_NEMO) if span.column == "jaxmp"}
    assert len(ours) > 60
    for text in sorted(ours):
        if not text.startswith(("--", "jaxmp ")):
            assert public_name(text.partition("(")[0]), text
    # Parsing is slow, so each turn takes one value of every flag.
    by_flag = collections.defaultdict(list)
    for text in sorted(ours):
        if text.startswith("--") and " " in text:
            by_flag[text.split()[0]].append(text)
    for_llama = [by_flag.pop(flag) for flag in list(by_flag) if flag.startswith("--model.rope")]
    for preset, values in (("t5-tiny", by_flag.values()), ("llama-tiny", for_llama)):
        for turn in itertools.zip_longest(*values, fillvalue=""):
            parse_train([preset, *shlex.split(" ".join(turn))])
