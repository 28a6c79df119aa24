"""The kernels of the "hip" backend, under the names and with the flags of pallas_gemm/_backends/hip/builds.py."""

_MACROS = "TYPE OUT_TYPE TRANSPOSE_RHS BLOCK_M BLOCK_N BLOCK_K WARP_M WARP_N WARP_K A_WARPS B_WARPS CONSUMER_WARPS STAGES"
_DEFAULT_CONFIGS = ["128 128 32 64 64 32 2 2 4 3", "64 64 64 32 32 32 2 2 4 3"]

_NVCC = "nvcc -std=c++17 -x cu -cubin -arch=%s"
_CLANG = ("clang -std=c++17 -x hip --offload-device-only --no-gpu-bundle-output -mcode-object-version=5 -O3 " +
          "-nogpuinc -nogpulib -nostdlibinc -ffreestanding --offload-arch=%s")

def hip_kernels(name, srcs, chip):
    """Compiles the default configs for one chip, in every type and layout."""
    compiler, suffix = (_NVCC, "cubin") if chip.startswith("sm_") else (_CLANG, "hsaco")
    variants = [
        [operands, result, transpose_rhs] + config.split(" ")
        for operands in ["kBfloat16", "kFloat16"]
        for result in ["kBfloat16", "kFloat16", "kFloat32"]
        for transpose_rhs in ["0", "1"]
        for config in _DEFAULT_CONFIGS
    ]
    files = []
    for values in variants:
        stem = "_".join(["hip", chip] + values)
        defines = ["-DPG_%s=%s" % pair for pair in zip(_MACROS.split(" "), values)]
        files.append("ffi/%s.%s" % (stem, suffix))
        native.genrule(
            name = stem,
            srcs = srcs,
            outs = files[-1:],
            cmd = " ".join([compiler % chip] + defines + ["ffi/hip/kernel.cc -o $@"]),
            tags = ["manual"],
        )
    native.filegroup(name = name, srcs = files, tags = ["manual"])
