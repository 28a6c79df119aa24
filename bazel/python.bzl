"""The Python on PATH as a toolchain, with the XLA headers of its jaxlib."""

_QUESTION = "import jax, sys; print(sys.executable); print(jax.ffi.include_dir())"

_BUILD = """
load("@bazel_tools//tools/python:toolchain.bzl", "py_runtime_pair")

package(default_visibility = ["//visibility:public"])

filegroup(name = "xla_ffi_headers", srcs = glob(["include/xla/ffi/**/*.h"]))
cc_library(name = "xla_ffi", hdrs = [":xla_ffi_headers"], includes = ["include"])

py_runtime(name = "runtime", interpreter_path = "%s", python_version = "PY3")
py_runtime_pair(name = "runtimes", py3_runtime = ":runtime")
toolchain(name = "toolchain", toolchain = ":runtimes", toolchain_type = "@bazel_tools//tools/python:toolchain_type")
"""

def _local_python(repository):
    answer = repository.execute(["python3", "-c", _QUESTION])
    if answer.return_code:
        fail("python3 cannot import jax. Start Bazel with `uv run`, or from an environment that has it.\n" + answer.stderr)
    interpreter, headers = answer.stdout.splitlines()[-2:]
    repository.symlink(headers, "include")
    repository.file("BUILD", _BUILD % interpreter)

local_python = repository_rule(_local_python, environ = ["PATH"], local = True)
