"""The inner loop of sparse convolution: a matrix product tile that is accumulated in registers.

Numba keeps no array in registers, and runs the same loop several times slower, so the loop is
emitted as LLVM IR with portable vector types.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

TILE_ROWS = 8
VECTOR_LANES = 16
_VECTOR_TYPE = ir.VectorType(ir.FloatType(), VECTOR_LANES)
_FMA_FLAGS = ("contract",)


def _broadcast_scalar(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    vector = builder.insert_element(_VECTOR_TYPE(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), VECTOR_LANES)(None))


def _emit_tile_product(
    context: Any, builder: ir.IRBuilder, signature: Any, arguments: list[ir.Value]
) -> None:
    def get_data_pointers(argument_index: int) -> list[ir.Value]:
        arrays = zip(
            signature.args[argument_index],
            cgutils.unpack_tuple(builder, arguments[argument_index]),
            strict=True,
        )
        return [
            context.make_array(array_type)(context, builder, array).data
            for array_type, array in arrays
        ]

    (left, right, output), (left_rows, output_rows), (left_terms, right_terms) = map(
        get_data_pointers, range(3)
    )
    first_row, row_count, term_count, column = arguments[3:]

    def load_element(array: ir.Value, index: ir.Value) -> ir.Value:
        return builder.load(builder.gep(array, [index]))

    def get_vector_pointer(array: ir.Value, index: ir.Value) -> ir.Value:
        return builder.bitcast(
            builder.gep(array, [builder.add(index, column)]), _VECTOR_TYPE.as_pointer()
        )

    row_indices = [builder.add(first_row, first_row.type(row)) for row in range(TILE_ROWS)]
    valid_flags = [builder.icmp_signed("<", row_index, row_count) for row_index in row_indices]
    row_pointers = [
        builder.gep(left, [load_element(left_rows, builder.select(is_valid, row_index, first_row))])
        for row_index, is_valid in zip(row_indices, valid_flags, strict=True)
    ]
    accumulators = [cgutils.alloca_once_value(builder, _VECTOR_TYPE(None)) for _ in row_pointers]
    with cgutils.for_range(builder, term_count) as loop:
        term = load_element(left_terms, loop.index)
        factors = builder.load(
            get_vector_pointer(right, load_element(right_terms, loop.index)), align=4
        )
        for row_pointer, accumulator in zip(row_pointers, accumulators, strict=True):
            product = builder.fmul(
                _broadcast_scalar(builder, load_element(row_pointer, term)),
                factors,
                flags=_FMA_FLAGS,
            )
            builder.store(
                builder.fadd(builder.load(accumulator), product, flags=_FMA_FLAGS), accumulator
            )
    for row_index, is_valid, accumulator in zip(
        row_indices, valid_flags, accumulators, strict=True
    ):
        with builder.if_then(is_valid):
            output_pointer = get_vector_pointer(output, load_element(output_rows, row_index))
            builder.store(
                builder.fadd(builder.load(output_pointer, align=4), builder.load(accumulator)),
                output_pointer,
                4,
            )


@intrinsic
def accumulate_tile(
    _: Any,
    values: Any,
    row_offsets: Any,
    term_offsets: Any,
    first_row: Any,
    row_count: Any,
    term_count: Any,
    column: Any,
) -> tuple[Any, Callable[..., None]]:
    """Add one TILE_ROWS x VECTOR_LANES tile of a matrix product to the output.

    For r from `first_row` and below `row_count`, c from `column`, and t below `term_count`:

        output[row_offsets[1][r] + c] += (
            left[row_offsets[0][r] + term_offsets[0][t]] * right[term_offsets[1][t] + c]
        )

    `values` is (left, right, output): contiguous float32, indexed flat. The offsets are int64.
    """
    return types.void(values, row_offsets, term_offsets, *[types.int64] * 4), _emit_tile_product
