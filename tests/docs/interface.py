"""The public names, signatures and flags that the code really has."""

import contextlib
import functools
import inspect
import io
import os
import re
from unittest import mock

import jaxmp
from jaxmp.cli import main
from jaxmp.engine.step import TrainStep
from jaxmp.optim.base import Optimizer

MODULES = {"jaxmp": jaxmp, "nn": jaxmp.nn, "models": jaxmp.models, "peft": jaxmp.peft}
_WITH_METHODS = (TrainStep, Optimizer, jaxmp.Checkpoints, jaxmp.Policy, jaxmp.nn.StagedModel)


@functools.cache
def public_names():
    """Exports by their bare names, and methods as `Class.method`."""
    names = {name: getattr(module, name) for module in MODULES.values() for name in module.__all__}
    for kind in {*_WITH_METHODS, *filter(inspect.isclass, names.values())}:
        ours = [base for base in kind.__mro__ if base.__module__.startswith("jaxmp")]
        for name in {name for base in ours for name in vars(base)}:
            is_public = name == "__call__" or (kind in _WITH_METHODS and name[0] != "_")
            if is_public and inspect.isroutine(method := getattr(kind, name)):
                names[f"{kind.__name__}.{name}"] = method
    return names


def parameters(name):
    thing = public_names()[name]
    if inspect.isclass(thing) and not issubclass(thing, tuple):
        thing = thing.__init__  # NNX's metaclasses hide it behind *args.
    found = () if thing is object.__init__ else inspect.signature(thing).parameters.values()
    return [parameter for parameter in found if parameter.name != "self"]


def signature(name):
    """As the reference writes it: no annotations, and a class as a default by its name."""
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters(name)]
    text = re.sub(r"<class '[\w.]*?(\w+)'>", r"\1", str(inspect.Signature(bare)))
    return name + text.replace("'", '"')


def _help(*arguments):
    with (
        contextlib.redirect_stdout(io.StringIO()) as printed,
        contextlib.suppress(SystemExit),
        mock.patch.dict(os.environ, COLUMNS="100"),  # Wider, it has several columns.
    ):
        main([*arguments, "--help"])
    return printed.getvalue()


@functools.cache
def flag_choices():
    """Returns each command's flags, for any model family, with the words that each one lists."""
    found = {}
    for command in re.findall(r"^  (\w+)  ", _help(), re.MULTILINE):
        text = _help(command)
        if "--model." in text:
            text += "".join(_help(command, f"{name}-tiny") for name in ("t5", "bert", "llama"))
        # A flag's own line starts with it, after the frame. Other lines only mention it.
        pattern = r"^. ((?:-h, )?--[\w.-]+(?:, --[\w.-]+)?)(?: {(.*?)})?"
        found[command] = {
            flag: set(choices.split(",")) - {""}
            for names, choices in re.findall(pattern, text, re.MULTILINE)
            for flag in flags_in(names)
        }
    return found


def commands():
    return {command: set(flags) for command, flags in flag_choices().items()}


def flags_in(text):
    return re.findall(r"(?<![\w-])--[a-z][\w.*-]*", text)
