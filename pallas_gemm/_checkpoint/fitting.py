"""Reads a module's tensors as one layout, if their shapes and the config bear that out."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from pallas_gemm._checkpoint import fused, schemes, views
from pallas_gemm._checkpoint.folder import Checkpoint
from pallas_gemm._checkpoint.layouts import Layout, Stored
from pallas_gemm._checkpoint.schemes import PER_CHANNEL, PER_TENSOR, Block, Misfit, OtherLayout, Scheme
from pallas_gemm._checkpoint.tensors import Tensor
from pallas_gemm._checkpoint.views import View
from pallas_gemm._formats import E8M0, FLOAT_SCALES, FORMATS, UINT8, ZEROS, Format
from pallas_gemm._formats.encodings import INT4_ZERO

_ONE_IN_EACH_FIELD = np.uint32(0x11111111)
_FLOAT32 = np.dtype(np.float32)


@dataclasses.dataclass(frozen=True)
class Module:
    """One weight. A plain one has `values` only."""

    stored: Tensor  # The values as the file has them.
    leaves: dict[str, View]  # By the names of a `QArray`'s fields.
    format: Format | None = None
    symmetric: bool = True  # If so, reading its zeros only checks them.

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.leaves["values"].shape
        return self.format.logical_shape(shape) if self.format else shape

    def by_row(self) -> "Module":
        """The same numbers, with scales of its own for each row."""
        assert self.format is not None
        scales = _spread(self.leaves["scales"], (self.format.block_rows, 1), self.format.by_row, self.shape)
        return dataclasses.replace(self, leaves=self.leaves | {"scales": scales}, format=self.format.by_row)


def fit(checkpoint: Checkpoint, prefix: str, layout: Layout, tensors: dict[str, Tensor]) -> Module:
    def tensor(stored: Stored | None) -> Tensor | None:
        return tensors.get(stored.suffix) if stored else None

    stored, stored_scales = tensors[layout.values.suffix], tensors[layout.scales.suffix]
    if layout.values.suffix == "" and layout.encoding.bits == 8:
        layout = dataclasses.replace(layout, transposed=fused.is_transposed(checkpoint, stored, layout.transposed))
    values = _values(layout, stored, tensor(layout.shape))
    shape = (*values.shape[:-1], values.shape[-1] * 8 // layout.encoding.bits)
    # GPTQ and AWQ have the same names. The config tells them apart, or else the shapes do.
    is_named = schemes.method(checkpoint).startswith(layout.methods)
    if layout.transposed and layout.zeros and not is_named and stored_scales.shape[-1:] != shape[-2:-1]:
        raise OtherLayout(f"as {layout.name}, the values have N = {shape[-2]}, and the scales do not")

    schemes.require_method(checkpoint, layout.methods)
    declared = layout.schemes(checkpoint, prefix)
    if layout.shape and not tensor(layout.shape):
        declared = declared[:1]
        if declared[0].bits is None:
            raise Misfit(f"neither a config nor a {layout.shape.suffix} tensor says how many bits a value has")
        if declared[0].bits != layout.encoding.bits:
            raise OtherLayout(f"config.json declares {declared[0].bits} bits, and only 4 and 8 are supported")
    scheme, block, scales = _scales(layout, _agreeing(layout, declared), stored_scales, shape)
    _require_groups_in_order(tensor(layout.group_index), scheme, block, shape[-1])

    format = _format(layout, block, stored_scales, shape)
    by_comfyui = stored.by_comfyui or stored_scales.by_comfyui or f"{prefix}.comfy_quant" in checkpoint
    if by_comfyui and not format.name.startswith("fp8"):
        raise Misfit(
            f"this is ComfyUI's {format.name!r}, which is not supported: it has the usual names, but its scales may be"
            " tiled, and its values rotated or in another order"
        )
    counts = (block.rows or shape[-2]) // format.block_rows, (block.k or 0) // (format.block_k or shape[-1] or 1)
    leaves = {"values": values, "scales": _spread(_as_scales_of(format, scales), counts, format, shape)}
    if global_scale := tensor(layout.global_scale):
        leaves["global_scale"] = _global_scale(layout, global_scale, shape)
    if zeros := tensor(layout.zeros):
        if ZEROS not in format.sides:
            raise Misfit(f"this is {layout.name} with zero points, which only INT4 may have")
        grid = (*shape[:-1], scales.shape[-1])
        leaves["zeros"] = _spread(_zeros(layout, scheme, zeros, grid), (1, counts[1]), format, shape)
    elif scheme.symmetric is False:
        raise Misfit(f"{scheme.source} declares asymmetric weights, but there are no zero points")
    elif ZEROS in format.sides and scheme.symmetric is None:
        checkpoint.require_every_shard(f"{prefix!r} may have zero points that were not found")
    return Module(stored, leaves, format, symmetric=not zeros or bool(scheme.symmetric))


def _values(layout: Layout, stored: Tensor, stated_shape: Tensor | None) -> View:
    if layout.axis_per_block:
        [block] = layout.blocks
        block_bytes = (block.k or 0) * layout.encoding.bits // 8
        if len(stored.shape) < 3 or stored.shape[-1] != block_bytes:
            raise Misfit(f"expected values of shape [..., N, K / {block.k}, {block_bytes}]")
        stored = stored.reshaped(*stored.shape[:-2], stored.shape[-2] * block_bytes)
    if len(stored.shape) < (axes := 3 if layout.transposed and not layout.values.suffix else 2):
        raise Misfit(f"expected values with at least {axes} axes")
    values = layout.relay(views.transposed(stored) if layout.transposed else stored)
    if stated_shape is None:
        return values
    sizes, bits = views.fetch(stated_shape).ravel().tolist(), layout.encoding.bits
    if len(sizes) < 2 or sizes[-2] != stored.shape[-2] or sizes[-1] <= 0:
        raise Misfit(f"the stated shape {sizes} is not that of the values")
    if stored.shape[-1] != -(-sizes[-1] * bits // 32):
        found = 32 * stored.shape[-1] / sizes[-1]
        raise OtherLayout(f"by the stated shape {sizes} a value has {found:.3g} bits, and only 4 and 8 are supported")
    if sizes[-1] * bits % 8:
        raise Misfit(f"got K = {sizes[-1]}, expected an even one")
    return views.Sliced(values, -1, range(sizes[-1] * bits // 8))


def _agreeing(layout: Layout, declared: Sequence[Scheme]) -> Sequence[Scheme]:
    # Unpacked integers take a byte each, however few bits they use.
    bits = (None, layout.encoding.bits, *([4] if layout.values.dtypes == ("I8",) else []))
    if agreeing := [each for each in declared if each.bits in bits and each.number in (None, layout.number)]:
        return agreeing
    first = declared[0]
    kind = " ".join(filter(None, [f"{first.bits}-bit" if first.bits else None, first.number]))
    raise Misfit(
        f"{first.source} declares {kind} weights, but tensors with these names and types load as {layout.name}"
    )


def _scales(
    layout: Layout, declared: Sequence[Scheme], scales: Tensor, shape: tuple[int, ...]
) -> tuple[Scheme, Block, View]:
    """The first scheme and block that the scales fit, and the scales with an entry for each such block."""
    tried = [(scheme, block) for scheme in declared for block in _blocks(layout, scheme, scales, shape[-1])]
    for scheme, block in tried:
        grid, spellings = _grid(layout, block, shape)
        if block == PER_TENSOR and math.prod(scales.shape) == 1:
            return scheme, block, scales.reshaped(*[1] * len(shape))
        if scales.shape in spellings:
            by_k = layout.transposed and block.k is not None
            return scheme, block, views.transposed(scales) if by_k else scales.reshaped(*grid)
    scheme, block = tried[0]
    if not scheme.block and layout.blocks == (block,) and block.k and shape[-1] % block.k and block.rows == 1:
        raise Misfit(f"got K = {shape[-1]}, expected a multiple of {block.k}")
    expected = [f"{list(_grid(layout, block, shape)[1][0])}, one for {block}" for _, block in tried]
    if layout.any_group and not scheme.block:
        expected.append("one for each group along K")
    reason = f"{scheme.source} declares a scale for {scheme.block}, so " if scheme.block else ""
    raise Misfit(
        f"{reason}{layout.name} of shape {list(shape)} expected scales of shape {', or '.join(dict.fromkeys(expected))}"
    )


def _blocks(layout: Layout, scheme: Scheme, scales: Tensor, k: int) -> Iterator[Block]:
    if scheme.block:
        yield scheme.block
        return
    yield from layout.blocks
    groups = scales.shape[-2 if layout.transposed else -1] if len(scales.shape) >= 2 else 0
    if layout.any_group and 0 < groups <= k and k % groups == 0:
        usual = 1 << (k // groups - 1).bit_length()
        if usual == k // groups or -(-k // usual) != groups:  # Or else the last group may be a partial one.
            yield Block(1, k // groups)


def _grid(layout: Layout, block: Block, shape: tuple[int, ...]) -> tuple[tuple[int, ...], list[tuple[int, ...]]]:
    """The number of blocks along each axis, and the shapes in which writers store so many scales."""
    leading = shape[:-2]
    rows, columns = (-(-size // step) if step else 1 for size, step in zip(shape[-2:], block, strict=True))
    short: dict[Block, list[tuple[int, ...]]] = {PER_TENSOR: [(), (1,)], PER_CHANNEL: [(rows,)]}
    full = [(columns, rows)] if layout.transposed else [(rows, columns), (rows, 1, columns, 1)]
    return (*leading, rows, columns), [(*leading, *spelling) for spelling in (*full, *short.get(block, []))]


def _require_groups_in_order(index: Tensor | None, scheme: Scheme, block: Block, k: int) -> None:
    if index is None:
        if scheme.act_order:
            raise Misfit(f"{scheme.source} declares act-order, which is not supported, and there is no g_idx")
    elif index.shape != (k,):
        raise Misfit(f"expected a g_idx of shape [{k}]")
    elif not np.array_equal(views.fetch(index), np.arange(k) // (block.k or k)):
        raise Misfit(f"its g_idx is not k // {block.k or k}: act-order (desc_act) is not supported")


def _format(layout: Layout, block: Block, scales: Tensor, shape: tuple[int, ...]) -> Format:
    """Returns the format with the largest blocks that tile the stored ones."""
    family = [
        format
        for format in FORMATS.values()
        if format.encoding == layout.encoding
        and format.has_global_scale == bool(layout.global_scale)
        and scales.dtype in (format.scale_dtypes if format.scale_dtype else [scales.dtype])
    ]
    k = shape[-1]
    for format in sorted(family, key=lambda format: (format.block_rows, format.block_k or 0), reverse=True):
        if format.block_k is None and (block.k or k) >= k:
            return format
        tiles = block.k and format.block_k and block.k % format.block_k == (block.rows or 1) % format.block_rows == 0
        if tiles and (format.partial_blocks or k % format.k_unit == 0):
            return format
    sizes = sorted({format.block_k for format in family if format.block_k})
    if block.k and block.k % sizes[0] == 0:
        raise Misfit(f"got K = {k}, expected a multiple of {sizes[0]}")
    raise Misfit(
        f"it has a scale for {block}, and {layout.name} with {scales.dtype_code} scales needs blocks whose length"
        f" along K is a multiple of {sizes[0]}"
    )


def _spread(view: View, counts: tuple[int, int], format: Format, shape: tuple[int, ...]) -> View:
    """Gives each block of the format the entry of the stored block that it lies in."""
    target = format.scales_shape(shape)
    if view.shape == target:
        return view
    leading = (1 if ours == theirs else ours for ours, theirs in zip(target[:-2], view.shape, strict=False))
    return views.Repeated(view, tuple(max(count, 1) for count in (*leading, *counts)), target)


def _as_scales_of(format: Format, scales: View) -> View:
    if format.scale_dtype or scales.dtype in FLOAT_SCALES:
        return scales
    meant = E8M0 if scales.dtype == UINT8 else scales.dtype
    return views.Relaid(scales, _FLOAT32, lambda tile: tile.view(meant).astype(_FLOAT32))


def _global_scale(layout: Layout, tensor: Tensor, shape: tuple[int, ...]) -> View:
    """Returns it for each row, and as a factor."""
    if math.prod(tensor.shape) != 1 and tensor.shape not in _grid(layout, PER_TENSOR, shape)[1]:
        raise Misfit("expected a global scale of one element, or one for each expert")
    stored = views.fetch(tensor).astype(_FLOAT32)
    with np.errstate(divide="ignore", over="ignore"):
        factors = 1 / stored if layout.global_scale_divides else stored
    if not np.all(np.isfinite(stored) & np.isfinite(factors) & (factors >= 0)):
        raise Misfit(f"got {stored.squeeze()}, expected a finite, positive global scale")
    by_matrix = np.reshape(factors, (*shape[:-2], 1, 1) if stored.size > 1 else ())
    return views.Held(np.broadcast_to(by_matrix, (*shape[:-1], 1)))


def _zeros(layout: Layout, scheme: Scheme, tensor: Tensor, grid: tuple[int, ...]) -> View:
    *leading, rows, groups = grid
    expected = [*leading, *([groups, -(-rows // 8)] if layout.transposed else [-(-rows // 8), groups])]
    if list(tensor.shape) != expected:
        raise Misfit(f"{layout.name} expected zero points of shape {expected}, eight to a word along N")
    words = views.transposed(tensor) if layout.transposed else tensor
    if scheme.zeros_minus_one:
        # A zero point of 0 borrowed from the next field, so the sum must carry.
        words = views.Relaid(words, np.dtype(np.uint32), lambda tile: tile.view(np.uint32) + _ONE_IN_EACH_FIELD)
    zeros = views.Sliced(views.unpacked_rows(words, layout.row_order), -2, range(rows))

    def require_symmetry(tile: np.ndarray) -> np.ndarray:
        if np.any(wrong := tile != INT4_ZERO):
            raise Misfit(
                f"{scheme.source} declares symmetric weights, but {tensor} gives a zero point of {tile[wrong][0]},"
                f" not {INT4_ZERO}"
            )
        return tile

    return views.Relaid(zeros, UINT8, require_symmetry) if scheme.symmetric else zeros
