// A product as plain data, which the CPU reads in place and a kernel gets as its argument.
#pragma once

#include "numbers.h"

namespace pallas_gemm {

constexpr int kMaxPlanes = 64;
constexpr int kSkipped = -1;  // The expert of rows that take the fill.

// Three axes, with strides in elements. A stride of 0 broadcasts, and an absent array has no data.
struct View {
  void* data;
  int64_t outer_stride, row_stride, column_stride;
  Type type;
  bool aligned;  // Rows are contiguous, and each starts on a multiple of 16 bytes.

  PG_INLINE int64_t index(int outer, int row, int column) const {
    return outer * outer_stride + row * row_stride + column * column_stride;
  }
  PG_INLINE Word at(int outer, int row, int column) const { return read(type, data, index(outer, row, column)); }
};

// `x` as [plane, row, k], or weights as [expert, column of the result, k]. Either kind of row is a "line".
struct Factor {
  View values, scales, global_scale;  // Bytes stand for pairs of e2m1 in `values`, and for e8m0 in `scales`.
  int block_lines_log2, block_k_log2;
  int first_line, line_step;  // They pick gate or up out of an array that holds both.

  PG_INLINE int stored_line(int line) const { return first_line + line * line_step; }

  PG_INLINE float at(int outer, int line, int k) const {
    line = stored_line(line);
    const bool packed = values.type == Type::kByte;
    const Word stored = values.at(outer, line, k >> packed);
    float value = packed ? from_e2m1(stored.u() >> k % 2 * 4) : stored.f();
    if (!scales.data) return value;
    const Word scale = scales.at(outer, line >> block_lines_log2, k >> block_k_log2);
    value = scales.type == Type::kByte ? times_e8m0(value, scale.u()) : value * scale.f();
    return global_scale.data ? value * global_scale.at(outer, line, 0).f() : value;
  }
};

struct Groups {
  const int32_t *sizes, *offsets, *ids, *active;  // Sizes or offsets; neither in a dense product.
  int count, experts;
  int size_cap;  // Sizes are cut to this, so that their sum passes the last row before it can wrap.

  PG_INLINE int expert_of(int group) const {
    const int id = ids ? ids[group] : group;
    return id >= 0 && id < experts && (!active || group < *active) ? id : kSkipped;
  }
};

struct Product {
  int batch, m, n, k;  // `n` is the width of the result.
  int parts;           // 2 for gate and up.
  int planes;
  Groups groups;
  View out, fill;  // [batch, row, column], however they are stored.
  Factor x, w[2];
  View bias[2];                      // [expert, 1, column]
  int plane_bounds[kMaxPlanes + 1];  // From 0 to `n`.
};

// A part of the result with one expert and one plane. Both ranges leave out their end.
struct Patch {
  int entry, expert, plane;
  int row, row_end, column, column_end;
};

}  // namespace pallas_gemm
