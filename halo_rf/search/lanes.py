"""A four-lane SIMD vector type for Numba.

Numba cannot vectorise a loop that carries running sums, and the kernel spends most of its time in
one. With this type, that loop evaluates four splits per iteration. The intrinsics emit portable
LLVM IR. Numba's cache does not detect changes to this file: after one, touch `kernel.py`.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir  # type: ignore[import-untyped]
from numba import extending, types
from numba.cpython.unsafe import numbers

_intrinsic: Callable[[Callable[..., Any]], Callable[..., Any]] = extending.intrinsic

count_leading_zeros: Callable[..., Any] = numbers.leading_zeros
count_trailing_zeros: Callable[..., Any] = numbers.trailing_zeros


class Lanes(types.Type):
    """The Numba type of a vector of four float64 or four int64. Operators are elementwise."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


FLOAT_LANES, INT_LANES = Lanes(types.float64), Lanes(types.int64)


@extending.register_model(Lanes)
class _LanesModel(extending.models.PrimitiveModel):
    def __init__(self, manager: Any, lanes_type: Lanes) -> None:
        vector_type = ir.VectorType(manager.lookup(lanes_type.dtype).get_value_type(), 4)
        super().__init__(manager, lanes_type, vector_type)  # type: ignore[no-untyped-call]


def _shuffle_vectors(builder: Any, a: Any, b: Any, indices: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(ir.VectorType(ir.IntType(32), 4), indices))


@_intrinsic
def make_vector(_: Any, a: Any, b: Any, c: Any, d: Any) -> Any:
    """Return the vector `[a, b, c, d]`."""
    vector_type = FLOAT_LANES if isinstance(a, types.Float) else INT_LANES

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = context.get_value_type(vector_type)(ir.Undefined)
        for lane, value in enumerate(arguments):
            vector = builder.insert_element(vector, value, ir.IntType(32)(lane))
        return vector

    return vector_type(*4 * [vector_type.dtype]), generate_code


@_intrinsic
def load_two_rows(_: Any, array: Any, i: Any, j: Any) -> Any:
    """Return `[*array[i], *array[j]]`. `array` is C-contiguous float64, with two columns."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        pairs = builder.bitcast(data, ir.VectorType(ir.DoubleType(), 2).as_pointer())
        first, second = (builder.load(builder.gep(pairs, [row]), align=8) for row in arguments[1:])
        return _shuffle_vectors(builder, first, second, [0, 1, 2, 3])

    return FLOAT_LANES(array, types.int64, types.int64), generate_code


@_intrinsic
def unpack_columns(_: Any, a: Any, b: Any) -> Any:
    """Return `[a0, b0, a2, b2]` and `[a1, b1, a3, b3]`: the columns of the rows in `a` and `b`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first, second = arguments
        columns = [
            _shuffle_vectors(builder, first, second, indices)
            for indices in ([0, 4, 2, 6], [1, 5, 3, 7])
        ]
        return context.make_tuple(builder, signature.return_type, columns)

    return types.UniTuple(a, 2)(a, b), generate_code


@_intrinsic
def bitcast_to_int(_: Any, value: Any) -> Any:
    """Reinterpret the bits of `value`, a float64 scalar or vector, as int64."""
    int_type = INT_LANES if value == FLOAT_LANES else types.int64

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.bitcast(arguments[0], context.get_value_type(int_type))

    return int_type(value), generate_code


@_intrinsic
def select_maximum(_: Any, a: Any, b: Any) -> Any:
    """Return the elementwise maximum of the integer vectors `a` and `b`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.icmp_signed(">", *arguments), *arguments)

    return INT_LANES(INT_LANES, INT_LANES), generate_code


@_intrinsic
def extract_lane(_: Any, vector: Any, index: Any) -> Any:
    """Return `vector[index]`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.extract_element(*arguments)

    return vector.dtype(vector, types.int64), generate_code


def _overload_operator(function: Any, vector_type: Lanes, instruction: str) -> None:
    """Implement the binary operator `function` for `vector_type` with an LLVM `instruction`."""

    @_intrinsic
    def apply_instruction(_: Any, a: Any, b: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return getattr(builder, instruction)(*arguments)

        return vector_type(vector_type, vector_type), generate_code

    extending.overload(function, jit_options={"forceinline": True})(
        lambda a, b: (lambda a, b: apply_instruction(a, b)) if a == b == vector_type else None
    )


_overload_operator(operator.add, FLOAT_LANES, "fadd")
_overload_operator(operator.sub, FLOAT_LANES, "fsub")
_overload_operator(operator.mul, FLOAT_LANES, "fmul")
_overload_operator(operator.truediv, FLOAT_LANES, "fdiv")
_overload_operator(operator.add, INT_LANES, "add")
_overload_operator(operator.sub, INT_LANES, "sub")
_overload_operator(operator.or_, INT_LANES, "or_")
