// The tile kernel's mainloop. It stages operands in shared memory as float32 [k][line], and multiplies them. Loads
// are of single elements, so nothing needs alignment.
#pragma once

#include "fragment.cuh"

namespace pallas_gemm {

// A box of an operand.
struct Box {
  int outer, line, lines, k, depth;
};

// Up to kColumns elements of 16 or 32 bits, along K or across lines.
PG_DEVICE Run load_run(const Factor& factor, int outer, int line, int k, bool along_k, int count) {
  const View& values = factor.values;
  const int64_t stride = along_k ? values.column_stride : values.row_stride * factor.line_step;
  return gather(values.type, values.data, values.index(outer, factor.stored_line(line), k), stride, count);
}

// The two halves of a thread's columns lie half a tile apart, so that a warp reads each without bank conflicts.
PG_DEVICE int weight_position(int column) { return column / 8 * 4 + column % 4 + column / 4 % 2 * (kTileN / 2); }

template <bool kIsWeights>
PG_DEVICE void stage(const Factor& factor, const Box& box, int threads, float* tile, int pitch) {
  const auto position = [](int line) { return kIsWeights ? weight_position(line) : line; };
  const int thread = threadIdx.x;
  if (bytes_of(factor.values.type) == 1) {  // Narrow and quantized operands are rare here, and go one by one.
#pragma unroll 1
    for (int element = thread; element < box.lines * box.depth; element += threads) {
      const int line = element / box.depth, k = element % box.depth;
      tile[k * pitch + position(line)] = factor.at(box.outer, box.line + line, box.k + k);
    }
    return;
  }
  // Neighbouring threads must read neighbouring addresses: the next k if lines are long, and else the next line.
  if (factor.values.column_stride == 1 && factor.values.row_stride > 2 * kThreadsAcross) {
#pragma unroll 1
    for (int k = thread % kThreadsAcross; k < box.depth; k += kThreadsAcross) {
#pragma unroll 1
      for (int line = thread / kThreadsAcross * kColumns; line < box.lines; line += threads / 2) {
        const Run run = load_run(factor, box.outer, box.line + line, box.k + k, false, box.lines - line);
        PG_UNROLLED(j, kColumns) {
          if (line + j < box.lines) tile[k * pitch + position(line) + position(j)] = run.at[j].f();
        }
      }
    }
    return;
  }
#pragma unroll 1
  for (int k = 0; k < box.depth; k += kColumns) {
#pragma unroll 1
    for (int line = thread; line < box.lines; line += threads) {
      const Run run = load_run(factor, box.outer, box.line + line, box.k + k, true, box.depth - k);
      PG_UNROLLED(j, kColumns) {
        if (k + j < box.depth) tile[(k + j) * pitch + position(line)] = run.at[j].f();
      }
    }
  }
}

// `x` and `weights` point at the thread's first row and column. Stale words reach only sums outside the patch.
// With kStarts the sums are set, not added to; at K = 1, clearing them first would be a large part of the work.
template <bool kStarts>
PG_DEVICE void multiply(const float* x, int x_pitch, const float* weights, int depth, Fragment& sums) {
  const auto step = [&](bool is_first) {
    const float4 rows = *reinterpret_cast<const float4*>(x);
    const float4 low = *reinterpret_cast<const float4*>(weights);
    const float4 high = *reinterpret_cast<const float4*>(weights + kTileN / 2);
    const float left[] = {rows.x, rows.y, rows.z, rows.w};
    const float right[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
    PG_EACH_ELEMENT sums[i].at[j] = fmaf(left[i], right[j], is_first ? 0.0f : sums[i].at[j].f());
    x += x_pitch, weights += kWeightPitch;
  };
  if (kStarts) step(true);
#pragma unroll(kStarts ? 1 : 2)
  for (int k = kStarts; k < depth; ++k) step(false);
}

}  // namespace pallas_gemm
