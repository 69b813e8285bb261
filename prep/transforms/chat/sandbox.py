"""The Jinja environment that chat templates run in: the one of transformers, with limits and a fixed date.

A template is a stranger's code. Jinja's sandbox keeps it from Python's internals, but not from looping for
ever or filling the memory. So every loop, call and new value is paid for from a budget. The budget depends
only on the conversation, so the same conversations fail on every machine.
"""

import datetime
import functools
import json
import re
from collections.abc import Callable, Iterable, MappingView, Sized
from typing import Any, NoReturn

import jinja2
from jinja2.runtime import Context, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

STEP_COST = 100
"""The budget is counted in characters made. One turn of a loop, or one call, costs as much as this many."""
MAX_CALL_DEPTH = 50
MAX_NUMBER_BITS = 4096

_FREE_FILTERS = {"count", "d", "default", "first", "last", "length", "trim"}
"""These make no new value, or none that is longer than their input."""
_MULTIPLYING = {
    *("batch", "center", "expandtabs", "fromkeys", "indent", "join", "ljust", "replace", "rjust", "round"),
    *("slice", "to_bytes", "translate", "urlize", "wordwrap", "zfill"),
}
"""Filters and methods whose result can be as long as their input times their arguments."""
_PLAIN_TESTS = ("==", "defined", "eq", "equalto", "undefined")
_WIDE_FORMAT = re.compile(r"%(\([^)]*\))?[-+ #.\d]*(\*|\d{4})|\{[^{}]*:[^{}]*(\{|\d{4})")


class TemplateLimitError(Exception):
    """The template did more work, or made more text, than any real template does."""


class TemplateNamespace(Namespace):
    """Jinja's `namespace()`, with its values as plain attributes, which are several times faster to read."""

    __getattribute__ = object.__getattribute__

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        values = dict(*args, **kwargs)
        for name in values:
            if str(name).startswith("_"):
                raise jinja2.exceptions.SecurityError(f"a namespace cannot have the attribute {name!r}")
        self.__dict__.update(values)

    def __repr__(self) -> str:
        return "<Namespace>"


class _DictMaker:
    """`dict`, without the rest of the class."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)

    def fromkeys(self, *args: Any) -> dict[Any, Any]:
        return dict.fromkeys(*args)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class Sandbox(ImmutableSandboxedEnvironment):
    """Runs one template, for one conversation at a time."""

    intercepted_binops = frozenset({"*", "**", "%"})
    namespace_class = TemplateNamespace

    def __init__(self, date: datetime.date) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"], optimized=False
        )
        del self.filters["random"], self.globals["lipsum"]
        self.filters["tojson"] = self._to_json
        for name, wanted in (("selectattr", True), ("rejectattr", False)):
            self.filters[name] = self._selecting(self.filters[name], wanted)
        for name in self.filters.keys() - _FREE_FILTERS:
            self.filters[name] = self._metered(name, self.filters[name])
        self.globals.update(
            raise_exception=_raise_exception,
            strftime_now=functools.lru_cache(16)(lambda format: date.strftime(format)),
            dict=_DictMaker(),
            namespace=TemplateNamespace,
        )
        self.start(size=0, messages=0)

    # The budget

    def start(self, size: int, messages: int) -> None:
        """Set the limits for a conversation of `size` bytes. Real templates loop over pairs of messages."""
        self._budget = 20_000_000 + 1000 * size + 5 * STEP_COST * messages * messages
        self.max_length = 1_000_000 + 32 * size
        self._depth = 0

    def _spend(self, cost: int) -> None:
        self._budget -= cost
        if self._budget < 0:
            raise TemplateLimitError("it loops or computes far more than a conversation of this size needs")

    def check_length(self, length: int) -> None:
        if length > self.max_length:
            raise TemplateLimitError(f"it makes a value of more than {self.max_length:,} characters")

    def _size(self, value: Any) -> int:
        """Return about the length of `value` as text. A part that is shared counts each time."""
        size, pending = 0, [value]
        while pending:
            value = pending.pop()
            if isinstance(value, (str, bytes, range)):
                size += len(value)
            elif isinstance(value, (list, tuple, dict, MappingView)):
                pending += [*value, *value.values()] if isinstance(value, dict) else value  # type: ignore[arg-type]
                size += len(value)
                self._spend(STEP_COST * len(value))
            elif isinstance(value, set):
                raise TemplateLimitError("it makes a set, whose order would differ from run to run")
        self.check_length(size)
        return size

    def made(self, value: Any) -> Any:
        """Pay for a new value, and return it."""
        if type(value) is str:
            self._budget -= len(value)
            if self._budget < 0 or len(value) > self.max_length:
                self.check_length(len(value))
                self._spend(0)
        elif type(value) is not int:
            self._spend(self._size(value))
        return value

    def looped(self, items: Any) -> Any:
        """Pay for a loop over `items`, and return them."""
        if type(items) is not list and not isinstance(items, Sized):
            items = list(items)
        self._spend(STEP_COST * (len(items) + 1))
        return items

    def _check_growth(self, name: str, subject: Any, arguments: Iterable[Any]) -> None:
        """Refuse, before it runs, a filter or method that could make an enormous value in one go."""
        if name in ("format", "format_map"):
            if _WIDE_FORMAT.search(str(subject)):
                raise TemplateLimitError("it formats a value to a variable or very large width")
            largest = self._size(list(arguments)) * (str(subject).count("%") + str(subject).count("{"))
        else:
            largest = len(subject) + 1 if isinstance(subject, Sized) else 1000
            sizes = [abs(value) if isinstance(value, int) else self._size(value) for value in arguments]
            largest *= max(sizes, default=1)
        if largest > self._budget:
            self.check_length(largest)

    # What templates call

    def _metered(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        can_multiply = name in _MULTIPLYING or name == "format"
        subject_at = 1 if hasattr(function, "jinja_pass_arg") else 0

        @functools.wraps(function)
        def metered(*args: Any, **kwargs: Any) -> Any:
            if can_multiply:
                before, (subject, *rest) = args[:subject_at], args[subject_at:]
                if name == "join":
                    subject = list(subject)
                self._check_growth(name, subject, [*rest, *kwargs.values()])
                args = (*before, subject, *rest)
            result = function(*args, **kwargs)
            if type(result) is str or can_multiply:
                return self.made(result)
            self._spend(STEP_COST * (len(result) if isinstance(result, list) else 1))
            return result

        return metered

    def _selecting(self, general: Callable[..., Any], wanted: bool) -> Callable[..., Any]:
        """Return `selectattr` or `rejectattr` with a shortcut: Jinja looks the test up for each item."""
        absent = jinja2.Undefined()

        @jinja2.pass_context
        def select(context: Context, items: Any, *args: Any, **kwargs: Any) -> Any:
            if len(args) < 2 or kwargs or args[1] not in _PLAIN_TESTS or not _is_only_a_key(str(args[0])):
                yield from general(context, items, *args, **kwargs)
                return
            key, name, *rest = args
            test: Any = self.tests[name]
            for item in items or ():
                value = item.get(key, absent) if type(item) is dict else self.getitem(item, key)
                if (test(value, *rest) if rest else test(value)) == wanted:
                    yield item

        return select

    def _to_json(
        self,
        x: Any,
        ensure_ascii: bool = False,
        indent: Any = None,
        separators: Any = None,
        sort_keys: bool = False,
    ) -> str:
        """Unlike Jinja's own `tojson`, this escapes no HTML and keeps the order of keys."""
        return _json_encoder(ensure_ascii, indent, separators and tuple(separators), sort_keys).encode(x)

    def concat(self, pieces: Iterable[str]) -> str:
        """Join the output of a macro or a block."""
        length = sum(map(len, pieces))
        self.check_length(length)
        self._spend(length)
        return "".join(pieces)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            bits = left.bit_length() * right if operator == "**" else left.bit_length() + right.bit_length()
            if bits > MAX_NUMBER_BITS:
                raise TemplateLimitError(f"it makes a number of more than {MAX_NUMBER_BITS} bits")
            return self.binop_table[operator](left, right)
        if operator == "%" and isinstance(left, str | bytes):
            self._check_growth("format", left, [right])
        elif operator == "*":
            count, repeated = (left, right) if isinstance(left, int) else (right, left)
            if isinstance(count, int) and isinstance(repeated, Sized):
                self.check_length(count * len(repeated))
        return self.made(self.binop_table[operator](left, right))

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._spend(STEP_COST)
        if function is TemplateNamespace:
            return TemplateNamespace(*args, **kwargs)
        self._depth += 1
        if self._depth > MAX_CALL_DEPTH:
            raise TemplateLimitError(f"its macros call each other more than {MAX_CALL_DEPTH} deep")
        if type(function) is Macro and not (function.catch_varargs or function.catch_kwargs):
            if len(args) == len(function.arguments) and not (kwargs or function.caller):
                result = function._func(*args)
            else:
                result = function(*args, **kwargs)
        else:
            result = self._call_other(context, function, args, kwargs)
        self._depth -= 1
        return result

    def _call_other(self, context: Context, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(function, "__name__", "") if not isinstance(function, jinja2.Undefined) else ""
        if name == "join":
            args = [list(items) for items in args]
        if name in _MULTIPLYING or name in ("format", "format_map"):
            subject = getattr(getattr(function, "__wrapped__", function), "__self__", None)
            self._check_growth(name, subject, [*args, *kwargs.values()])
        if args or kwargs:
            self.made([*args, *kwargs.values()])
        result = super().call(context, function, *args, **kwargs)
        return result if isinstance(result, range) else self.made(result)

    def method(self, context: Context, value: Any, name: str) -> Callable[..., Any]:
        return functools.partial(self.call, context, self.getattr(value, name))

    def values_of(self, namespace: Any) -> dict[str, Any]:
        if type(namespace) is not TemplateNamespace:
            raise jinja2.TemplateRuntimeError("cannot assign attribute on non-namespace object")
        return namespace.__dict__

    def key(self, value: Any, name: str) -> Any:
        """`value[name]`, for a name that is not an attribute of dicts, and is not a key of `value`."""
        if type(value) is dict:
            return jinja2.Undefined(None, value, name)
        return self.getitem(value, name)

    def attribute(self, value: Any, name: str) -> Any:
        """The same for `value.name`."""
        if type(value) is dict:
            return jinja2.Undefined(None, value, name)
        return self.getattr(value, name)


@functools.lru_cache(256)
def _is_only_a_key(name: str) -> bool:
    """Jinja reads a name with dots as a path, and falls back on a dict's attribute of that name."""
    return name.isidentifier() and not hasattr(dict, name)


@functools.lru_cache(32)
def _json_encoder(ensure_ascii: bool, indent: Any, separators: Any, sort_keys: bool) -> json.JSONEncoder:
    widths = [indent if isinstance(indent, int) else len(indent or ""), *map(len, separators or ())]
    if max(widths) > 32:
        raise TemplateLimitError("it indents or separates JSON by more than 32 characters")
    return json.JSONEncoder(
        ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )
