"""The commands that build the library, for the CPU or for one NVIDIA architecture."""

import importlib.util
import os
import pathlib
import shlex
import shutil

import jax

_HERE = pathlib.Path(__file__).parent
# A wheel holds the sources inside the package, and a checkout beside it.
SOURCES = _HERE / "sources" if (_HERE / "sources").is_dir() else _HERE.parents[2] / "ffi"

_HOST_FLAGS = ("-fPIC", "-fvisibility=hidden", "-O1")
_INSTALL_CXX = "install a C++17 compiler (`apt install g++`), or name one in CXX"
_INSTALL_NVCC = "install the CUDA toolkit or the extra `cuda`, or name an nvcc in CUDACXX"


def _host_compiler() -> list[str] | None:
    names = [os.path.expanduser(os.environ["CXX"])] if os.environ.get("CXX", "").strip() else ["c++", "g++", "clang++"]
    return next((words for words in map(shlex.split, names) if shutil.which(words[0])), None)


def _nvcc_paths() -> list[pathlib.Path]:
    """The best comes first. Pip's is late, because its parts are separate packages whose versions may differ."""
    if named := os.environ.get("CUDACXX"):
        names = [named]
    else:
        packages = importlib.util.find_spec("nvidia")
        from_pip = [f"{folder}/cu13" for folder in (packages and packages.submodule_search_locations) or ()]
        in_home = [f"{home}/bin/nvcc"] if (home := os.environ.get("CUDA_HOME")) else []
        names = [*in_home, "nvcc", *(f"{root}/bin/nvcc" for root in (*from_pip, "/usr/local/cuda"))]
    found = map(shutil.which, map(os.path.expanduser, names))
    return list(dict.fromkeys(pathlib.Path(path).resolve() for path in found if path))


def advice(arch: str) -> str:
    return _INSTALL_CXX if arch == "cpu" else f"{_INSTALL_NVCC}; and {_INSTALL_CXX}"


def why_none(arch: str) -> str | None:
    if _host_compiler() is None:
        return f"it needs a C++ compiler, and none was found: {_INSTALL_CXX}"
    if arch != "cpu" and not _nvcc_paths():
        return f"it needs nvcc, and none was found: {_INSTALL_NVCC}"
    return None


def flags(arch: str) -> list[str]:
    """All that changes the library and is not a path."""
    if arch == "cpu":
        return ["-std=c++17", "-shared", *_HOST_FLAGS]
    virtual = arch.replace("sm_", "compute_")
    return ["-std=c++17", "-shared", f"-Xcompiler={','.join(_HOST_FLAGS)}", f"-gencode=arch={virtual},code={arch}"]


def commands(arch: str) -> list[list[str]]:
    """The commands to try in turn. Each lacks `-o`."""
    host = _host_compiler()
    assert host is not None
    common = [*flags(arch), "-isystem", jax.ffi.include_dir()]
    if arch == "cpu":
        return [[*host, *common, str(SOURCES / "cpu_handler.cc")]]
    common += [str(SOURCES / "cuda_handler.cc"), str(SOURCES / "kernels.cu")]
    if os.environ.get("CXX") and len(host) == 1:
        common.append(f"-ccbin={host[0]}")
    # Pip keeps the runtime in lib, and nvcc looks in lib64.
    return [[str(nvcc), *common, f"-L{nvcc.parents[1] / 'lib'}"] for nvcc in _nvcc_paths()]
