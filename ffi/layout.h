// Which of the two kernels takes a product, and how each divides the result.
// pallas_gemm/_backends/ffi/tiling.py does the same sums, to refuse a config before anything is compiled.
#pragma once

#include <optional>

#include "epilogue.h"

namespace pallas_gemm {

constexpr int kRows = 4, kColumns = 8;  // Of a thread's fragment. Eight 16-bit columns are one store.
constexpr int kThreadsAcross = 16;
constexpr int kTileN = kThreadsAcross * kColumns;
constexpr int kMaxWarps = 8, kMaxTile = 1024;
constexpr int kPadding = 4;  // It puts neighbouring k in different banks.
constexpr int kWeightPitch = kTileN + kPadding;
constexpr int kMaxStripK = 8;  // The weights of a longer K would not fit a thread's registers.
constexpr int kSharedWords = 12 * 1024;  // What a block gets on every NVIDIA GPU without asking.

struct Config {
  int tile_m, tile_k, warps;
};

// The result as cells of `tile_m` by `tile_n`.
struct Grid {
  int tile_m, tile_n;
  unsigned row_tiles, column_tiles;
  int64_t cells;

  Grid(const Product& product, int tile_m, int tile_n)
      : tile_m(tile_m),
        tile_n(tile_n),
        row_tiles((product.m + tile_m - 1) / tile_m),
        column_tiles((product.n + tile_n - 1) / tile_n),
        cells(int64_t{product.batch} * row_tiles * column_tiles) {}
};

struct TileLayout {
  Grid grid;
  int tile_k, threads;
  int pass_rows;  // What the block's threads cover at once.
  bool resident;  // All of K fits one step, so operands are staged once for every pass.
  int x_pitch;
  int weights_at, slots_at, shared_words;  // Shared memory holds x, the weights, then the epilogue's slots.

  TileLayout(const Product& product, const Epilogue& epilogue, const Config& config)
      : grid(product, config.tile_m, kTileN),
        tile_k(lesser(config.tile_k, product.k)),
        threads(32 * config.warps),
        pass_rows(threads / kThreadsAcross * kRows),
        resident(product.k > 0 && product.k <= config.tile_k),
        x_pitch((resident ? (config.tile_m + kRows - 1) / kRows * kRows : pass_rows) + kPadding),
        weights_at(tile_k * x_pitch),
        slots_at(weights_at + (resident ? product.parts : 1) * tile_k * kWeightPitch),
        shared_words(slots_at + epilogue.slots * threads * kRows * kColumns) {}
};

// The strip kernel's one epilogue is `scale * acc + residual`, a LoRA's, and either part may be absent.
struct StripLayout {
  Grid grid;
  int warps, shared_words;
  unsigned blocks;
  int out_step, residual_step = 0;  // From a row to the next, in vectors.
  bool has_epilogue = false, scale_is_per_expert = false;
  float constant_scale = 1;
  View residual = {}, scale = {};

  // Nothing if the product needs the tile kernel.
  static std::optional<StripLayout> of(const Product& product, const Epilogue& epilogue, const Config& config) {
    const int width = 16 / bytes_of(product.out.type);
    if (product.k == 0 || product.k > lesser(config.tile_k, kMaxStripK)) return std::nullopt;
    StripLayout layout(product, config, width);
    const bool fits = layout.shared_words <= kSharedWords && moves_whole_vectors(product, width);
    return fits && layout.take(epilogue, product.out.type) ? std::optional(layout) : std::nullopt;
  }

 private:
  StripLayout(const Product& product, const Config& config, int width)
      : grid(product, config.tile_m, 32 * width),
        warps(config.warps),
        shared_words(warps * config.tile_m * ((product.k + 3) / 4 * 4)),
        blocks((grid.cells + warps - 1) / warps),
        out_step(product.n / width) {}

  static bool moves_whole_vectors(const Product& product, int width) {
    for (const Factor& factor : {product.x, product.w[0]}) {
      const bool has_all_of_k = product.k == 1 || factor.values.column_stride;
      if (factor.values.type != product.out.type || factor.scales.data || !has_all_of_k) return false;
    }
    for (int plane = 1; plane <= product.planes; ++plane) {
      if (product.plane_bounds[plane] % width) return false;
    }
    // Whether K or N is last, a vector of columns has its weights in K whole vectors.
    const View& w = product.w[0].values;
    const bool is_aligned = w.row_stride && reinterpret_cast<intptr_t>(w.data) % 16 == 0;
    return product.parts == 1 && product.out.aligned && is_aligned;
  }

  bool take(const Epilogue& epilogue, Type type) {
    const Instruction *next = epilogue.code, *end = next + epilogue.length;
    has_epilogue = next != end;
    if (next != end && next->operation == Operation::mul_f) {
      if (next->source == Source::kConstant) {
        constant_scale = Word(next->argument).f();
      } else if (next->source == Source::kArray || next->source == Source::kPerExpert) {
        scale = epilogue.operands[next->argument], scale_is_per_expert = next->source == Source::kPerExpert;
        if (scale.row_stride || scale.column_stride) return false;
      } else {
        return false;
      }
      ++next;
    }
    if (next != end && next->operation == Operation::add_f && next->source == Source::kArray) {
      residual = epilogue.operands[next++->argument];
      residual_step = residual.row_stride ? out_step : 0;
      if (residual.type != type || !residual.aligned) return false;
    }
    return next == end;
  }
};

}  // namespace pallas_gemm
