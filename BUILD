# Builds against the Python on PATH, which must have the project's dependencies. See docs/ffi.md.

load("//:bazel/hip.bzl", "hip_kernels")

ARCHITECTURES = ["sm_80", "sm_90", "sm_100"]

# The package loads ffi/<architecture>.so where it finds one, and then compiles nothing.
cc_binary(
    name = "ffi/cpu.so",
    srcs = ["ffi/cpu_handler.cc"] + glob(["ffi/*.h"]),
    copts = [
        "-std=c++17",
        "-fvisibility=hidden",
    ],
    linkshared = True,
    deps = ["@python//:xla_ffi"],
)

# These need nvcc, so they are built only by name, or with --define=cuda=<architecture>.
[genrule(
    name = "ffi_" + arch,
    srcs = [":ffi_sources", "@python//:xla_ffi_headers"],
    outs = ["ffi/%s.so" % arch],
    cmd = "nvcc -std=c++17 -shared -Xcompiler=-fPIC,-fvisibility=hidden,-O1 -arch=%s " % arch +
          "-isystem external/python/include ffi/cuda_handler.cc ffi/kernels.cu -o $@",
    tags = ["manual"],
) for arch in ARCHITECTURES]

[config_setting(
    name = arch,
    define_values = {"cuda": arch},
) for arch in ARCHITECTURES]

# The "hip" backend is a handler for each platform, and a kernel for each chip, type, layout and config. With
# --define=hip=<chip>, the package gets those of the default configs. They need the clang or the nvcc on PATH.
HIP_CHIPS = {"gfx942": "rocm", "gfx950": "rocm", "sm_90": "cuda"}

[cc_binary(
    name = "ffi/hip_%s.so" % platform,
    srcs = ["ffi/hip/handler.cc"] + glob(["ffi/**/*.h"]),
    copts = [
        "-std=c++17",
        "-fvisibility=hidden",
        "-DPG_" + platform.upper(),
    ],
    linkshared = True,
    deps = ["@python//:xla_ffi"],
) for platform in ["rocm", "cuda"]]

[hip_kernels(
    name = "hip_kernels_" + chip,
    srcs = [":ffi_sources"],
    chip = chip,
) for chip in HIP_CHIPS]

[config_setting(
    name = "hip_" + chip,
    define_values = {"hip": chip},
) for chip in HIP_CHIPS]

filegroup(
    name = "ffi_sources",
    srcs = glob(["ffi/**"]),
)

py_library(
    name = "pallas_gemm",
    srcs = glob(["pallas_gemm/**/*.py"]),
    data = [":ffi/cpu.so", ":ffi_sources"] + select(dict(
        [(":" + arch, [":ffi_" + arch]) for arch in ARCHITECTURES] + [("//conditions:default", [])],
    )) + select(dict(
        [(":hip_" + chip, [":hip_kernels_" + chip, ":ffi/hip_%s.so" % HIP_CHIPS[chip]]) for chip in HIP_CHIPS] +
        [("//conditions:default", [])],
    )),
    imports = ["."],
    visibility = ["//visibility:public"],
)

py_library(
    name = "test_support",
    testonly = True,
    srcs = glob(["benchmarks/*.py", "tests/**/*.py"]),
    data = ["README.md", "bazel/hip.bzl", "benchmarks/results.json", "pyproject.toml"] +
           glob(["docs/*.md", "docs/*.svg"]) +
           glob(["tests/**/*.cc", "tests/*.txt", "tests/released/*.json", "tests/released/*.zip"]),
    deps = [":pallas_gemm"],
)

# One for each file: //:kernels/test_ffi runs tests/kernels/test_ffi.py.
[py_test(
    name = path[len("tests/"):-len(".py")],
    size = "large",
    srcs = ["bazel/run_pytest.py"],
    args = [path, "--numprocesses=0"],
    legacy_create_init = False,
    main = "bazel/run_pytest.py",
    deps = [":test_support"],
) for path in glob(["tests/**/test_*.py"])]
