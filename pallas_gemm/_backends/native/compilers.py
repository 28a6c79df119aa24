"""Finds the compilers for the CPU, NVIDIA GPUs and AMD GPUs, and writes their commands."""

import dataclasses
import importlib.util
import os
import pathlib
import shlex
import shutil

import jax

_BACKENDS = pathlib.Path(__file__).parents[1]
# A wheel holds the sources inside the package, and a checkout beside it.
SOURCES = _BACKENDS / "ffi/sources" if (_BACKENDS / "ffi/sources").is_dir() else _BACKENDS.parents[1] / "ffi"

HOST_FLAGS = ("-fPIC", "-fvisibility=hidden", "-O1")
_INSTALL_CXX = "install a C++17 compiler (`apt install g++`), or name one in CXX"
_INSTALL_NVCC = "install the CUDA toolkit or the extra `cuda`, or name an nvcc in CUDACXX"
_INSTALL_CLANG = (
    "install ROCm's (`apt install rocm-llvm`), or clang and lld 20 or later "
    "(`conda install -c conda-forge clang lld`), or name a clang in HIPCXX"
)


@dataclasses.dataclass(frozen=True)
class Build:
    """One run of a compiler, which makes one file."""

    file: str  # Its name, which is also the one that BUILD gives it.
    arch: str  # "cpu" for the C++ compiler, such as "sm_90" for nvcc, or such as "gfx942" for clang.
    sources: tuple[str, ...]  # Within SOURCES.
    flags: tuple[str, ...]  # All that changes the file and is not a path.


def for_cpu(file: str, source: str, *flags: str) -> Build:
    return Build(file, "cpu", (source,), ("-std=c++17", "-shared", *HOST_FLAGS, *flags))


def _host_compiler() -> list[str] | None:
    names = [os.path.expanduser(os.environ["CXX"])] if os.environ.get("CXX", "").strip() else ["c++", "g++", "clang++"]
    return next((words for words in map(shlex.split, names) if shutil.which(words[0])), None)


def _programs(variable: str, usual: list[str]) -> list[pathlib.Path]:
    names = [named] if (named := os.environ.get(variable)) else usual
    found = map(shutil.which, map(os.path.expanduser, names))
    return [pathlib.Path(path) for path in found if path]


def _nvcc_paths() -> list[pathlib.Path]:
    """The best comes first. Pip's is late, because its parts are separate packages whose versions may differ."""
    packages = importlib.util.find_spec("nvidia")
    from_pip = [f"{folder}/cu13" for folder in (packages and packages.submodule_search_locations) or ()]
    in_home = [f"{home}/bin/nvcc"] if (home := os.environ.get("CUDA_HOME")) else []
    usual = [*in_home, "nvcc", *(f"{root}/bin/nvcc" for root in (*from_pip, "/usr/local/cuda"))]
    return list(dict.fromkeys(path.resolve() for path in _programs("CUDACXX", usual)))


def _clang_paths() -> list[pathlib.Path]:
    """ROCm's comes first, because a system's own may be too old for the chip. Debian's names end in the version."""
    numbered = sorted(path.name for folder in os.get_exec_path() for path in pathlib.Path(folder).glob("clang-[1-9]?"))
    usual = [f"{os.environ.get('ROCM_PATH') or '/opt/rocm'}/llvm/bin/clang", "amdclang", "clang", *reversed(numbered)]
    return list({path.resolve(): path for path in _programs("HIPCXX", usual)}.values())


def advice(arch: str) -> str:
    if arch.startswith("gfx"):
        return f"it needs a clang that knows {arch}: {_INSTALL_CLANG}"
    return _INSTALL_CXX if arch == "cpu" else f"{_INSTALL_NVCC}; and {_INSTALL_CXX}"


def why_none(arch: str) -> str | None:
    if arch.startswith("gfx"):
        return None if _clang_paths() else f"it needs clang, and none was found: {_INSTALL_CLANG}"
    if _host_compiler() is None:
        return f"it needs a C++ compiler, and none was found: {_INSTALL_CXX}"
    if arch != "cpu" and not _nvcc_paths():
        return f"it needs nvcc, and none was found: {_INSTALL_NVCC}"
    return None


def commands(build: Build) -> list[list[str]]:
    """The commands to try in turn. Each lacks `-o`."""
    common = [*build.flags, "-isystem", jax.ffi.include_dir(), *(str(SOURCES / name) for name in build.sources)]
    if build.arch.startswith("gfx"):
        return [[str(clang), *common] for clang in _clang_paths()]
    host = _host_compiler()
    assert host is not None
    if build.arch == "cpu":
        return [[*host, *common]]
    if os.environ.get("CXX") and len(host) == 1:
        common.append(f"-ccbin={host[0]}")
    # Pip keeps the runtime in lib, and nvcc looks in lib64.
    return [[str(nvcc), *common, f"-L{nvcc.parents[1] / 'lib'}"] for nvcc in _nvcc_paths()]
