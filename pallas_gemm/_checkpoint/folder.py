"""A checkpoint as a whole: which file has which tensor, and what its config declares."""

import bisect
import difflib
import functools
import json
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from pallas_gemm._checkpoint.tensors import PICKLE_REFUSAL, Tensor, list_tensors, refuse_lfs_pointer

_PICKLE_SUFFIXES = (".bin", ".ckpt", ".pickle", ".pkl", ".pt", ".pth")
_SHARD = re.compile(r"(?P<stem>.*?)(?P<number>\d+)(?P<rest>[-_]of[-_](?P<count>\d+).*\.safetensors)")
_EXPERT_COUNT = re.compile(r"((moe|num|n|local|routed|primary)_)+experts")
_NAMES_COMPARED = 200  # difflib would take minutes over the 10^5 names of a large model.


class Checkpoint:
    """A safetensors file or a model folder. With an index, only the files that are needed are opened."""

    def __init__(self, path: Any) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"path: got {type(path).__name__}, expected a string or a path")
        # Links stay unresolved: those of a Hugging Face cache lead out of the folder, to files without names.
        self.path = Path(os.path.expanduser(path))
        if not (self.path.is_dir() or self.path.is_file()):
            raise FileNotFoundError(f"path: got {self.path}, expected an existing safetensors file or model folder")
        self.config_file = (self.path if self.path.is_dir() else self.path.parent) / "config.json"
        self.tensors_in = functools.cache(list_tensors)
        self.json_file = functools.cache(self._json_file)
        self._index = _find_index(self.path) if self.path.is_dir() else None
        self._files = _read_index(self._index) if self._index else {}
        self._gap: Exception | None = None  # Why there may be tensors whose names are not known here.
        if self._index and (rival := self._newer_than_index(self._index)):
            self._index, self._files, files = None, {}, [rival]
        elif self._index:
            files = []
        elif self.path.is_dir():
            files = _find_files(self.path)
            if absent := next(_absent_shards(files), None):
                self._gap = FileNotFoundError(f"{absent} is missing, though it is a shard of this checkpoint")
        else:
            files = [self.path]
            if any(_absent_shards(files)):
                self._gap = ValueError(f"{self.path} is one shard of several: pass its folder")
        for file in filter(Path.is_file, files):
            for name in self.tensors_in(file):
                self._files.setdefault(name, []).append(file)
        self._names = sorted(self._files)

    def _newer_than_index(self, index: Path) -> Path | None:
        """Saving a model as one file can leave the index of an earlier save behind, and the other way round."""
        single = index.with_name(index.name.removesuffix(".index.json"))
        shards = {file for [file] in self._files.values()}
        if single in shards or not single.is_file():
            return None
        saved = [shard.stat().st_mtime_ns for shard in shards if shard.is_file()]
        is_newer = single.stat().st_mtime_ns >= max(saved, default=0)
        if is_newer and saved and self._files.keys().isdisjoint(self.tensors_in(single)):
            return None  # It is no other save, but holds tensors of its own.
        stale, read = (index, single) if is_newer else (single, index)
        warnings.warn(f"{stale} looks stale, so {read.name} is read instead. Delete one of the two", stacklevel=4)
        return single if is_newer else None

    def require_every_shard(self, doubt: str) -> None:
        """Guards a conclusion that rests on a tensor's absence."""
        if self._gap:
            raise type(self._gap)(f"{self._gap}. Without all shards, {doubt}")

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise self.missing(name)
        file, *others = self._files[name]
        if others:
            raise ValueError(f"{name!r} is in both {file} and {others[0]}, and no index says which to read")
        if not file.is_file():
            raise FileNotFoundError(f"{file} is missing: {self._index} names it as the shard that holds {name!r}")
        if name not in self.tensors_in(file):
            raise ValueError(f"{file} has no tensor {name!r}, though {self._index} says that it does")
        return self.tensors_in(file)[name]

    def suffixes(self, prefix: str) -> list[str]:
        """What follows `prefix` in each name that starts with it."""
        start = bisect.bisect_left(self._names, prefix)
        stop = bisect.bisect_right(self._names, prefix, lo=start, key=lambda name: name[: len(prefix)])
        return [name[len(prefix) :] for name in self._names[start:stop]]

    def is_readable(self, name: str) -> bool:
        """An index also names the tensors of shards that are absent."""
        return name in self and self._files[name][0].is_file()

    def missing(self, name: str) -> ValueError:
        words = set(name.split("."))
        alike = sorted(self._names, key=lambda other: len(words.symmetric_difference(other.split("."))))
        nearest = difflib.get_close_matches(name, alike[:_NAMES_COMPARED], n=5, cutoff=0)
        hint = f"The nearest names are {', '.join(map(repr, nearest))}" if nearest else "It is empty"
        self.require_every_shard(f"there is no tensor for {name!r}. {hint}")
        return ValueError(f"{self.path} has no tensor for {name!r}. {hint}")

    def _json_file(self, name: str) -> dict[str, Any]:
        """Reads a file that lies beside the tensors. The result is empty if there is none."""
        file = self.config_file.with_name(name)
        return _read_json(file) if os.path.lexists(file) else {}

    def config_values(self, key: str) -> list[Any]:
        return [section[key] for section in self._config_sections if key in section]

    @functools.cached_property
    def _config_sections(self) -> list[dict[str, Any]]:
        """The config, then the objects nested in it. Models of several parts keep a config for each."""
        sections = [self.json_file(self.config_file.name)]
        for section in sections:
            sections += [value for value in section.values() if isinstance(value, dict)]
        return sections

    @functools.cached_property
    def quantization_configs(self) -> list[dict[str, Any]]:
        """Each part of a model may have its own."""
        sections = self._config_sections
        found = (each.get(key) for each in sections for key in ("quantization_config", "compression_config"))
        return [config for config in found if isinstance(config, dict)]

    @property
    def quantization_config(self) -> dict[str, Any]:
        return next(iter(self.quantization_configs), {})

    @property
    def file_that_declares_quantization(self) -> Path | None:
        of_modelopt = self.config_file.with_name("hf_quant_config.json")
        return self.config_file if self.quantization_config else of_modelopt if of_modelopt.exists() else None

    @property
    def expert_counts(self) -> set[int]:
        """A config may have one for each part of the model, or for each layer."""
        items = (item for section in self._config_sections for item in section.items())
        values = (value for key, value in items if _EXPERT_COUNT.fullmatch(key))
        counts = (count for value in values for count in (value if isinstance(value, list) else [value]))
        return {count for count in counts if isinstance(count, int) and count > 1}  # Dense layers say 0 or 1.


def _visible(folder: Path, pattern: str) -> list[Path]:
    return sorted(file for file in folder.glob(pattern) if not file.name.startswith("."))


def _find_index(folder: Path) -> Path | None:
    indexes = _visible(folder, "*.safetensors.index.json")
    if (usual := folder / "model.safetensors.index.json") in indexes:
        return usual
    if len(indexes) > 1:
        raise ValueError(f"{folder} has several indexes, {indexes[0].name} and {indexes[1].name}, expected one")
    return indexes[0] if indexes else None


def _find_files(folder: Path) -> list[Path]:
    files = _visible(folder, "*.safetensors")
    if not files:
        for file in _visible(folder, "*"):
            if file.suffix in _PICKLE_SUFFIXES:
                raise ValueError(f"{folder} has no safetensors file, and {file.name} {PICKLE_REFUSAL}")
        below = _visible(folder, "*/*.safetensors") or _visible(folder, "snapshots/*/*.safetensors")
        hint = f", but {below[0].parent} has: pass that folder" if below else ""
        raise FileNotFoundError(f"{folder} has no safetensors file{hint}")
    return files


def _absent_shards(files: list[Path]) -> Iterator[Path]:
    """Broken links among the files, and the others that names like `model-2-of-3` promise."""
    yield from (file for file in files if not file.is_file())
    series: dict[tuple[str, str], dict[int, re.Match[str]]] = {}
    for match in filter(None, (_SHARD.fullmatch(file.name) for file in files)):
        series.setdefault((match["stem"], match["rest"]), {})[int(match["number"])] = match
    for (stem, rest), present in series.items():
        lowest = present[min(present)]
        first = 0 if 0 in present else 1  # Some writers count from 0.
        for number in range(first, first + int(lowest["count"])):
            if number not in present:
                yield files[0].with_name(f"{stem}{number:0{len(lowest['number'])}}{rest}")


def _read_index(index: Path) -> dict[str, list[Path]]:
    weight_map = _read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(shard, str) for shard in weight_map.values()):
        raise ValueError(f"{index} has no 'weight_map' from tensor names to file names")
    files = {}
    for shard in dict.fromkeys(weight_map.values()):
        relative = PureWindowsPath(shard)  # Knows both separators, and drives.
        if relative.anchor or ".." in relative.parts:
            raise ValueError(f"{index} points outside its folder, to {shard!r}")
        if relative.suffix in _PICKLE_SUFFIXES:
            raise ValueError(f"{index} points to {shard!r}, which {PICKLE_REFUSAL}")
        files[shard] = [index.parent / shard]
    return {name: files[shard] for name, shard in weight_map.items()}


def _read_json(file: Path) -> dict[str, Any]:
    content = file.read_bytes()
    refuse_lfs_pointer(file, content)
    try:
        parsed = json.loads(content)  # From bytes, it skips a byte-order mark.
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON ({error})") from None
    if not isinstance(parsed, dict):
        raise ValueError(f"{file} holds a JSON {type(parsed).__name__}, expected an object")
    return parsed
