workspace(name = "pallas_gemm")

load("//:bazel/python.bzl", "local_python")

local_python(name = "python")

register_toolchains("@python//:toolchain")
