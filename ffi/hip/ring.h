// The ring of one operand in LDS, and the counters through which its producers and the consumers meet.
#pragma once

#include "tiles.h"

namespace pallas_gemm::hip {

constexpr int kVectorsPerLine = kBlockK / 8;

// Where a warp is in a ring. Each warp keeps its own, from one tile to the next.
struct Cursor {
  uint32_t slot = 0, lap = 0;

  PG_DEVICE void advance() {
    if (++slot == kStages) slot = 0, ++lap;
  }
};

// gfx942 and gfx950 have no barrier for a part of a block. So each slot counts the warps that have ever filled it
// and emptied it. No warp can count for the next lap until all have for this one, so the sums are not ambiguous.
template <int kLineCount, int kProducerCount>
class Ring {
 public:
  static constexpr int kLines = kLineCount, kProducers = kProducerCount;

  PG_DEVICE void reset() {
    if (lane() < kStages) filled_[lane()] = emptied_[lane()] = 0;
  }

  PG_DEVICE void wait_until_empty(Cursor at) { wait(&emptied_[at.slot], at.lap * kConsumerWarps); }
  PG_DEVICE void mark_full(Cursor at) { arrive(&filled_[at.slot]); }
  PG_DEVICE void wait_until_full(Cursor at) { wait(&filled_[at.slot], (at.lap + 1) * kProducers); }
  PG_DEVICE void mark_empty(Cursor at) { arrive(&emptied_[at.slot]); }

  // Terms `8 * place` to `8 * place + 7` of a line. A slot is planes of 32 terms, in which a line is four vectors.
  // The swizzle spreads over the banks both a fragment and the vectors that neighbouring producers write.
  PG_DEVICE Vector& vector(Cursor at, uint32_t line, uint32_t place) {
    const uint32_t plane = place / 4, swizzle = (line / 2 ^ line / 16) % 4 | plane % 2 * 4;
    return slots_[at.slot][plane * kLines * 4 + ((line * 4 + place % 4) ^ swizzle)];
  }

 private:
  Vector slots_[kStages][kLines * kVectorsPerLine];
  uint32_t filled_[kStages], emptied_[kStages];

  static PG_DEVICE void wait(uint32_t* counter, uint32_t target) {
    while (!has_reached(peek(counter), target)) pause(counter);
    sync_warp();
  }

  static PG_DEVICE void arrive(uint32_t* counter) {
    sync_warp();  // One lane counts for all.
    if (lane() == 0) count_up(counter);
  }
};

struct Rings {
  Ring<kBlockM, kAWarps> a;
  Ring<kBlockN, kBWarps> b;
};

}  // namespace pallas_gemm::hip
