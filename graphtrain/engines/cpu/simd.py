"""Vectors, pointers and atomics for Numba, as generic LLVM that compiles to whatever the CPU has."""

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

# A tile is what a product keeps in registers for each row; a span is a stretch of a row.
TILE = 16
SPAN = 64
_FLOAT, _INT32, _INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)

# Kernels allocate nothing and are called only by other kernels, which keeps compiling short.
kernel = numba.njit(error_model="numpy", _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"Vector{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.lanes))


def _lowered(result: Any, arguments: tuple[Any, ...], emit: Callable[..., Any]) -> tuple[Any, Any]:
    """An intrinsic whose code is `emit(builder, *arguments)`."""
    return result(*arguments), lambda context, builder, signature, values: emit(builder, *values)


def _pointer_to(element: Any, ir_element: Any) -> Any:
    @intrinsic
    def cast(typing: Any, address: Any) -> Any:
        return _lowered(types.CPointer(element), (types.int64,), lambda b, a: b.inttoptr(a, ir_element.as_pointer()))

    return cast


floats = _pointer_to(types.float32, _FLOAT)
doubles = _pointer_to(types.float64, ir.DoubleType())
ints = _pointer_to(types.int32, _INT32)
longs = _pointer_to(types.int64, _INT64)


@intrinsic
def at(typing: Any, pointer: Any, index: Any) -> Any:
    return _lowered(pointer, (pointer, types.int64), lambda b, p, i: b.gep(p, [i]))


def _splat(builder: Any, value: Any, lanes: int) -> Any:
    empty = ir.Constant(ir.VectorType(_FLOAT, lanes), ir.Undefined)
    first = builder.insert_element(empty, value, _INT32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_INT32, lanes), None))


def _makers(lanes: int) -> tuple[Any, Any]:
    @intrinsic
    def load(typing: Any, pointer: Any, index: Any) -> Any:
        def emit(b: Any, p: Any, i: Any) -> Any:
            return b.load(b.bitcast(b.gep(p, [i]), ir.VectorType(_FLOAT, lanes).as_pointer()), align=4)

        return _lowered(Vector(lanes), (pointer, types.int64), emit)

    @intrinsic
    def fill(typing: Any, value: Any) -> Any:
        return _lowered(Vector(lanes), (types.float32,), lambda b, v: _splat(b, v, lanes))

    return load, fill


tile, tile_of = _makers(TILE)
span, span_of = _makers(SPAN)


@intrinsic
def store(typing: Any, pointer: Any, index: Any, vector: Any) -> Any:
    def emit(b: Any, p: Any, i: Any, v: Any) -> None:
        b.store(v, b.bitcast(b.gep(p, [i]), v.type.as_pointer()), align=4)

    return _lowered(types.void, (pointer, types.int64, vector), emit)


def _call(builder: Any, name: str, *vectors: Any) -> Any:
    kind = vectors[0].type
    signature = ir.FunctionType(kind, [kind] * len(vectors))
    return builder.call(
        cgutils.get_or_insert_function(builder.module, signature, f"llvm.{name}.v{kind.count}f32"), vectors
    )


@intrinsic
def fma(typing: Any, scale: Any, vector: Any, addend: Any) -> Any:
    """scale * vector + addend, for a scalar `scale`."""
    return _lowered(
        vector,
        (types.float32, vector, addend),
        lambda b, s, v, a: _call(b, "fmuladd", _splat(b, s, vector.lanes), v, a),
    )


@intrinsic
def sqrt(typing: Any, vector: Any) -> Any:
    return _lowered(vector, (vector,), lambda b, v: _call(b, "sqrt", v))


@intrinsic
def if_above(typing: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """Lane by lane, `then` where left > right. A NaN gives `otherwise`."""
    return _lowered(
        left, (left, right, then, otherwise), lambda b, x, y, t, o: b.select(b.fcmp_ordered(">", x, y), t, o)
    )


def _arithmetic(operation: Any, instruction: str) -> None:
    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        return _lowered(left, (left, right), lambda b, x, y: getattr(b, instruction)(x, y))

    @overload(operation, jit_options={"_nrt": False})
    def resolve(left, right):  # type: ignore[no-untyped-def]  # Numba compares the two signatures
        return (lambda left, right: apply(left, right)) if isinstance(left, Vector) and left == right else None


for _operation, _instruction in (
    (operator.add, "fadd"),
    (operator.sub, "fsub"),
    (operator.mul, "fmul"),
    (operator.truediv, "fdiv"),
):
    _arithmetic(_operation, _instruction)


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Ask for a line to be brought into the second-level cache. Any address is safe."""

    def emit(b: Any, a: Any) -> None:
        pointer = ir.IntType(8).as_pointer()
        signature = ir.FunctionType(ir.VoidType(), [pointer, _INT32, _INT32, _INT32])
        function = cgutils.get_or_insert_function(b.module, signature, "llvm.prefetch.p0")
        b.call(function, [b.inttoptr(a, pointer), _INT32(0), _INT32(2), _INT32(1)])

    return _lowered(types.void, (types.int64,), emit)


@intrinsic
def atomic_load(typing: Any, pointer: Any) -> Any:
    return _lowered(types.int64, (pointer,), lambda b, p: b.load_atomic(p, "acquire", 8))


@intrinsic
def atomic_increment(typing: Any, pointer: Any) -> Any:
    return _lowered(types.int64, (pointer,), lambda b, p: b.atomic_rmw("add", p, _INT64(1), "acq_rel"))


@intrinsic
def advance_from(typing: Any, pointer: Any, expected: Any) -> Any:
    """Add one if the value is `expected`. Of all the threads that try, one gets True."""

    def emit(b: Any, p: Any, e: Any) -> Any:
        return b.extract_value(b.cmpxchg(p, e, b.add(e, _INT64(1)), "acq_rel", "acquire"), 1)

    return _lowered(types.boolean, (pointer, types.int64), emit)


@intrinsic
def call_address(typing: Any, address: Any) -> Any:
    """Call a C function that takes nothing. By address, since a linked symbol cannot be cached."""
    return _lowered(
        types.int32, (types.int64,), lambda b, a: b.call(b.inttoptr(a, ir.FunctionType(_INT32, []).as_pointer()), [])
    )
