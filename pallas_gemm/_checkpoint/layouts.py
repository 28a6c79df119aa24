"""The ways in which writers store a quantized weight, one to a row."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from pallas_gemm._checkpoint import schemes, views
from pallas_gemm._checkpoint.folder import Checkpoint
from pallas_gemm._checkpoint.schemes import PER_CHANNEL, PER_TENSOR, Block, OtherLayout, Scheme
from pallas_gemm._checkpoint.tensors import Tensor
from pallas_gemm._checkpoint.views import View
from pallas_gemm._formats.encodings import FP4, FP8, INT4, INT8, Encoding


class Stored(NamedTuple):
    """A tensor of a module: what follows the prefix in its name, and the types that it may have."""

    suffix: str
    dtypes: tuple[str, ...]
    optional: bool = False


@dataclasses.dataclass(frozen=True)
class Layout:
    name: str
    encoding: Encoding
    values: Stored
    scales: Stored
    blocks: tuple[Block, ...]  # Tried in turn if the config names none.
    schemes: Callable[[Checkpoint, str], list[Scheme]] = schemes.undeclared
    any_group: bool = False  # Whether the shapes alone may also tell the size of a group.
    methods: tuple[str, ...] = ("fp8", "mxfp", "nvfp4", "modelopt", "compressed-tensors", "quark", "fbgemm_fp8")
    transposed: bool = False  # Every tensor is stored with K before N.
    axis_per_block: bool = False  # Values are `[..., N, blocks, bytes of a block]`.
    # From the stored values, with N before K, to a format's.
    relay: Callable[[View], View] = lambda values: values
    zeros: Stored | None = None  # Words of 8 zero points along N.
    row_order: tuple[int, ...] = tuple(range(8))  # Of the fields in such a word.
    global_scale: Stored | None = None
    global_scale_divides: bool = False
    shape: Stored | None = None  # Holds N and K, without the padding of the last word.
    group_index: Stored | None = None

    @property
    def tensors(self) -> tuple[Stored, ...]:
        all = self.values, self.scales, self.zeros, self.global_scale, self.shape, self.group_index
        return tuple(filter(None, all))

    @property
    def number(self) -> str:
        return "int" if self.encoding in (INT4, INT8) else "float"

    def renamed(self, **suffixes: str) -> "Layout":
        """Returns this layout with other names for some tensors, which keep their types."""
        tensors: dict[str, Any] = {field: getattr(self, field)._replace(suffix=new) for field, new in suffixes.items()}
        return dataclasses.replace(self, **tensors)


def _bytes(values: View) -> View:
    return values.as_bytes() if isinstance(values, Tensor) else views.as_bytes(values)


def _bytes_minus_128(words: View) -> View:
    return views.Relaid(_bytes(words), INT8.dtype, lambda tile: (tile ^ 0x80).view(np.int8))


def _awq_values(words: View) -> View:
    if words.shape[-1] % 2:
        raise OtherLayout(f"as 4-bit AWQ, the values have K = {words.shape[-1]}, which is odd")
    return views.packed_columns(views.unpacked_rows(words, _AWQ_ORDER))


_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
_FLOAT = ("F32", "BF16", "F16", "F64", "F8_E4M3", "F8_E5M2", "F8_E8M0")
_EXPONENT = ("F8_E8M0", "U8")
_E4M3, _E4M3_BITS = ("F8_E4M3",), ("F8_E4M3", "U8")
_U8, _I8, _WORDS, _INDEX = ("U8",), ("I8",), ("I32",), ("I32", "I64")
_SQUARE, _STRIP, _MX, _NV = Block(128, 128), Block(1, 128), Block(1, 32), Block(1, 16)

_FP8_VALUES, _FP4_VALUES = Stored(".weight", _E4M3), Stored(".weight", _U8)
_SCALE, _SCALE_2 = Stored(".weight_scale", _FLOAT), Stored(".weight_scale_2", _FLOAT)
_SCALE_INV = Stored(".weight_scale_inv", (*_FLOAT, "U8"))  # Despite their name, these scales multiply.

_FP8_BLOCKS = Layout("FP8", FP8, _FP8_VALUES, _SCALE_INV, (_SQUARE, PER_TENSOR), schemes.of_block_size)
_FP8 = Layout("FP8", FP8, _FP8_VALUES, _SCALE, (PER_CHANNEL, _SQUARE, PER_TENSOR, _STRIP, _MX), schemes.of_groups)
_MXFP4 = Layout("MXFP4", FP4, _FP4_VALUES, Stored(".weight_scale", _EXPONENT), (_MX,), schemes.of_groups)
_DEEPSEEK_FP4 = Layout("MXFP4", FP4, Stored(".weight", ("I8", "F4")), Stored(".scale", _EXPONENT), (_MX,), relay=_bytes)
_GPT_OSS = Layout("MXFP4", FP4, Stored("_blocks", _U8), Stored("_scales", _EXPONENT), (_MX,), axis_per_block=True)
_NVFP4 = Layout("NVFP4", FP4, _FP4_VALUES, Stored(".weight_scale", _E4M3_BITS), (_NV,), global_scale=_SCALE_2)
_PACKED = Layout(
    "packed INT4",
    INT4,
    Stored(".weight_packed", _WORDS),
    _SCALE,
    (PER_CHANNEL, PER_TENSOR),
    schemes.of_groups,
    any_group=True,
    methods=("compressed-tensors",),
    relay=_bytes,
    zeros=Stored(".weight_zero_point", _WORDS, optional=True),
    shape=Stored(".weight_shape", _INDEX, optional=True),
    group_index=Stored(".weight_g_idx", _INDEX, optional=True),
)
_GPTQ = Layout(
    "4-bit GPTQ",
    INT4,
    Stored(".qweight", _WORDS),
    Stored(".scales", _FLOAT),
    (PER_CHANNEL,),
    schemes.of_gptq,
    any_group=True,
    methods=("gptq",),
    transposed=True,
    relay=_bytes,
    zeros=Stored(".qzeros", _WORDS),
    group_index=Stored(".g_idx", _INDEX, optional=True),
)
_like = dataclasses.replace

LAYOUTS = (
    # DeepSeek, Qwen and transformers, whose fused experts have a bare name.
    _FP8_BLOCKS,
    _FP8_BLOCKS.renamed(values="", scales="_scale_inv"),
    # DeepSeek V4, which declares blocks of 128 x 128 for its MXFP4 experts too.
    _like(_FP8_BLOCKS.renamed(scales=".scale"), blocks=(_SQUARE,)),
    _DEEPSEEK_FP4,
    _DEEPSEEK_FP4.renamed(scales=".weight_scale_inv"),
    # gpt-oss, as transformers and as OpenAI's own code name it.
    _GPT_OSS,
    _GPT_OSS.renamed(values=".blocks", scales=".scales"),
    # compressed-tensors, ModelOpt and Quark.
    _FP8,
    _like(_FP8, name="MXFP8", scales=Stored(".weight_scale", _U8), blocks=(_MX,)),
    _like(
        _FP8,
        name="INT8",
        encoding=INT8,
        values=Stored(".weight", _I8),
        blocks=(PER_CHANNEL, PER_TENSOR),
        any_group=True,
        methods=("compressed-tensors", "modelopt", "quark"),
    ),
    _MXFP4,
    # ModelOpt, and its fused experts of Llama 4 and gpt-oss.
    _NVFP4,
    _like(_NVFP4.renamed(values="", scales="_weight_scale", global_scale="_weight_scale_2"), transposed=True),
    _like(
        _FP8.renamed(values="", scales="_weight_scale"),
        blocks=(PER_TENSOR, PER_CHANNEL),
        schemes=schemes.undeclared,  # Its scales "by channel" are one for each expert.
        transposed=True,
    ),
    # compressed-tensors.
    _MXFP4.renamed(values=".weight_packed"),
    _like(_NVFP4.renamed(values=".weight_packed", global_scale=".weight_global_scale"), global_scale_divides=True),
    _PACKED,
    _like(_PACKED, name="packed INT8", encoding=INT8, relay=_bytes_minus_128),
    # GPTQ packs values along K, and AWQ along N.
    _GPTQ,
    _like(
        _GPTQ,
        name="4-bit AWQ",
        schemes=schemes.of_awq,
        methods=("awq",),
        relay=_awq_values,
        row_order=_AWQ_ORDER,
        group_index=None,
    ),
)
