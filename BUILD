# Builds against the Python on PATH, which must have the project's dependencies. See docs/ffi.md.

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

filegroup(
    name = "ffi_sources",
    srcs = glob(["ffi/*"]),
)

py_library(
    name = "pallas_gemm",
    srcs = glob(["pallas_gemm/**/*.py"]),
    data = [":ffi/cpu.so", ":ffi_sources"] + select(dict(
        [(":" + arch, [":ffi_" + arch]) for arch in ARCHITECTURES] + [("//conditions:default", [])],
    )),
    imports = ["."],
    visibility = ["//visibility:public"],
)

py_library(
    name = "test_support",
    testonly = True,
    srcs = glob(["benchmarks/*.py", "tests/**/*.py"]),
    data = ["README.md", "pyproject.toml"] + glob(["docs/*.md", "tests/**/*.cc", "tests/*.txt", "tests/released/*.json", "tests/released/*.zip"]),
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
