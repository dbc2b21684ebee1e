"""Renders a chat template as transformers does, in Jinja's sandbox, and notes what wrote what.

The sandbox keeps a template from Python's internals, but not from running for ever or filling the
memory. So the template's syntax tree gets a hook in each loop, assignment and output before it is
compiled. The hooks stop a runaway template, though not every one that is built to get past them.

They also see which message a loop is at. Jinja yields its output piece by piece, so one pass gives
both the text and the part of it that each message produced.
"""

import datetime
import functools
import json
import re
import time
from collections.abc import Callable, Mapping, Sized
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox
import jinja2.utils
import jinja2.visitor
from jinja2 import nodes
from jinja2.runtime import Context

from jaxmp.data.conversation import Message

type Span = tuple[int, int]
"""It has the index of a first character, and that after the last."""

_SPARE_CHARACTERS, _GROWTH = 2**20, 16
"""A template may write this many characters, and this many for each one that it is given."""
_SECONDS, _SECONDS_PER_CHARACTER = 2.0, 2e-6
"""It may take this much processor time for one conversation."""
_STEPS_PER_CLOCK_READING = 64
_MOST_BITS = 2**16
_TAKES_A_WIDTH = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice"}
_MAY_GROW = {*_TAKES_A_WIDTH, "replace", "join", "format"}
_WATCH = "jaxmp watch"
"""This names the `_Watch` among a template's variables. Its space hides it from the template."""


class Rendered(NamedTuple):
    """Holds a conversation's text."""

    text: str
    by_message: dict[int, Span]
    """For a message's index, this has what a loop wrote while it was at that message."""
    marked: list[Span]
    """These are the template's `{% generation %}` blocks."""


class Template:
    """Holds a compiled template. It raises whatever the template's own code does."""

    def __init__(self, source: str) -> None:
        sandbox = _Sandbox()
        tree = _AddHooks().visit(sandbox.parse(source))
        self._compiled = sandbox.from_string(tree.set_environment(sandbox))

    def render(
        self, messages: list[Message], today: datetime.date, variables: Mapping[str, Any]
    ) -> Rendered:
        watch, pieces = _Watch(messages, variables), []
        given = {"messages": messages, "strftime_now": lambda form: today.strftime(form)}
        for piece in self._compiled.generate({**variables, **given, _WATCH: watch}):
            pieces.append(piece)
            watch.position += len(piece)
        return Rendered("".join(pieces), watch.by_message, watch.marked)


class _Watch:
    """Follows one rendering, and ends it if it passes a limit."""

    def __init__(self, messages: list[Message], variables: Mapping[str, Any]) -> None:
        self.position = 0
        self.by_message: dict[int, Span] = {}
        self.marked: list[Span] = []
        self._given = messages, variables
        self._indices = {id(message): index for index, message in enumerate(messages)}
        self._current: tuple[int, int, int] | None = None  # The loop, the message and its start.
        self._steps, self._written, self._began = 0, 0, time.thread_time()

    @functools.cached_property
    def _given_size(self) -> int:
        return len(repr(self._given))

    def check_size(self, size: int) -> None:
        if size <= _SPARE_CHARACTERS:  # This spares most renderings the measuring of their input.
            return
        if size > (most := _SPARE_CHARACTERS + _GROWTH * self._given_size):
            raise jinja2.TemplateRuntimeError(f"it makes a text of over {most:,} characters")

    def step(self) -> None:
        self._steps += 1
        if self._steps % _STEPS_PER_CLOCK_READING == 0:
            over = time.thread_time() - self._began - _SECONDS
            if over > 0 and over > _SECONDS_PER_CHARACTER * self._given_size:
                raise jinja2.TemplateRuntimeError(f"it runs for over {_SECONDS:g} seconds")

    def at_item(self, item: Any, loop: int) -> None:
        """Notes that a loop moved on to `item`, which is None after the loop's end."""
        self.step()
        if self._current is not None:
            outer, index, start = self._current
            if loop != outer:  # An inner loop may look at other messages.
                return
            first, last = self.by_message.get(index, (0, 0))
            if self.position - start > last - first:  # Another loop may have only searched them.
                self.by_message[index] = start, self.position
        found = self._indices.get(id(item))
        self._current = None if found is None else (loop, found, self.position)

    def at_mark(self, is_start: bool) -> None:
        start = self.position if is_start else self.marked.pop()[0]
        self.marked.append((start, self.position))

    def checked(self, value: Any) -> Any:
        self.step()
        if isinstance(value, str | list | tuple):
            self.check_size(len(value))
        return value

    def written(self, value: Any) -> Any:
        self._written += len(str(value))
        self.check_size(self._written)
        return value

    def check_growth(self, name: str, value: Any, *arguments: Any) -> None:
        """Refuses a call of one of `_MAY_GROW` before it can allocate a huge result."""
        self.step()
        length = len(value) if isinstance(value, Sized) else 1
        if name in _TAKES_A_WIDTH:
            lines = 1 + value.count("\n") + value.count("\t") if isinstance(value, str) else 1
            self.check_size(lines * max((x for x in arguments if isinstance(x, int)), default=0))
        elif name == "format":
            widths = re.findall(r"(?:%[-+ #.]*|\{[^{}:]*:[^{}\d]*)(\d{7,12})", str(value))
            self.check_size(sum(map(int, widths)))
        elif len(sized := [x for x in arguments if isinstance(x, Sized)]) > 0:
            if name == "replace" and isinstance(value, str):
                length = value.count(str(sized[0]))
            self.check_size(length * len(sized[-1]))


def _hook(method: str, *arguments: nodes.Expr) -> nodes.Filter:
    """Returns a call of a method of `_Watch`. As a filter, it skips the sandbox's slow checks."""
    first, *others = arguments
    return nodes.Filter(first, f"{_WATCH} {method}", others, [], None, None)


class _AddHooks(jinja2.visitor.NodeTransformer):
    def visit_For(self, node: nodes.For) -> list[nodes.Node]:
        self.generic_visit(node)
        loop, nothing = nodes.Const(id(node)), nodes.Const(None)
        item = nodes.Name(node.target.name, "load") if isinstance(node.target, nodes.Name) else None
        node.body.insert(0, nodes.ExprStmt(_hook("at_item", item or nothing, loop)))
        if isinstance(node.test, nodes.Expr):
            node.test = _hook("checked", node.test)
        return [node, nodes.ExprStmt(_hook("at_item", nothing, loop))]

    def visit_Concat(self, node: nodes.Concat) -> nodes.Node:
        self.generic_visit(node)
        return _hook("checked", node)

    def visit_Assign(self, node: nodes.Assign) -> nodes.Node:
        self.generic_visit(node)
        if isinstance(node.node, nodes.Expr):
            node.node = _hook("checked", node.node)
        return node

    def visit_Output(self, node: nodes.Output) -> nodes.Node:
        """Counts what is written here, because a macro or a block collects its output unseen."""
        self.generic_visit(node)
        node.nodes = [_hook("written", x) for x in node.nodes]
        return node


class _GenerationTag(jinja2.ext.Extension):
    """Reads `{% generation %}`, with which a template may mark the assistant's text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        start, end = (nodes.ExprStmt(_hook("at_mark", nodes.Const(x))) for x in (True, False))
        return nodes.Scope([start, *body, end]).set_lineno(line)


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(("+", "*", "**", "%"))

    def __init__(self) -> None:
        extensions = [_GenerationTag, jinja2.ext.loopcontrols]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        del self.globals["lipsum"]
        # The class `dict` itself would offer the methods that change a message.
        self.globals |= {"dict": lambda *args, **named: dict(*args, **named)}
        self.globals |= {"raise_exception": _raise_exception, "namespace": _Namespace}
        self.filters["tojson"] = _to_json
        for name in _MAY_GROW & self.filters.keys():
            self.filters[name] = _growth_checked(name, self.filters[name])
        for method in (_Watch.at_item, _Watch.at_mark, _Watch.checked, _Watch.written):
            self.filters[f"{_WATCH} {method.__name__}"] = _as_filter(method)

    def call(self, context: Context, function: Any, /, *args: Any, **named: Any) -> Any:
        if (name := getattr(function, "__name__", None)) in _MAY_GROW:
            owner = getattr(getattr(function, "__wrapped__", function), "__self__", None)
            context[_WATCH].check_growth(name, owner, *args, *named.values())
        return context[_WATCH].checked(super().call(context, function, *args, **named))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        watch = context.parent[_WATCH]
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length()
            if bits > _MOST_BITS:
                raise jinja2.TemplateRuntimeError(f"it makes a number of over {_MOST_BITS} bits")
        elif operator == "*":
            for sequence, count in ((left, right), (right, left)):
                if isinstance(sequence, Sized) and isinstance(count, int):
                    watch.check_size(len(str(sequence)) * count)
        elif operator == "%":
            watch.check_growth("format", left)
        return watch.checked(self.binop_table[operator](left, right))


class _Namespace(jinja2.utils.Namespace):
    """Refuses private names. Python and Jinja would take those for the object's own methods."""

    def __init__(self, /, *args: Any, **named: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **named).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise jinja2.sandbox.SecurityError(f"a namespace cannot have the attribute {name}")
        super().__setitem__(name, value)


def _as_filter(method: Callable[..., Any]) -> Callable[..., Any]:
    return jinja2.pass_context(lambda context, *args: method(context.parent[_WATCH], *args))


def _growth_checked(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @jinja2.pass_context
    def checked(context: Context, value: Any, *args: Any, **named: Any) -> Any:
        context[_WATCH].check_growth(name, value, *args, *named.values())
        return context.call(original, value, *args, **named)

    return checked


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Takes transformers' arguments. Jinja's own filter would sort keys and escape HTML."""
    if isinstance(indent, int) and indent > _MOST_BITS:
        raise jinja2.TemplateRuntimeError(f"it indents JSON by {indent:,} spaces")
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
