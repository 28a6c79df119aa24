// Runs the CUDA kernel's own source on a CPU, with a coroutine for each thread. A thread runs until it meets a
// barrier, so a missing one gives wrong numbers. Shared memory starts as NaN, and a misaligned access traps.
#include <ucontext.h>

#include <functional>
#include <vector>

#include "call.h"

#define __device__
#define __forceinline__ inline

struct alignas(16) uint4 { uint32_t x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
static thread_local struct { unsigned x; } threadIdx, blockIdx;

namespace {

struct Barrier {
  int arrived = 0, round = 0;
};

struct RunningBlock {
  int threads;
  std::function<void()> body;
  ucontext_t scheduler, contexts[256];
  Barrier whole, of_warp[8];
  uint32_t shown[256];
  bool done[256];
};
thread_local RunningBlock* block;

void wait_at(Barrier& barrier, int count) {
  const int round = barrier.round;
  if (++barrier.arrived == count) barrier = {0, round + 1};
  while (barrier.round == round) swapcontext(&block->contexts[threadIdx.x], &block->scheduler);
}

// Each lane shows a value, and gets `pick(the warp's values)`.
template <typename Pick>
uint32_t exchange(uint32_t value, Pick pick) {
  block->shown[threadIdx.x] = value;
  wait_at(block->of_warp[threadIdx.x / 32], 32);
  const uint32_t result = pick(block->shown + threadIdx.x / 32 * 32);
  wait_at(block->of_warp[threadIdx.x / 32], 32);
  return result;
}

void __syncthreads() { wait_at(block->whole, block->threads); }
void __syncwarp() { wait_at(block->of_warp[threadIdx.x / 32], 32); }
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

void run_block() {
  constexpr int kStackBytes = 1 << 15;
  static thread_local std::vector<char> stacks(256 * kStackBytes);
  for (int thread = 0; thread < block->threads; ++thread) {
    ucontext_t& context = block->contexts[thread];
    getcontext(&context);
    context.uc_stack = {.ss_sp = &stacks[thread * kStackBytes], .ss_size = kStackBytes};
    context.uc_link = &block->scheduler;
    makecontext(&context, [] { block->body(), block->done[threadIdx.x] = true; }, 0);
    block->done[thread] = false;
  }
  while (std::count(block->done, block->done + block->threads, false)) {
    for (int thread = 0; thread < block->threads; ++thread) {
      threadIdx.x = thread;
      if (!block->done[thread]) swapcontext(&block->scheduler, &block->contexts[thread]);
    }
  }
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
  const auto running = std::make_unique<RunningBlock>();
  block = running.get();
  block->threads = threads;
  block->body = [&] { kernel(shared.data()); };
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    shared.assign(shared_words / 4, {NAN, NAN, NAN, NAN});
    run_block();
  }
}

static ffi::Error emulate(ffi::RemainingArgs arguments, ffi::Result<ffi::AnyBuffer> out, Attributes given) {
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
    xla::ffi::Ffi::Bind().RemainingArgs().Ret<xla::ffi::AnyBuffer>().Attrs<pallas_gemm::Attributes>());
