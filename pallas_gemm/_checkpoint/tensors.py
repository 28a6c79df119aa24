"""One safetensors file: where its tensors lie, and reading parts of them.

The safetensors library validates the file. The bytes are read here, because its NumPy interface has no
float8, cannot fill a buffer of ours, and maps the file by default, which counts each byte twice in memory.
"""

import dataclasses
import io
import json
import math
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from pallas_gemm._checkpoint.views import Advance, Box
from pallas_gemm._formats import E4M3, E8M0

DTYPES: dict[str, np.dtype] = {
    "F64": np.dtype(np.float64),
    "F32": np.dtype(np.float32),
    "F16": np.dtype(np.float16),
    "BF16": np.dtype(jnp.bfloat16),
    "F8_E4M3": E4M3,
    "F8_E5M2": np.dtype(jnp.float8_e5m2),
    "F8_E8M0": E8M0,
    "F8_E4M3FNUZ": np.dtype(jnp.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(jnp.float8_e5m2fnuz),
    "C64": np.dtype(np.complex64),
    "BOOL": np.dtype(np.bool),
    **{f"{kind}{8 * size}": np.dtype(f"{kind.lower()}{size}") for kind in "IU" for size in (1, 2, 4, 8)},
}
PICKLE_REFUSAL = "is a pickled checkpoint, which can run code when loaded. Convert it to safetensors"
_LENGTH_BYTES = 8  # A file starts with the length of its JSON header.
_BYTES_PER_READ = 2**26  # Keeps the progress bar moving.


@dataclasses.dataclass(frozen=True)
class Tensor:
    file: Path
    name: str
    dtype_code: str
    shape: tuple[int, ...]
    offset: int
    nbytes: int
    by_comfyui: bool  # Whether its file bears one of the marks of ComfyUI's quantizer.

    @property
    def dtype(self) -> np.dtype:
        return DTYPES[self.dtype_code]

    @property
    def summary(self) -> str:
        return f"{self.name!r} ({self.dtype_code}{list(self.shape)})"

    def __str__(self) -> str:
        return f"{self.summary} in {self.file}"

    def reshaped(self, *shape: int) -> "Tensor":
        return dataclasses.replace(self, shape=shape)

    def as_bytes(self) -> "Tensor":
        """Puts the bytes of each row on the last axis, or all on one axis if a row ends inside a byte."""
        row, rest = divmod(self.nbytes, math.prod(self.shape[:-1]) or 1)
        return dataclasses.replace(self, dtype_code="U8", shape=(self.nbytes,) if rest else (*self.shape[:-1], row))

    def read(self, box: Box, out: np.ndarray, advance: Advance) -> None:
        """Fills `out`, whose last axis must be contiguous, and reads no byte outside `box`."""
        whole_rows = len(box) >= 2 and len(box[-1]) == self.shape[-1] and out.strides[-2] == len(box[-1]) * out.itemsize
        outer_axes = max(len(box) - (2 if whole_rows else 1), 0)
        strides = [math.prod(self.shape[axis + 1 :]) * out.itemsize for axis in range(len(box))]
        corner = self.offset + sum(span.start * stride for span, stride in zip(box, strides, strict=True))
        with open(self.file, "rb", buffering=0) as file:
            for index in np.ndindex(out.shape[:outer_axes]):
                file.seek(corner + sum(step * stride for step, stride in zip(index, strides, strict=False)))
                self._fill(file, out[(*index, ...)].reshape(-1).view(np.uint8), advance)

    def _fill(self, file: io.FileIO, run: np.ndarray, advance: Advance) -> None:
        while run.size:
            count = file.readinto(run[:_BYTES_PER_READ].data)
            if not count:
                raise ValueError(f"{self.file} was truncated while {self.name!r} was being read")
            run = run[count:]
            advance(count)


def list_tensors(path: Path) -> dict[str, Tensor]:
    import safetensors

    with open(path, "rb") as file:
        start = file.read(64)
        header_bytes = int.from_bytes(start[:_LENGTH_BYTES], "little")
        try:
            with safetensors.safe_open(path, framework="numpy"):
                pass
        except safetensors.SafetensorError as error:
            refuse_lfs_pointer(path, start)
            raise ValueError(f"{path} {_fault(start, str(error))}") from None
        file.seek(_LENGTH_BYTES)
        header = json.loads(file.read(header_bytes))
    metadata = header.pop("__metadata__", None) or {}
    by_comfyui = "_quantization_metadata" in metadata or any(name.endswith(".comfy_quant") for name in header)
    data = _LENGTH_BYTES + header_bytes
    tensors = {}
    for name, entry in header.items():
        begin, end = entry["data_offsets"]
        tensors[name] = Tensor(path, name, entry["dtype"], tuple(entry["shape"]), data + begin, end - begin, by_comfyui)
    return tensors


def refuse_lfs_pointer(path: Path, content: bytes) -> None:
    if content.startswith(b"version https://git-lfs"):
        raise ValueError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder")


def _fault(start: bytes, complaint: str) -> str:
    """Says what a file that the library rejected really is, from its first bytes."""
    if len(start) <= _LENGTH_BYTES:
        return f"is truncated: it has {len(start)} bytes"
    if start[_LENGTH_BYTES:].startswith(b"{"):
        return f"is truncated or damaged ({complaint})"
    if start.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        return PICKLE_REFUSAL
    if start.startswith(b"GGUF"):
        return "is a GGUF file, not a safetensors file"
    return f"is not a safetensors file ({complaint})"
