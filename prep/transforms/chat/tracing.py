"""Compile a chat template to Python that also notes which message each piece of its text is written for.

The template's text is not changed. Jinja's code generator is extended in three ways: loops report the message
that they are at, loops and new values are paid for (see `sandbox`), and the usual lookups in dicts, strings
and namespaces are written inline. Those are safe by their exact type, and Jinja's general checks would take
most of the time.
"""

import datetime
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import accumulate, count
from types import CodeType
from typing import Any, NamedTuple

import jinja2
from jinja2 import nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context

from prep.transforms.chat.messages import Message
from prep.transforms.chat.sandbox import Sandbox

NO_MESSAGE = -1

_LOOP_ATTRIBUTES = {"first", "index", "index0", "last", "length", "nextitem", "previtem"}
_SAFE_METHODS = {
    **dict.fromkeys(["endswith", "lstrip", "rstrip", "split", "startswith", "strip"], "str"),
    **dict.fromkeys(["get", "items", "keys", "values"], "dict"),
}


class Trace(NamedTuple):
    """A conversation's text, and where its messages are. Positions count characters."""

    text: str
    segments: list[tuple[int, int, int]]
    """Start, stop and index of the message, for all text that was written while a loop was at a message."""
    tagged: list[tuple[int, int, int]]
    """The same for each `{% generation %}` block. The index may be `NO_MESSAGE`."""


class _Recorder:
    """What the compiled template reports to, as it runs."""

    __slots__ = ("changes", "current", "indexes", "messages", "pieces", "tags")

    def __init__(self, messages: list[Message]) -> None:
        self.messages = messages
        self.indexes = dict(zip(map(id, messages), count()))
        self.pieces: list[str] = []
        self.current = NO_MESSAGE
        self.changes: list[tuple[int, int]] = []
        self.tags: list[tuple[int, int]] = []

    def visit(self, item: object, outer: int) -> None:
        """Note that a loop is at `item`. `outer` is the message that the loop itself stands in."""
        index = self.indexes.get(id(item), outer)
        # An inner loop may write a tool's result inside a reply. It never writes another reply.
        if index != outer and outer != NO_MESSAGE and self.messages[index].get("role") == "assistant":
            index = outer
        if index != self.current:
            self.current = index
            self.changes.append((len(self.pieces), index))

    def tag(self) -> None:
        self.tags.append((len(self.pieces), self.current))


class _GenerationTag(Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        # No other syntax of this environment makes an expression statement, so it can stand for the tags.
        edge = nodes.ExprStmt(nodes.Const(None))
        return nodes.Scope([edge, *body, edge]).set_lineno(line)


class _TracingGenerator(CodeGenerator):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._loops: list[tuple[nodes.For, str]] = []
        """The traced loops around the current node, each with the variable that holds its outer message."""
        self._is_paid = False
        self.tag_places: set[bool] = set()
        """For each generation tag, whether its position in the text can be known."""

    # Tracing. The text of a macro or a `set` block belongs to the message at which it is written out.

    def visit_For(self, node: nodes.For, frame: Frame) -> None:  # noqa: N802
        paid = nodes.Call(nodes.EnvironmentAttribute("looped"), [node.iter], [], None, None)
        node.iter = paid.set_lineno(node.lineno)
        writes = bool(node.find(nodes.Output) or node.find(nodes.CallBlock))
        if (
            frame.buffer is not None
            or node.recursive
            or not writes
            or not isinstance(node.target, nodes.Name)
        ):
            super().visit_For(node, frame)
            return
        outer = self.temporary_identifier()
        self.writeline(f"{outer} = context.recorder.current")
        self._loops.append((node, outer))
        super().visit_For(node, frame)
        self._loops.pop()
        self.writeline(f"context.recorder.visit(None, {outer})")

    def blockvisit(self, body: Iterable[nodes.Node], frame: Frame) -> None:
        if self._loops and body is self._loops[-1][0].body:
            self._report(self._loops[-1][0].target, frame)
        super().blockvisit(body, frame)

    def visit_Assign(self, node: nodes.Assign, frame: Frame) -> None:  # noqa: N802
        super().visit_Assign(node, frame)
        # A loop over indexes comes to its message by `set message = messages[i]`.
        if self._loops and frame.buffer is None and isinstance(node.target, nodes.Name):
            index = node.node.arg if isinstance(node.node, nodes.Getitem) else None
            if isinstance(index, nodes.Name) and index.name == self._loops[-1][0].target.name:  # type: ignore[attr-defined]
                self._report(node.target, frame)

    def _report(self, variable: Any, frame: Frame) -> None:
        self.writeline(f"context.recorder.visit({frame.symbols.ref(variable.name)}, {self._loops[-1][1]})")

    def visit_ExprStmt(self, node: nodes.ExprStmt, frame: Frame) -> None:  # noqa: N802
        if frame.buffer is None:
            self.writeline("context.recorder.tag()")
        self.tag_places.add(frame.buffer is None)

    # Paying for new values

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> Any:
        is_sum = isinstance(node, nodes.Add | nodes.Concat)
        was_paid, self._is_paid = self._is_paid, is_sum
        if _makes_a_value(node) and not (is_sum and was_paid):
            self.write("environment.made(")
            super().visit(node, *args, **kwargs)
            self.write(")")
        else:
            super().visit(node, *args, **kwargs)
        self._is_paid = was_paid

    # Inline lookups

    def _lookup(self, subject: nodes.Node, frame: Frame, fast: str, test: str, slow: str) -> None:
        """Write `fast if type(subject) is test else slow`, in which `@` stands for the subject."""
        value = self.temporary_identifier()
        self.write(f"({fast.replace('@', value)} if type({value} := ")
        self.visit(subject, frame)
        self.write(f") is {test} else {slow})".replace("@", value))

    def visit_Getattr(self, node: nodes.Getattr, frame: Frame) -> None:  # noqa: N802
        name = node.attr
        variable = node.node.name if isinstance(node.node, nodes.Name) else None
        slow = f"environment.attribute(@, {name!r})"
        if not _is_plain_key(name):
            super().visit_Getattr(node, frame)
        elif variable == "loop" and name in _LOOP_ATTRIBUTES:
            self._lookup(node.node, frame, f"@.{name}", "LoopContext", slow)
        elif variable in self.namespaces:
            test = f"environment.namespace_class and {name!r} in @.__dict__"
            self._lookup(node.node, frame, f"@.__dict__[{name!r}]", test, slow)
        else:
            self._lookup(node.node, frame, f"@[{name!r}]", f"dict and {name!r} in @", slow)

    def visit_Getitem(self, node: nodes.Getitem, frame: Frame) -> None:  # noqa: N802
        name = node.arg.value if isinstance(node.arg, nodes.Const) else None
        if isinstance(name, str) and _is_plain_key(name):
            slow = f"environment.key(@, {name!r})"
            self._lookup(node.node, frame, f"@[{name!r}]", f"dict and {name!r} in @", slow)
        else:
            super().visit_Getitem(node, frame)

    def visit_Mod(self, node: nodes.BinExpr, frame: Frame) -> None:  # noqa: N802
        """Many templates check with `loop.index0 % 2` that the roles alternate."""
        if isinstance(node.right, nodes.Const) and type(divisor := node.right.value) is int:
            slow = f"environment.call_binop(context, '%', @, {divisor})"
            self._lookup(node.left, frame, f"@ % {divisor}", "int", slow)
        else:
            super().visit_Mod(node, frame)

    def visit_NSRef(self, node: nodes.NSRef, frame: Frame) -> None:  # noqa: N802
        if node.attr.startswith("_"):
            self.fail(f"a namespace cannot have the attribute {node.attr!r}", node.lineno)
        self.writeline(f"environment.values_of({frame.symbols.ref(node.name)})[{node.attr!r}]")

    def visit_Call(self, node: nodes.Call, frame: Frame, forward_caller: bool = False) -> None:  # noqa: N802
        callee = node.node
        if isinstance(callee, nodes.EnvironmentAttribute):
            self.visit(callee, frame)
        elif isinstance(callee, nodes.Getattr) and callee.attr in _SAFE_METHODS and not forward_caller:
            slow = f"environment.method(context, @, {callee.attr!r})"
            self._lookup(callee.node, frame, f"@.{callee.attr}", _SAFE_METHODS[callee.attr], slow)
        else:
            self.write("environment.call(context, ")
            self.visit(callee, frame)
            self.signature(node, frame, {"caller": "caller"} if forward_caller else None)
            self.write(")")
            return
        # Jinja writes each argument with a comma before it.
        self.write("(*()" if node.kwargs or node.dyn_args or node.dyn_kwargs else "(")
        if node.kwargs or node.dyn_args or node.dyn_kwargs:
            self.signature(node, frame)
        else:
            for argument in node.args:
                self.visit(argument, frame)
                self.write(", ")
        self.write(")")

    def visit_Template(self, node: nodes.Template, frame: Frame | None = None) -> None:  # noqa: N802
        self.namespaces = {reference.name for reference in node.find_all(nodes.NSRef)}
        super().visit_Template(node, frame)


def _is_plain_key(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not name.startswith("_") and not hasattr(dict, name)


def _makes_a_value(node: nodes.Node) -> bool:
    if isinstance(node, nodes.Add | nodes.Sub):
        return not (isinstance(node.right, nodes.Const) and isinstance(node.right.value, int))
    if isinstance(node, nodes.List | nodes.Tuple):
        is_target = getattr(node, "ctx", "load") != "load"
        return not is_target and not all(isinstance(item, nodes.Const) for item in node.items)
    return isinstance(node, nodes.Concat | nodes.Dict)


class _TracedContext(Context):
    recorder: _Recorder


class _Compiled(NamedTuple):
    code: CodeType
    strings: set[str]
    sought: set[str]
    has_tags: bool


@lru_cache(maxsize=8)
def _compile(source: str, date: datetime.date) -> _Compiled:
    """Records may bring many sets of variables for one template, and compiling takes longer than probing."""
    sandbox = Sandbox(date)
    sandbox.add_extension(_GenerationTag)
    tree = sandbox.parse(source)
    strings, sought = _strings(tree), _sought_strings(tree)
    generator = _TracingGenerator(sandbox, None, None, optimized=False)
    generator.visit(tree)
    code = compile(generator.stream.getvalue(), "<chat template>", "exec")  # type: ignore[attr-defined]
    return _Compiled(code, strings, sought, has_tags=generator.tag_places == {True})


class TracedTemplate:
    """A compiled template. Whatever the template raises, at any stage, is passed on."""

    def __init__(self, source: str, variables: Mapping[str, Any], date: datetime.date) -> None:
        self._sandbox = sandbox = Sandbox(date)
        compiled = _compile(source, date)
        self.constants = compiled.strings | {value for value in variables.values() if isinstance(value, str)}
        """All the text that the template can write by itself."""
        self.sought = compiled.sought
        """The texts that it cuts strings at, or replaces."""
        self.has_tags = compiled.has_tags
        """Tags in a macro do not count: the macro's text may be changed or moved before it is written."""
        self._run = jinja2.Template.from_code(sandbox, compiled.code, {}).root_render_func
        self._variables = {**sandbox.globals, "documents": None, **variables}
        self._context = _TracedContext(sandbox, self._variables, None, {})

    def trace(self, messages: list[Message], tools: Any, size: int = 0, prompt: bool = False) -> Trace:
        """Render a conversation of about `size` bytes. `prompt` is `add_generation_prompt`."""
        sandbox = self._sandbox
        sandbox.start(size, len(messages))
        variables, context = self._variables, self._context
        variables["messages"], variables["tools"], variables["add_generation_prompt"] = (
            messages,
            tools,
            prompt,
        )
        context.vars.clear()
        context.recorder = recorder = _Recorder(messages)
        pieces = recorder.pieces
        # `extend` appends each piece as it comes, so the recorder sees how many there are so far.
        pieces.extend(self._run(context))
        offsets = [0, *accumulate(map(len, pieces))]
        sandbox.check_length(offsets[-1])

        segments: list[tuple[int, int, int]] = []
        start, current = 0, NO_MESSAGE
        for written, index in recorder.changes:
            stop = offsets[written]
            if current != NO_MESSAGE and stop > start:
                if segments and segments[-1][1] == start and segments[-1][2] == current:
                    start = segments.pop()[0]
                segments.append((start, stop, current))
            start, current = stop, index
        tagged = []
        if recorder.tags:
            for (first, index), (last, _) in zip(recorder.tags[::2], recorder.tags[1::2], strict=True):
                tagged.append((offsets[first], offsets[last], index))
        return Trace("".join(pieces), segments, tagged)


def _strings(tree: nodes.Node) -> set[str]:
    constants = {node.value for node in tree.find_all(nodes.Const) if isinstance(node.value, str)}
    return constants | {node.data for node in tree.find_all(nodes.TemplateData)}


def _sought_strings(tree: nodes.Template) -> set[str]:
    sought = set()
    for node in tree.find_all((nodes.Call, nodes.Filter)):
        name = node.name if isinstance(node, nodes.Filter) else getattr(node.node, "attr", "")  # type: ignore[attr-defined]
        if name.endswith(("split", "partition", "replace", "removesuffix")):
            sought |= {arg.value for arg in node.args[:1] if isinstance(arg, nodes.Const)}  # type: ignore[attr-defined]
    return {text for text in sought if text and isinstance(text, str)}
