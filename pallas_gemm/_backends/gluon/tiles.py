"""What both Gluon kernels do with a tile: find it, address its operands, and store it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_PANEL = gl.constexpr(8)  # Tiles are visited in panels this tall, so that operands stay in the L2 cache.


@gluon.jit
def find_tile(plan: gl.constexpr) -> gl.tuple:
    """This block's batch entry, first row and first column."""
    down: gl.constexpr = (plan.m + plan.config.block_m - 1) // plan.config.block_m
    across: gl.constexpr = (plan.n + plan.config.block_n - 1) // plan.config.block_n
    batch, index = gl.program_id(0) // (down * across), gl.program_id(0) % (down * across)
    above = index // (_PANEL * across) * _PANEL
    index, height = index - above * across, gl.minimum(down - above, _PANEL)
    return batch.to(gl.int64), (above + index % height) * plan.config.block_m, index // height * plan.config.block_n


@gluon.jit
def new_slots(source: gl.tensor, count: gl.constexpr, operand: gl.constexpr) -> gl.shared_memory_descriptor:
    shape: gl.constexpr = [count, operand.tile_rows, operand.tile_columns]
    return gl.allocate_shared_memory(source.dtype.element_ty, shape, operand.shared_layout)


@gluon.jit
def addresses(
    source: gl.tensor, batch: gl.tensor, start: gl.tensor, step: gl.tensor, operand: gl.constexpr
) -> gl.tuple:
    """The pointers and the mask of one step of the strip that begins at row or column `start` of the result."""
    if operand.k_is_last:
        top, left = start, step * operand.tile_columns
    else:
        top, left = step * operand.tile_rows, start
    rows = gl.arange(0, operand.tile_rows, gl.SliceLayout(1, operand.copy_layout))[:, None]
    columns = gl.arange(0, operand.tile_columns, gl.SliceLayout(0, operand.copy_layout))[None, :]
    corner = source + batch * operand.stack_stride + gl.cast(top, gl.int64) * operand.columns + left
    return corner + (rows * operand.columns + columns), (rows < operand.rows - top) & (columns < operand.columns - left)


@gluon.jit
def fragments(
    a_slot: gl.shared_memory_descriptor, b_slot: gl.shared_memory_descriptor, part: gl.constexpr, plan: gl.constexpr
) -> gl.tuple:
    """One warp tile's depth of both operands, in registers."""
    depth: gl.constexpr = plan.config.warp_k
    if plan.b.k_is_last:
        b_part = b_slot.slice(part * depth, depth, dim=1).permute([1, 0])
    else:
        b_part = b_slot.slice(part * depth, depth, dim=0)
    return a_slot.slice(part * depth, depth, dim=1).load(plan.a.fragment_layout), b_part.load(plan.b.fragment_layout)


@gluon.jit
def store(out: gl.tensor, bias: gl.tensor, sums: gl.tensor, tile: gl.tuple, plan: gl.constexpr) -> None:
    batch, row, column = tile
    rows = gl.arange(0, plan.config.block_m, gl.SliceLayout(1, plan.sum_layout))[:, None]
    columns = gl.arange(0, plan.config.block_n, gl.SliceLayout(0, plan.sum_layout))[None, :]
    has_column = columns < plan.n - column
    if plan.bias_stride is not None:
        sums += gl.load(bias + batch * plan.bias_stride + column + columns, has_column, 0.0).to(gl.float32)
    row_stride: gl.constexpr = 1 if plan.transpose_out else plan.n
    column_stride: gl.constexpr = plan.m if plan.transpose_out else 1
    corner = out + batch * (plan.m * plan.n) + row.to(gl.int64) * row_stride + column.to(gl.int64) * column_stride
    pointers = corner + (rows * row_stride + columns * column_stride)
    gl.store(pointers, sums.to(out.dtype.element_ty), (rows < plan.m - row) & has_column)
