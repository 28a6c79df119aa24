// The strip kernel, for K up to 8. A warp has `tile_m` rows of a strip that is 32 vectors of 16 bytes wide. A lane
// keeps the weights of its vector in registers, and the warp keeps x in shared memory. No warp waits for another.
#pragma once

#include <type_traits>

#include "patches.cuh"

namespace pallas_gemm {

PG_DEVICE void prefetch([[maybe_unused]] const void* address) {
#ifdef __CUDA_ARCH__
  asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
#endif
}

template <Type kType, int kDepth>
class Strip {
 public:
  PG_DEVICE static void run(const Product& product, const StripLayout& layout, float4* shared) {
    const unsigned warp = threadIdx.x / 32, cell = blockIdx.x * layout.warps + warp;
    if (cell >= layout.grid.cells) return;
    float4* const staged = shared + warp * layout.grid.tile_m * kQuads;
    each_patch(product, layout.grid, cell, [&](const Patch& patch) {
      const int column = patch.column + lane() * kWidth;
      const bool is_inside = column < patch.column_end;
      if (patch.expert == kSkipped) {
        if (is_inside) fill(product, patch, column);
        return;
      }
      uint4 weights[kDepth];  // They are in flight while x is staged.
      load_weights(product.w[0].values, patch.expert, is_inside ? column : patch.column, weights);
      if (layout.residual.data && is_inside) {
        PG_UNROLLED(i, kRows) {
          if (patch.row + i < patch.row_end) prefetch(vector_at(layout.residual, patch.entry, patch.row + i, column));
        }
      }
      stage_x(product, patch, staged);
      if (is_inside) multiply(product, layout, patch, column, staged, weights);
    });
  }

 private:
  using Bits = std::conditional_t<kType == Type::kFloat32, uint32_t, uint16_t>;
  static constexpr int kWidth = 16 / sizeof(Bits);
  static constexpr int kQuads = (kDepth + 3) / 4;  // The float4s of a row of x.

  PG_DEVICE static uint4* vector_at(const View& view, int outer, int row, int column) {
    return reinterpret_cast<uint4*>(static_cast<Bits*>(view.data) + view.index(outer, row, column));
  }

  PG_DEVICE static float widened(uint32_t bits) {
    if (kType == Type::kFloat32) return Word(bits).f();
    return kType == Type::kBfloat16 ? from_bfloat16(bits) : from_float16(bits);
  }

  PG_DEVICE static float element(const uint4& vector, int j) {
    const uint32_t words[] = {vector.x, vector.y, vector.z, vector.w};
    return widened(kWidth == 4 ? words[j] : words[j / 2] >> j % 2 * 16);
  }

  PG_DEVICE static uint4 packed(const Run& run) {
    const auto word = [&](int j) {
      if (kType == Type::kFloat32) return run.at[j].u();
      const Word low = run.at[2 * j], high = run.at[2 * j + 1];
      return kType == Type::kBfloat16 ? pair_of_bfloat16(low, high) : pair_of_float16(low, high);
    };
    return {word(0), word(1), word(2), word(3)};
  }

  PG_DEVICE static Run run_of(const View& view, int outer, int row, int column) {
    return gather(view.type, view.data, view.index(outer, row, column), view.column_stride, kWidth);
  }

  PG_DEVICE static void fill(const Product& product, const Patch& patch, int column) {
    const View& given = product.fill;
    const auto store = [&](int row, uint4 vector) { store_whole(vector_at(product.out, 0, row, column), vector); };
    if (given.type == kType && given.aligned) {
#pragma unroll 1
      for (int row = patch.row; row < patch.row_end; row += kRows) {
        uint4 vectors[kRows];
        PG_UNROLLED(i, kRows) vectors[i] = *vector_at(given, 0, lesser(row + i, patch.row_end - 1), column);
        PG_UNROLLED(i, kRows) {
          if (row + i < patch.row_end) store(row + i, vectors[i]);
        }
      }
      return;
    }
    uint4 vector = {};
#pragma unroll 1
    for (int row = patch.row; row < patch.row_end; ++row) {
      if (row == patch.row || given.row_stride) vector = packed(run_of(given, 0, row, column));
      store(row, vector);
    }
  }

  PG_DEVICE static void load_weights(const View& w, int expert, int column, uint4 (&vectors)[kDepth]) {
    const uint4* first = vector_at(w, expert, column, 0);
    const int64_t step = w.row_stride == 1 ? w.column_stride / kWidth : 1;
    PG_UNROLLED(k, kDepth) vectors[k] = first[k * step];
  }

  PG_DEVICE static void unpack(const View& w, const uint4 (&vectors)[kDepth], float (&weights)[kDepth][kWidth]) {
    if (w.row_stride == 1) {
      PG_UNROLLED(k, kDepth) PG_UNROLLED(j, kWidth) weights[k][j] = element(vectors[k], j);
    } else {
      PG_UNROLLED(at, kDepth * kWidth) weights[at % kDepth][at / kDepth] = element(vectors[at / kWidth], at % kWidth);
    }
  }

  PG_DEVICE static void stage_x(const Product& product, const Patch& patch, float4* staged) {
    const View& x = product.x.values;
    __syncwarp();
#pragma unroll 1
    for (int i = lane(); i < patch.row_end - patch.row; i += 32) {
      const Bits* row = static_cast<Bits*>(x.data) + x.index(patch.plane, patch.entry * product.m + patch.row + i, 0);
      const auto at = [&](int k) { return k < kDepth ? widened(row[k]) : 0.0f; };
      PG_UNROLLED(q, kQuads) staged[i * kQuads + q] = {at(4 * q), at(4 * q + 1), at(4 * q + 2), at(4 * q + 3)};
    }
    __syncwarp();
  }

  PG_DEVICE static Run row_times(const float4* row, const float (&weights)[kDepth][kWidth]) {
    Run sums = {};
    PG_UNROLLED(q, kQuads) {
      const float4 quad = row[q];
      const float left[] = {quad.x, quad.y, quad.z, quad.w};
      PG_UNROLLED(k, lesser(4, kDepth - 4 * q)) PG_UNROLLED(j, kWidth) {
        sums.at[j] = fmaf(left[k], weights[4 * q + k][j], sums.at[j].f());
      }
    }
    return sums;
  }

  PG_DEVICE static void multiply(const Product& product, const StripLayout& layout, const Patch& patch, int column,
                                 const float4* x, const uint4 (&stored)[kDepth]) {
    float weights[kDepth][kWidth];
    unpack(product.w[0].values, stored, weights);
    const Run bias = product.bias[0].data ? run_of(product.bias[0], patch.expert, 0, column) : Run{};
    const int scale_index = layout.scale_is_per_expert ? patch.expert : patch.entry;
    const float scale = layout.scale.data ? layout.scale.at(scale_index, 0, 0).f() : layout.constant_scale;
    const uint4* residual = vector_at(layout.residual, patch.entry, patch.row, column);
    uint4* out = vector_at(product.out, patch.entry, patch.row, column);
#pragma unroll 1
    for (int rows = patch.row_end - patch.row; rows > 0; rows -= kRows) {
      uint4 added[kRows] = {};
      if (layout.residual.data) {
        PG_UNROLLED(i, kRows) {
          if (i < rows) added[i] = *residual;
          if (i + kRows < rows) prefetch(residual + kRows * int64_t{layout.residual_step});
          residual += layout.residual_step;
        }
      }
      PG_UNROLLED(i, kRows) {
        if (i > 0 && i >= rows) return;
        Run sums = row_times(x, weights);
        PG_UNROLLED(j, kWidth) sums.at[j] = sums.at[j].f() + bias.at[j].f();
        if (layout.has_epilogue) PG_UNROLLED(j, kWidth) sums.at[j] = fmaf(sums.at[j].f(), scale, element(added[i], j));
        store_whole(out, packed(sums));
        x += kQuads, out += layout.out_step;
      }
    }
  }
};

// Calls `use` with the Strip for the product's type and K.
template <int kDepth = 1, typename Use>
void with_strip_kernel(const Product& product, Use use) {
  if constexpr (kDepth < kMaxStripK) {
    if (product.k > kDepth) return with_strip_kernel<kDepth + 1>(product, use);
  }
  if (product.out.type == Type::kBfloat16) return use(Strip<Type::kBfloat16, kDepth>());
  if (product.out.type == Type::kFloat16) return use(Strip<Type::kFloat16, kDepth>());
  use(Strip<Type::kFloat32, kDepth>());
}

}  // namespace pallas_gemm
