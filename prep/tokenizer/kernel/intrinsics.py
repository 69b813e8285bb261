"""The machine operations that Python cannot express, in portable LLVM IR.

A vector is as wide as the algorithm needs. LLVM splits it to fit the CPU's registers, so the same code
runs on AVX-512, AVX2 and NEON. A count of `lanes` must be a constant.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from prep.tokenizer.kernel.view import INT64, ViewType, checked_pointer, outside, pointer

Vector = Any
_BYTE, _INT32 = ir.IntType(8), ir.IntType(32)


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, bits: int, lanes: int) -> None:
        self.bits, self.lanes = bits, lanes
        super().__init__(f"Vector{bits}x{lanes}")

    @property
    def llvm(self) -> Any:
        return ir.VectorType(ir.IntType(self.bits), self.lanes)


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, vector_type: VectorType) -> None:
        super().__init__(manager, vector_type, vector_type.llvm)


def _operation(typer: Callable[..., Any]) -> Callable[..., Any]:
    """Make an intrinsic from a function that takes numba types, and returns a signature and an IR emitter."""
    made: Callable[..., Any] = intrinsic(prefer_literal=True)(typer)
    return made


def _emitter(emit: Callable[..., Any]) -> Callable[..., Any]:
    return lambda context, builder, signature, values: emit(builder, *values)


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    function_type = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), values)


def _splat(builder: Any, value: Any, vector: VectorType) -> Any:
    narrowed = builder.trunc(value, vector.llvm.element)
    first = builder.insert_element(vector.llvm(ir.Undefined), narrowed, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, vector.lanes)(None))


def _bits(builder: Any, truths: Any) -> Any:
    return builder.zext(builder.bitcast(truths, ir.IntType(truths.type.count)), INT64)


def _clamp(builder: Any, value: Any, most: int) -> Any:
    positive = _call(builder, "llvm.smax.i64", INT64, value, INT64(0))
    return _call(builder, "llvm.smin.i64", INT64, positive, INT64(most))


def _load_padded(builder: Any, text: Any, at: Any, loaded: Any, count: int) -> Any:
    """Emit a load of `count` bytes. If some are outside the text, which is rare, load a zero-padded copy."""
    spare = cgutils.alloca_once(builder, _BYTE, count)
    direct, entry = pointer(builder, ViewType(8), text, at, _BYTE), builder.block
    with builder.if_then(outside(builder, text, at, count), likely=False):
        first = _clamp(builder, builder.neg(at), count)
        stop = _clamp(builder, builder.sub(builder.extract_value(text, 1), at), count)
        cgutils.memset(builder, spare, INT64(count), 0)
        source, target = builder.gep(direct, [first]), builder.gep(spare, [first])
        cgutils.raw_memcpy(builder, target, source, builder.sub(stop, first), 1)
        padded = builder.block
    source = builder.phi(direct.type)
    source.add_incoming(direct, entry)
    source.add_incoming(spare, padded)
    return builder.load(builder.bitcast(source, loaded.as_pointer()), align=1)


# Memory


@_operation
def load_text(_: Any, text: ViewType, at: Any) -> Any:
    """Return 64 bytes as a vector. Those outside the text are 0."""
    vector = VectorType(8, 64)
    return vector(text, types.int64), _emitter(lambda b, text, at: _load_padded(b, text, at, vector.llvm, 64))


@_operation
def load_integers(_: Any, text: ViewType, at: Any) -> Any:
    """Return 16 bytes as two little-endian integers. Those outside the text are 0."""
    pair = types.UniTuple(types.int64, 2)
    emit = _emitter(lambda b, text, at: _load_padded(b, text, at, ir.ArrayType(INT64, 2), 16))
    return pair(text, types.int64), emit


@_operation
def load_pair(_: Any, text: ViewType, at: Any) -> Any:
    """Like `load_integers`, but return a vector."""
    vector = VectorType(64, 2)
    return vector(text, types.int64), _emitter(lambda b, text, at: _load_padded(b, text, at, vector.llvm, 16))


@_operation
def load(_: Any, view: ViewType, at: Any, lanes: Any) -> Any:
    """Return `lanes` elements as a vector."""
    vector = VectorType(view.bits, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        source = checked_pointer(context, builder, view, values, vector.llvm, vector.lanes)
        return builder.load(source, align=1)

    return vector(view, types.int64, lanes), emit


@_operation
def store(_: Any, view: ViewType, at: Any, vector: VectorType) -> Any:
    """Write a vector's lanes to consecutive elements."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target = checked_pointer(context, builder, view, values, vector.llvm, vector.lanes)
        builder.store(values[2], target, align=1)

    return (types.none(view, types.int64, vector), emit) if view.bits == vector.bits else None


@_operation
def fill(_: Any, view: ViewType, at: Any, value: Any, lanes: Any) -> Any:
    """Write a value to `lanes` consecutive elements."""
    vector = VectorType(view.bits, lanes.literal_value)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target = checked_pointer(context, builder, view, values, vector.llvm, vector.lanes)
        builder.store(_splat(builder, values[2], vector), target, align=1)

    return types.none(view, types.int64, types.int64, lanes), emit


@_operation
def set_bits(_: Any, bitmap: ViewType, at: Any, bits: Any) -> Any:
    """OR 64 bits into the eight bytes from `at`."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        target = checked_pointer(context, builder, bitmap, values, INT64, 8)
        builder.store(builder.or_(builder.load(target, align=1), values[2]), target, align=1)

    return types.none(bitmap, types.int64, types.int64), emit


@_operation
def prefetch(_: Any, view: ViewType, at: Any) -> Any:
    """Start to fetch an element's cache line. This never faults."""

    def emit(builder: Any, source: Any, index: Any) -> None:
        for_reading, into_every_level, as_data = _INT32(0), _INT32(3), _INT32(1)
        address = pointer(builder, view, source, index, _BYTE)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, into_every_level, as_data)

    return types.none(view, types.int64), _emitter(emit)


# Vectors


@_operation
def between(_: Any, vector: VectorType, low: Any, high: Any) -> Any:
    """Return a bit for each lane: whether low <= lane <= high."""

    def emit(builder: Any, lanes: Any, low: Any, high: Any) -> Any:
        above = builder.sub(lanes, _splat(builder, low, vector))
        width = _splat(builder, builder.sub(high, low), vector)
        return _bits(builder, builder.icmp_unsigned("<=", above, width))

    return types.int64(vector, types.int64, types.int64), _emitter(emit)


@_operation
def equal(_: Any, vector: VectorType, value: Any) -> Any:
    """Return a bit for each lane: whether it is the value."""
    emit = _emitter(lambda b, lanes, value: _bits(b, b.icmp_unsigned("==", lanes, _splat(b, value, vector))))
    return types.int64(vector, types.int64), emit


@_operation
def having(_: Any, vector: VectorType, flags: Any) -> Any:
    """Return a bit for each lane: whether it has any of the flags."""

    def emit(builder: Any, lanes: Any, flags: Any) -> Any:
        kept = builder.and_(lanes, _splat(builder, flags, vector))
        return _bits(builder, builder.icmp_unsigned("!=", kept, vector.llvm(None)))

    return types.int64(vector, types.int64), _emitter(emit)


@_operation
def differing(_: Any, vector: VectorType, other: VectorType) -> Any:
    """Return a bit for each lane: whether the two vectors differ in it."""
    return types.int64(vector, vector), _emitter(lambda b, x, y: _bits(b, b.icmp_unsigned("!=", x, y)))


@_operation
def without(_: Any, vector: VectorType, other: VectorType) -> Any:
    """Return `vector & ~other`."""
    return vector(vector, vector), _emitter(lambda b, x, y: b.and_(x, b.xor(y, y.type([-1] * vector.lanes))))


@_operation
def plus(_: Any, vector: VectorType, value: Any) -> Any:
    """Add a value to each lane."""
    return vector(vector, types.int64), _emitter(lambda b, x, value: b.add(x, _splat(b, value, vector)))


@_operation
def plus_between(_: Any, vector: VectorType, low: Any, high: Any, value: Any) -> Any:
    """Add a value to each lane for which low <= lane <= high."""

    def emit(builder: Any, lanes: Any, low: Any, high: Any, value: Any) -> Any:
        above = builder.sub(lanes, _splat(builder, low, vector))
        chosen = builder.icmp_unsigned("<=", above, _splat(builder, builder.sub(high, low), vector))
        return builder.add(lanes, builder.select(chosen, _splat(builder, value, vector), vector.llvm(None)))

    return vector(vector, types.int64, types.int64, types.int64), _emitter(emit)


@_operation
def masked(_: Any, vector: VectorType, mask: Any) -> Any:
    """AND each lane with a mask."""
    return vector(vector, types.int64), _emitter(lambda b, x, mask: b.and_(x, _splat(b, mask, vector)))


@_operation
def lesser(_: Any, vector: VectorType, other: VectorType) -> Any:
    """Return the minimum of two vectors, lane by lane."""
    return vector(vector, vector), _emitter(lambda b, x, y: b.select(b.icmp_unsigned("<", x, y), x, y))


@_operation
def least(_: Any, vector: VectorType) -> Any:
    """Return the smallest lane."""
    name = f"llvm.vector.reduce.umin.v{vector.lanes}i{vector.bits}"
    emit = _emitter(lambda b, lanes: b.zext(_call(b, name, vector.llvm.element, lanes), INT64))
    return types.int64(vector), emit


# Integers, treated as unsigned 64-bit


@_operation
def lowest_bit(_: Any, bits: Any) -> Any:
    """Return the index of the lowest bit that is set, or 64."""
    return types.int64(types.int64), _emitter(lambda b, bits: b.cttz(bits, cgutils.false_bit))


@_operation
def highest_bit(_: Any, bits: Any) -> Any:
    """Return the index of the highest bit that is set, or -1."""
    return types.int64(types.int64), _emitter(lambda b, x: b.sub(INT64(63), b.ctlz(x, cgutils.false_bit)))


@_operation
def count_bits(_: Any, bits: Any) -> Any:
    return types.int64(types.int64), _emitter(lambda b, bits: b.ctpop(bits))


@_operation
def shift_down(_: Any, bits: Any, places: Any) -> Any:
    """Shift right, with zeros coming in."""
    return types.int64(types.int64, types.int64), _emitter(lambda b, bits, places: b.lshr(bits, places))


@_operation
def mix(_: Any, left: Any, right: Any) -> Any:
    """Multiply to 128 bits and XOR the halves: a fast hash in which each bit affects all others."""

    def emit(builder: Any, left: Any, right: Any) -> Any:
        wide = ir.IntType(128)
        product = builder.mul(builder.zext(left, wide), builder.zext(right, wide))
        low = builder.trunc(product, INT64)
        return builder.xor(low, builder.trunc(builder.lshr(product, wide(64)), INT64))

    return types.int64(types.int64, types.int64), _emitter(emit)


@_operation
def choose(_: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
    """`chosen if condition else otherwise`, with no branch: for conditions that the CPU cannot predict."""

    def emit(builder: Any, condition: Any, chosen: Any, otherwise: Any) -> Any:
        result = builder.select(condition, chosen, otherwise)
        result.set_metadata("unpredictable", builder.module.add_metadata([]))
        return result

    return types.int64(types.boolean, types.int64, types.int64), _emitter(emit)


# Floats, which views hold as their bits


@_operation
def as_float(_: Any, bits: Any) -> Any:
    return types.float64(types.int64), _emitter(lambda b, bits: b.bitcast(bits, ir.DoubleType()))


@_operation
def as_bits(_: Any, number: Any) -> Any:
    return types.int64(types.float64), _emitter(lambda b, number: b.bitcast(number, INT64))
