// Cuts a rectangle of the result into patches, one for each group and plane that it meets.
#pragma once

#include "access.cuh"

namespace pallas_gemm {

constexpr unsigned kWholeWarp = 0xFFFFFFFF;

PG_DEVICE int lane() { return threadIdx.x % 32; }

// Walks the runs of rows that share an expert. Every warp does so for itself, 32 groups at a time, so the block
// needs no table in memory. It treats the rows before the first offset as a skipped group -1.
class Segments {
 public:
  int expert, start, end;

  PG_DEVICE Segments(const Groups& groups, int entry, int first_row, int row_end)
      : expert(groups.experts == 1 ? 0 : entry), end(first_row), groups_(groups), row_end_(row_end) {
    next_group_ = (groups.offsets ? -1 : 0) + lane();
    if (groups.count) fetch();
  }

  PG_DEVICE bool advance() {
    start = end;
    if (start == row_end_) return false;
    end = row_end_;
    if (!groups_.count) return true;
    // The first offset past `start` is also the running maximum there, so offsets that fall need no repair.
    unsigned past;
    while (!(past = __ballot_sync(kWholeWarp, offset_ > start))) {
      if (next_group_ - lane() >= groups_.count) {
        expert = kSkipped;
        return true;
      }
      take_fetched();
    }
    const int owner = __ffs(past) - 1;
    end = lesser(__shfl_sync(kWholeWarp, offset_, owner), row_end_);
    expert = __shfl_sync(kWholeWarp, expert_, owner);
    return true;
  }

 private:
  const Groups& groups_;
  const int row_end_;
  int offset_ = 0, expert_ = kSkipped;  // Where this lane's group ends, and its expert.
  int next_group_, fetched_ = 0, fetched_expert_ = kSkipped;

  PG_DEVICE void fetch() {
    fetched_ = 0, fetched_expert_ = kSkipped;
    if (next_group_ >= groups_.count) return;
    fetched_ = groups_.offsets ? groups_.offsets[next_group_ + 1] : groups_.sizes[next_group_];
    if (next_group_ >= 0) fetched_expert_ = groups_.expert_of(next_group_);
  }

  PG_DEVICE void take_fetched() {
    const uint32_t before = __shfl_sync(kWholeWarp, offset_, 31);
    offset_ = fetched_, expert_ = fetched_expert_;
    next_group_ += 32;
    fetch();
    if (groups_.offsets) return;
    uint32_t total = lesser(offset_, groups_.size_cap);
    PG_UNROLLED(level, 5) {
      const uint32_t below = __shfl_up_sync(kWholeWarp, total, 1 << level);
      if (lane() >= 1 << level) total += below;
    }
    offset_ = static_cast<int>(before + total);
  }
};

// Calls `run` on each patch that has anything to write. The whole warp must come here, with the same arguments.
template <typename Work>
PG_DEVICE void each_patch(const Product& product, const Grid& grid, unsigned cell, Work run) {
  const unsigned row_tile = cell / grid.column_tiles;
  const int entry = row_tile / grid.row_tiles, first_row = row_tile % grid.row_tiles * grid.tile_m;
  const int first_column = cell % grid.column_tiles * grid.tile_n;
  Segments rows(product.groups, entry, first_row, lesser(first_row + grid.tile_m, product.m));
  while (rows.advance()) {
    if (rows.expert == kSkipped && !product.fill.data) continue;
    for (int plane = 0; plane < product.planes; ++plane) {
      const int column = greater(product.plane_bounds[plane], first_column);
      const int column_end = lesser(product.plane_bounds[plane + 1], first_column + grid.tile_n);
      if (column < column_end) run(Patch{entry, rows.expert, plane, rows.start, rows.end, column, column_end});
    }
  }
}

}  // namespace pallas_gemm
