"""The kernel's array: an address and a size, and every element an int64 once it is read.

numba's own arrays test each signed index for wrap-around, count references, and take seven registers to pass;
and where its unsigned and signed integers meet, the result is a float. Spans have none of that, so the kernel
is written with plain integers. With NUMBA_BOUNDSCHECK=1 each access is checked.
"""

import contextlib
import mmap
import operator
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import NativeValue, lower_builtin, make_attribute_wrapper, models, register_model, unbox
from numpy.typing import DTypeLike, NDArray

INT64 = ir.IntType(64)
_HUGE_PAGE = 2 << 20


class Span:
    """A view of a flat array of unsigned integers or int64, for compiled code to index."""

    __slots__ = ("_numba_type_", "address", "array", "size")

    def __init__(self, array: NDArray[Any]) -> None:
        if array.ndim != 1 or not array.flags.c_contiguous:
            raise ValueError("A span needs a flat, contiguous array.")
        self.array = array
        self.address: int = array.ctypes.data
        self.size: int = array.size
        self._numba_type_ = _TYPES[array.dtype]

    def __getitem__(self, index: int) -> int:
        return int(self.array[index])

    def __setitem__(self, index: int, value: int) -> None:
        self.array[index] = value


def zeros(size: int, dtype: DTypeLike) -> Span:
    """Return a span of zeros that takes memory only as it is used.

    A large one asks for huge pages: with small ones, most look-ups in a table would also miss the TLB.
    """
    size_bytes = size * np.dtype(dtype).itemsize
    huge = size_bytes >= _HUGE_PAGE // 8
    alignment = _HUGE_PAGE if huge else mmap.PAGESIZE
    memory = mmap.mmap(-1, size_bytes + 2 * alignment, access=mmap.ACCESS_COPY)
    if huge:
        with contextlib.suppress(AttributeError, OSError):  # Only Linux has them, and not every Linux.
            memory.madvise(mmap.MADV_HUGEPAGE)
    skip = -np.frombuffer(memory, np.uint8).ctypes.data % alignment
    return Span(np.frombuffer(memory, dtype, size, skip))


class SpanType(types.Type):  # type: ignore[misc]
    def __init__(self, bits: int) -> None:
        self.bits = bits
        super().__init__(f"Span{bits}")


_TYPES: dict[np.dtype[Any], SpanType] = {
    np.dtype(dtype): SpanType(8 * np.dtype(dtype).itemsize)
    for dtype in (np.uint8, np.uint16, np.uint32, np.int64)
}


@register_model(SpanType)
class _SpanModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, span_type: SpanType) -> None:
        super().__init__(manager, span_type, [("address", types.voidptr), ("size", types.int64)])


make_attribute_wrapper(SpanType, "size", "size")


@unbox(SpanType)  # type: ignore[untyped-decorator]
def _unbox(span_type: SpanType, python_span: Any, unboxer: Any) -> Any:
    span = cgutils.create_struct_proxy(span_type)(unboxer.context, unboxer.builder)
    for name, convert in (
        ("address", unboxer.pyapi.long_as_voidptr),
        ("size", unboxer.pyapi.long_as_longlong),
    ):
        attribute = unboxer.pyapi.object_getattr_string(python_span, name)
        setattr(span, name, convert(attribute))
        unboxer.pyapi.decref(attribute)
    return NativeValue(span._getvalue())


def pointer(builder: Any, span_type: SpanType, span: Any, index: Any, pointee: Any) -> Any:
    """Emit the address of an element, as a pointer to `pointee`."""
    first = builder.bitcast(builder.extract_value(span, 0), ir.IntType(span_type.bits).as_pointer())
    return builder.bitcast(builder.gep(first, [index]), pointee.as_pointer())


def outside(builder: Any, span: Any, index: Any, count: int) -> Any:
    """Emit whether any of `count` elements from `index` lies outside the span."""
    room = builder.sub(builder.extract_value(span, 1), INT64(count - 1))
    room = builder.select(builder.icmp_signed("<", room, INT64(0)), INT64(0), room)
    return builder.icmp_unsigned(">=", index, room)


def check_bounds(context: Any, builder: Any, span: Any, index: Any, count: int) -> None:
    if config.BOUNDSCHECK:
        with builder.if_then(outside(builder, span, index, count), likely=False):
            context.call_conv.return_user_exc(builder, IndexError, ("index is out of bounds",))


@infer_global(operator.getitem)
class _GetItem(AbstractTemplate):  # type: ignore[misc]
    def generic(self, arguments: Any, keywords: Any) -> Any:
        return types.int64(arguments[0], types.int64) if isinstance(arguments[0], SpanType) else None


@infer_global(operator.setitem)
class _SetItem(AbstractTemplate):  # type: ignore[misc]
    def generic(self, arguments: Any, keywords: Any) -> Any:
        span = arguments[0]
        return types.none(span, types.int64, types.int64) if isinstance(span, SpanType) else None


def _element(context: Any, builder: Any, span_type: SpanType, span: Any, index: Any) -> Any:
    check_bounds(context, builder, span, index, 1)
    return pointer(builder, span_type, span, index, ir.IntType(span_type.bits))


@lower_builtin(operator.getitem, SpanType, types.Integer)  # type: ignore[untyped-decorator]
def _get(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.zext(builder.load(_element(context, builder, signature.args[0], *values)), INT64)


@lower_builtin(operator.setitem, SpanType, types.Integer, types.Integer)  # type: ignore[untyped-decorator]
def _set(context: Any, builder: Any, signature: Any, values: Any) -> None:
    span_type, (span, index, value) = signature.args[0], values
    narrowed = builder.trunc(value, ir.IntType(span_type.bits))
    builder.store(narrowed, _element(context, builder, span_type, span, index))
