// The kernels and their launches. XLA's headers stay out of this file, because nvcc is slow to read them.
#include <cuda_runtime.h>

#include "strip.cuh"
#include "tile.cuh"

namespace pallas_gemm {

template <typename Kernel>
__global__ void __launch_bounds__(32 * kMaxWarps, 2)
    strip_kernel(const __grid_constant__ StripLayout layout, const __grid_constant__ Product product) {
  extern __shared__ float4 shared[];
  Kernel::run(product, layout, shared);
}

__global__ void __launch_bounds__(32 * kMaxWarps, 2)
    tile_kernel(const __grid_constant__ TileLayout layout, const __grid_constant__ Product product,
                const __grid_constant__ Epilogue epilogue) {
  extern __shared__ float4 shared[];
  Tile(product, epilogue, layout, reinterpret_cast<float*>(shared)).run();
}

cudaError_t launch(const Product& product, const StripLayout& layout, cudaStream_t stream) {
  with_strip_kernel(product, [&](auto kernel) {
    const unsigned threads = 32 * layout.warps, bytes = 4 * layout.shared_words;
    strip_kernel<decltype(kernel)><<<layout.blocks, threads, bytes, stream>>>(layout, product);
  });
  return cudaGetLastError();
}

cudaError_t launch(const Product& product, const Epilogue& epilogue, const TileLayout& layout, cudaStream_t stream) {
  const unsigned blocks = layout.grid.cells, bytes = 4 * layout.shared_words;
  tile_kernel<<<blocks, layout.threads, bytes, stream>>>(layout, product, epilogue);
  return cudaGetLastError();
}

}  // namespace pallas_gemm
