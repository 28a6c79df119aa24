// The handler for NVIDIA GPUs. It launches one kernel on XLA's stream, and never allocates or waits, so XLA may
// capture it in a CUDA graph.
#include <cuda_runtime_api.h>

#include "call.h"
#include "layout.h"

namespace pallas_gemm {

// In kernels.cu.
cudaError_t launch(const Product&, const StripLayout&, cudaStream_t);
cudaError_t launch(const Product&, const Epilogue&, const TileLayout&, cudaStream_t);

namespace {

ffi::Error on_cuda(cudaStream_t stream, ffi::RemainingArgs arguments, ffi::Result<ffi::AnyBuffer> out,
                   FfiAttributes given) {
  return handle(arguments, *out, given, [&](const Call& call) {
    require(given.tile_m > 0 && given.tile_m <= kMaxTile && given.tile_k > 0 && given.tile_k <= kMaxTile &&
                given.warps > 0 && given.warps <= kMaxWarps,
            "got a config out of range");
    const Config config = {given.tile_m, given.tile_k, given.warps};
    const TileLayout tiles(call.product, call.epilogue, config);
    require(tiles.grid.cells <= INT32_MAX, "got a config that needs too many blocks");
    const auto strips = StripLayout::of(call.product, call.epilogue, config);
    const cudaError_t status =
        strips ? launch(call.product, *strips, stream) : launch(call.product, call.epilogue, tiles, stream);
    if (status == cudaSuccess) return ffi::Error::Success();
    return ffi::Error::Internal(std::string("pallas_gemm ffi: the launch failed: ") + cudaGetErrorString(status));
  });
}

}  // namespace
}  // namespace pallas_gemm

const char* pallas_gemm_fault() {
  int driver = 0;  // It stays 0 without a driver, where programs can still be compiled.
  cudaDriverGetVersion(&driver);
  const bool is_too_old = driver && driver / 1000 < CUDART_VERSION / 1000;
  return is_too_old ? "its CUDA is a major version newer than the driver" : nullptr;
}

XLA_FFI_DEFINE_HANDLER_SYMBOL(pallas_gemm_product, pallas_gemm::on_cuda,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::PlatformStream<cudaStream_t>>()
                                  .RemainingArgs()
                                  .Ret<xla::ffi::AnyBuffer>()
                                  .Attrs<pallas_gemm::FfiAttributes>(),
                              {xla::ffi::Traits::kCmdBufferCompatible});
