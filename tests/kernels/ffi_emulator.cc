// Runs the CUDA kernel's own source on a CPU, with a coroutine for each thread. Warps run far ahead of one
// another, so a missing barrier gives wrong numbers. Shared memory starts as NaN, and a misaligned access traps.
#include <functional>
#include <vector>

#include "call.h"
#include "coroutines.h"

struct alignas(16) uint4 { uint32_t x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
static thread_local struct { unsigned x; } blockIdx;
#define threadIdx (ThreadIndex{static_cast<unsigned>(Block::running().thread())})

namespace {

using pallas_gemm::Block;

struct ThreadIndex {
  unsigned x;
};

// Each lane shows a value, and gets `pick(the warp's values)`.
template <typename Pick>
uint32_t exchange(uint32_t value, Pick pick) {
  static thread_local uint32_t shown[Block::kMaxThreads];
  shown[threadIdx.x] = value;
  Block::running().sync_warp();
  const uint32_t result = pick(shown + threadIdx.x / 32 * 32);
  Block::running().sync_warp();
  return result;
}

void __syncthreads() { Block::running().sync_block(); }
void __syncwarp() { Block::running().sync_warp(); }
int __ffs(unsigned bits) { return __builtin_ffs(bits); }

int __shfl_sync(unsigned, int value, int lane) {
  return exchange(value, [&](const uint32_t* lanes) { return lanes[lane]; });
}

uint32_t __shfl_up_sync(unsigned mask, uint32_t value, int distance) {
  const int lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane < distance ? lane : lane - distance);
}

unsigned __ballot_sync(unsigned, bool vote) {
  return exchange(vote, [](const uint32_t* lanes) {
    uint32_t votes = 0;
    for (int lane = 0; lane < 32; ++lane) votes |= lanes[lane] << lane;
    return votes;
  });
}

}  // namespace

#include "strip.cuh"
#include "tile.cuh"

static int strip_launches = 0;
PG_EXPORT int count_strip_launches() { return strip_launches; }

namespace pallas_gemm {

static void run_grid(int64_t blocks, int threads, int shared_words, std::function<void(float4*)> kernel) {
  require(shared_words <= kSharedWords, "the launch would fail: too much shared memory");
  std::vector<float4> shared;
  Block block(threads, 32);
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    shared.assign(shared_words / 4, {NAN, NAN, NAN, NAN});
    require(block.run([&] { kernel(shared.data()); }), "the threads of a block wait for one another");
  }
}

static ffi::Error emulate(ffi::RemainingArgs arguments, ffi::Result<ffi::AnyBuffer> out, FfiAttributes given) {
  return handle(arguments, *out, given, [&](const Call& call) {
    const Config config = {given.tile_m, given.tile_k, given.warps};
    if (const auto strips = StripLayout::of(call.product, call.epilogue, config)) {
      with_strip_kernel(call.product, [&](auto kernel) {
        run_grid(strips->blocks, 32 * strips->warps, strips->shared_words,
                 [&](float4* shared) { kernel.run(call.product, *strips, shared); });
      });
      ++strip_launches;
    } else {
      const TileLayout tiles(call.product, call.epilogue, config);
      run_grid(tiles.grid.cells, tiles.threads, tiles.shared_words, [&](float4* shared) {
        Tile(call.product, call.epilogue, tiles, reinterpret_cast<float*>(shared)).run();
      });
    }
    return ffi::Error::Success();
  });
}

}  // namespace pallas_gemm

const char* pallas_gemm_fault() { return nullptr; }

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    pallas_gemm_product, pallas_gemm::emulate,
    xla::ffi::Ffi::Bind().RemainingArgs().Ret<xla::ffi::AnyBuffer>().Attrs<pallas_gemm::FfiAttributes>());
