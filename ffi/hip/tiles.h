// The types and the config, which the build gives as macros, and the order in which a block takes its tiles.
#pragma once

#include "chip.h"

namespace pallas_gemm::hip {

constexpr Type kType = Type::PG_TYPE, kOutType = Type::PG_OUT_TYPE;
constexpr bool kTransposeRhs = PG_TRANSPOSE_RHS;

// These are the fields of HipConfig. pallas_gemm/_backends/hip/limits.py checks them.
constexpr int kBlockM = PG_BLOCK_M, kBlockN = PG_BLOCK_N, kBlockK = PG_BLOCK_K;
constexpr int kWarpM = PG_WARP_M, kWarpN = PG_WARP_N, kWarpK = PG_WARP_K;
constexpr int kAWarps = PG_A_WARPS, kBWarps = PG_B_WARPS, kConsumerWarps = PG_CONSUMER_WARPS, kStages = PG_STAGES;

constexpr uint32_t kPanelTiles = 8;  // Tiles are taken down a panel of so many rows of them, for the L2 cache.

struct Tile {
  int entry, row, column;
};

// Every role walks the same tiles, so the producers fill the rings for the next while the consumers store this one.
template <typename Work>
PG_DEVICE void each_tile(const Arguments& given, Work run) {
  // Blocks go to the chiplets in turn, and each has its own L2 cache. This gives neighbouring tiles to one chiplet.
  const uint32_t chiplet = block() % kChiplets;
  const uint32_t before = chiplet * (given.blocks / kChiplets) + lesser(chiplet, given.blocks % kChiplets);
  const uint32_t per_entry = given.row_tiles * given.column_tiles, per_panel = kPanelTiles * given.column_tiles;
  for (uint32_t index = before + block() / kChiplets; index < given.tiles; index += given.blocks) {
    const uint32_t top = index % per_entry / per_panel * kPanelTiles, in_panel = index % per_entry % per_panel;
    const uint32_t height = lesser(kPanelTiles, given.row_tiles - top);
    run(Tile{int(index / per_entry), int(top + in_panel % height) * kBlockM, int(in_panel / height) * kBlockN});
  }
}

}  // namespace pallas_gemm::hip
