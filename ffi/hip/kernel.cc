// The kernel. Warps are consumers, producers of A (`x`) and producers of B (`w`), in that order.
#include "consumer.h"
#include "producer.h"

namespace pallas_gemm::hip {

constexpr int kThreads = (kConsumerWarps + kAWarps + kBWarps) * kLanes;

PG_DEVICE void run_block(const Arguments& given, Rings& rings) {
  const int own = warp();
  if (own == 0) rings.a.reset(), rings.b.reset();
  sync_block();
  if (own < kConsumerWarps) {
    Consumer consumer(given, rings, own);
    each_tile(given, [&](Tile tile) { consumer.run_tile(tile); });
  } else if (own < kConsumerWarps + kAWarps) {
    Producer<decltype(rings.a), true> producer(given.x, given.k, rings.a, own - kConsumerWarps);
    each_tile(given, [&](Tile tile) { producer.copy_tile(tile.entry, tile.row); });
  } else {
    Producer<decltype(rings.b), kTransposeRhs> producer(given.w, given.k, rings.b, own - kConsumerWarps - kAWarps);
    each_tile(given, [&](Tile tile) { producer.copy_tile(tile.entry, tile.column); });
  }
}

PG_KERNEL(pallas_gemm_hip, kThreads, Rings, run_block)

}  // namespace pallas_gemm::hip
