"""Runs the LLVM IR that Mosaic makes for the host, which has no branches, to learn how it launches its kernel."""

import math
import operator
import re
from typing import NamedTuple

from tests.emulator.machine import GlobalMemory, Unmodelled, require
from tests.emulator.tma import TensorMap

# A value follows its type, or a comma if both operands share one. Lengths of arrays are no values.
_VALUE = re.compile(r"(?<= )(%\d+|-?\d+\b(?! x)|undef|poison)")
_BYTES = {"i4": 1, "i8": 1, "i16": 2, "half": 2, "bfloat": 2, "i32": 4, "float": 4, "i64": 8, "ptr": 8}
_BINARY = {"add": operator.add, "mul": operator.mul, "sdiv": operator.floordiv, "udiv": operator.floordiv}
_ELEMENT_BITS = (4, 8, 16, 32, 64, 16, 32, 16, 2, 32, 64)  # By Mosaic's number for a type.
_ARGUMENT_TABLE = 2**60


class LaunchSpec(NamedTuple):
    blocks: int
    cluster_size: int
    threads: int
    shared_bytes: int
    parameters: list  # A pointer, or the tensor maps by their offsets.

    @property
    def tensor_maps(self):
        return next((each for each in self.parameters if isinstance(each, dict)), {})


def launch_spec(code):
    head, body = re.search(r"^define \S+ @(?!_mlir)(.*?)\n(.*?)\n\}", code, re.DOTALL | re.MULTILINE).groups()
    values = dict.fromkeys(re.findall(r"%\d+", head), _ARGUMENT_TABLE) | {"undef": {}, "poison": {}}
    memory = {_ARGUMENT_TABLE + 8 * index: GlobalMemory.pointer(index) for index in range(256)}
    tensor_maps = {}
    for number, line in enumerate(body.splitlines(), 1):
        target, name, rest = re.fullmatch(r"\s*(?:(%\d+) = )?(\w+)(.*?)(?:, align \d+)?", line).groups()
        args = [values[text] if text in values else int(text) for text in _VALUE.findall(rest)]
        if name == "alloca":
            values[target] = _ARGUMENT_TABLE + (number << 20)
        elif name == "load":
            values[target] = memory.get(args[0])  # Tensor maps are copied as a whole, and are kept apart here.
        elif name == "store":
            memory[args[1]] = args[0]
        elif name == "getelementptr":
            size = 8 if "{" in rest else _BYTES[re.search(r"(\w+),", rest)[1]]  # Fields only need places of their own.
            values[target] = args[0] + size * args[-1]
        elif name == "insertvalue":
            values[target] = args[0] | {tuple(args[2:]): args[1]}
        elif name == "extractvalue":
            values[target] = args[0][tuple(args[1:])]
        elif name in ("ptrtoint", "inttoptr"):
            values[target] = args[0]
        elif name in _BINARY:
            values[target] = _BINARY[name](*args)
        elif "@mosaic_gpu_init_tma_desc(" in rest:
            tensor_maps[args[0] % 2**20] = _tensor_map(memory, *args[1:])
        elif re.search(r"@mosaic_gpu_(build_kernel_spec|launch_kernel)\(", rest):
            grid, cluster, block, shared_bytes, table = args[1:4], args[4:7], args[7:10], args[10], args[13]
            require(max(*grid[1:], *cluster[1:], *block[1:]) == 1, "only launches along x are modelled")
            places = [memory[at] for at in range(table, table + 2048, 8) if at in memory]
            parameters = [memory.get(place) or tensor_maps for place in places]
            return LaunchSpec(grid[0], math.prod(cluster) or 1, block[0], shared_bytes, parameters)
        else:
            raise Unmodelled(f"the host's {line.strip()}")
    raise Unmodelled("host code that launches no kernel")


def _tensor_map(memory, base, element_type, rank, shape, strides, swizzle, box):
    bits = _ELEMENT_BITS[element_type]
    packing, itemsize = max(8 // bits, 1), max(bits // 8, 1)  # Two 4-bit values count as one byte.
    shape, strides, box = ([memory[at + 8 * axis] for axis in range(rank)] for at in (shape, strides, box))
    return TensorMap(
        base=base,
        itemsize=itemsize,
        shape=(*shape[:-1], shape[-1] // packing),
        strides=(*(stride // packing * itemsize for stride in strides[:-1]), itemsize),
        box=(*box[:-1], box[-1] // packing),
        swizzle=swizzle,
    )
