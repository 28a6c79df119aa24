// What the handler passes to the kernel.
#pragma once

#include "../product.h"

namespace pallas_gemm::hip {

// `x` as [entry, row, k], or `w` as [entry, column of the result, k]. Either kind of row is a "line".
struct Operand {
  const uint16_t* data;
  int64_t entry_stride, line_stride, k_stride;  // In elements.
  int lines;
  bool in_vectors;  // Its contiguous axis is whole vectors of 16 bytes, and each is aligned.
};

struct Arguments {
  Operand x, w;
  View bias, out;  // [entry, 1, column] and [entry, row, column].
  int batch, k;
  uint32_t row_tiles, column_tiles, tiles;  // The last counts those of all entries.
  uint32_t blocks;
};

}  // namespace pallas_gemm::hip
