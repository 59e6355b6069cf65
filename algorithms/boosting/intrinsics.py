"""Histogram boosting's inner loops, as LLVM IR that the optimizer does not derive. Two are specialized by CPU."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from sim.compiler.intrinsics import CallSite, VectorType, instruction
from sim.compiler.simd import WORD_LANE_COUNT, Lanes

MAX_GROUP_COLUMNS = 8
"""The maximum number of columns that one loop over the rows updates."""
CODE_COUNT = 256
HISTOGRAM_STRIDE = CODE_COUNT + 8
"""The distance between dense columns' histograms. The padding maps equal codes to different cache sets."""

_INT8, _INT16, _INT64 = ir.IntType(8), ir.IntType(16), ir.IntType(64)


def _has_cpu_feature(call: CallSite, feature: str) -> bool:
    return f"+{feature}" in call.context.codegen().magic_tuple()[2].split(",")


def _emit_add_gradient_pairs(call: CallSite) -> None:
    builder, zero = call.builder, _INT64(0)
    histogram, stop, exit_block = (
        call.get_element_pointer(0, call.get_int64_argument(1)),
        call.get_int64_argument(8),
        builder.append_basic_block(),
    )
    width_switch = builder.switch(call.get_int64_argument(4), exit_block)
    for width in range(1, MAX_GROUP_COLUMNS + 1):
        width_switch.add_case(_INT64(width), case := builder.append_basic_block())
        builder.position_at_end(case)
        columns = [
            call.get_element_pointer(2, builder.load(call.get_element_pointer(3, _INT64(column))))
            for column in range(width)
        ]
        with cgutils.for_range(builder, stop, start=call.get_int64_argument(7)) as loop:
            row = builder.zext(builder.load(call.get_element_pointer(6, loop.index)), zero.type)
            pair = builder.load(call.get_element_pointer(5, row))
            for index, column in enumerate(columns):
                code = builder.zext(builder.load(builder.gep(column, [row])), zero.type)
                address = builder.gep(builder.gep(histogram, [code]), [_INT64(index * HISTOGRAM_STRIDE)])
                builder.store(builder.add(builder.load(address), pair), address)
        builder.branch(exit_block)
    builder.position_at_end(exit_block)


@instruction(lambda *_: types.void, _emit_add_gradient_pairs)
def add_gradient_pairs(
    histogram: NDArray[np.int64],
    histogram_offset: int,
    block: NDArray[np.uint8],
    column_offsets: NDArray[np.int64],
    column_count: int,
    pairs: NDArray[np.int64],
    rows: NDArray[np.uint16],
    start: int,
    stop: int,
) -> None:
    """Add the gradient pairs of `rows[start:stop]` to the code histograms of `column_count` dense columns."""
    selected_rows = rows[start:stop].astype(np.int64)
    for index in range(column_count):
        np.add.at(
            histogram[histogram_offset + index * HISTOGRAM_STRIDE :],
            block[column_offsets[index] + selected_rows],
            pairs[selected_rows],
        )


def _emit_write_bit_indices(call: CallSite) -> Any:
    builder, word, start = call.builder, call.arguments[0], call.get_int64_argument(3)
    count, first_row = builder.ctpop(word), builder.trunc(call.get_int64_argument(1), _INT16)
    if _has_cpu_feature(call, "avx512vbmi2"):  # Elsewhere LLVM would compress lane by lane.
        byte_vector, short_vector = ir.VectorType(_INT8, WORD_LANE_COUNT), ir.VectorType(_INT16, WORD_LANE_COUNT // 2)
        mask = builder.bitcast(word, ir.VectorType(ir.IntType(1), WORD_LANE_COUNT))
        lane_indices = byte_vector([*range(WORD_LANE_COUNT)])
        packed = call.emit_call(
            f"llvm.experimental.vector.compress.v{WORD_LANE_COUNT}i8", byte_vector, lane_indices, mask, lane_indices
        )
        for half in (0, WORD_LANE_COUNT // 2):
            rows = builder.zext(
                call.emit_shuffle(packed, packed, range(half, half + WORD_LANE_COUNT // 2)), short_vector
            )
            rows = builder.add(rows, call.get_vector_argument(1, VectorType(types.uint16, WORD_LANE_COUNT // 2)))
            builder.store(rows, call.get_element_pointer(2, builder.add(start, _INT64(half)), short_vector), align=2)
    else:  # Unrolled by four, so that the loop's exit is better predicted.
        remaining_bits = cgutils.alloca_once_value(builder, word)
        with cgutils.for_range_slice(builder, start, builder.add(start, count), _INT64(4)) as (offset, _):
            for index in range(4):
                bits = builder.load(remaining_bits)
                row = builder.add(first_row, builder.trunc(builder.cttz(bits, cgutils.false_bit), _INT16))
                builder.store(row, call.get_element_pointer(2, builder.add(offset, _INT64(index))))
                builder.store(builder.and_(bits, builder.sub(bits, _INT64(1))), remaining_bits)
    return builder.add(start, count)


@instruction(lambda *_: types.int64, _emit_write_bit_indices)
def write_bit_indices(word: np.uint64, first_row: int, rows: NDArray[np.uint16], start: int) -> int:
    """Write `first_row` plus each set bit's index to `rows[start:]`, and return the end. May overwrite 64 elements."""
    indices = [first_row + bit for bit in range(WORD_LANE_COUNT) if int(word) >> bit & 1]
    rows[start : start + len(indices)] = indices
    return start + len(indices)


def _emit_shuffle_bytes(call: CallSite) -> Any:
    builder, (table, indices) = call.builder, call.arguments
    for feature, name, width in ("avx512bw", "avx512.pshuf.b.512", 64), ("avx2", "avx2.pshuf.b", 32):
        if _has_cpu_feature(call, feature):
            tables = call.emit_shuffle(table, table, [lane % 16 for lane in range(width)])
            parts = [
                call.emit_shuffle(indices, indices, range(first_lane, first_lane + width))
                for first_lane in range(0, WORD_LANE_COUNT, width)
            ]
            result = [call.emit_call(f"llvm.x86.{name}", tables.type, tables, part) for part in parts]
            return call.emit_shuffle(result[0], result[-1], range(WORD_LANE_COUNT))
    result = indices
    for lane in map(cgutils.int32_t, range(WORD_LANE_COUNT)):
        value = builder.extract_element(table, builder.extract_element(indices, lane))
        result = builder.insert_element(result, value, lane)
    return result


@instruction(lambda table, indices: indices, _emit_shuffle_bytes)
def shuffle_bytes(table: Lanes, indices: Lanes) -> Lanes:
    """Return `table[indices]` for a table of 16 bytes."""
    return table[indices]
