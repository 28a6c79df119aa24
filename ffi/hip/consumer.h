// A consumer warp, which multiplies its share of a tile out of the rings, and stores it.
#pragma once

#include "ring.h"

namespace pallas_gemm::hip {

template <Type kOfResult>
struct Stored {
  using Bits = uint16_t;
  static PG_DEVICE Bits of(float value) { return rounded<kOfResult>(value); }
};

template <>
struct Stored<Type::kFloat32> {
  using Bits = uint32_t;
  static PG_DEVICE Bits of(float value) { return Word(value).u(); }
};

class Consumer {
 public:
  PG_DEVICE Consumer(const Arguments& given, Rings& rings, int own_warp)
      : given_(given),
        rings_(rings),
        row_(own_warp / (kBlockN / kWarpN) * kWarpM),
        column_(own_warp % (kBlockN / kWarpN) * kWarpN) {}

  PG_DEVICE void run_tile(Tile tile) {
    Sums sums[kDown][kAcross] = {};
    for (int k = 0; k < given_.k; k += kBlockK, at_.advance()) add_slot(sums);
    const Tile own = {tile.entry, tile.row + row_, tile.column + column_};
    PG_UNROLLED(j, kAcross) PG_UNROLLED(part, kParts) {
      const int column = own.column + 16 * j + column_of_sum(part, 0);
      float bias[kRun];
      PG_UNROLLED(index, kRun) bias[index] = bias_at(own.entry, column + index);
      PG_UNROLLED(i, kDown) PG_UNROLLED(run, kParts) {
        Run values;
        PG_UNROLLED(index, kRun) {
          values[index] = Stored<kOutType>::of(sums[i][j].part[part][run * kRun + index] + bias[index]);
        }
        store(own.entry, own.row + 16 * i + row_of_sum(part, run * kRun), column, values);
      }
    }
  }

 private:
  using Bits = Stored<kOutType>::Bits;
  using Run = Pack<Bits, kRun>;
  static constexpr int kDown = kWarpM / 16, kAcross = kWarpN / 16, kDeep = kWarpK / 32;

  const Arguments& given_;
  Rings& rings_;
  const int row_, column_;  // Within the block's tile.
  Cursor at_;               // The two rings go round together.

  PG_DEVICE void add_slot(Sums (&sums)[kDown][kAcross]) {
    rings_.a.wait_until_full(at_);
    rings_.b.wait_until_full(at_);
#pragma unroll 1
    for (int plane = 0; plane < kBlockK / 32; plane += kDeep) {
      Fragment x[kDeep][kDown], w[kDeep][kAcross];
      PG_UNROLLED(step, kDeep) {
        PG_UNROLLED(i, kDown) x[step][i] = fragment(rings_.a, row_ + 16 * i, plane + step);
        PG_UNROLLED(j, kAcross) w[step][j] = fragment(rings_.b, column_ + 16 * j, plane + step);
      }
      if (plane + kDeep == kBlockK / 32) {  // The last terms are in registers, so the producers may go on.
        rings_.a.mark_empty(at_);
        rings_.b.mark_empty(at_);
        sync_warp();
      }
      PG_UNROLLED(step, kDeep) PG_UNROLLED(i, kDown) PG_UNROLLED(j, kAcross) {
        multiply<kType>(x[step][i], w[step][j], sums[i][j]);
      }
    }
  }

  template <typename OwnRing>
  PG_DEVICE Fragment fragment(OwnRing& ring, int first_line, int plane) const {
    Fragment result;
    PG_UNROLLED(part, kParts) {
      result.part[part] = ring.vector(at_, first_line + line_of_vector(part), 4 * plane + place_of_vector());
    }
    return result;
  }

  PG_DEVICE float bias_at(int entry, int column) const {
    const View& bias = given_.bias;
    if (!bias.data) return 0;
    const int64_t index = bias.index(entry, 0, lesser(column, given_.w.lines - 1));
    note_access(static_cast<char*>(bias.data) + index * bytes_of(bias.type), bytes_of(bias.type));
    return read(bias.type, bias.data, index).f();
  }

  PG_DEVICE void store(int entry, int row, int column, const Run& run) const {
    const int columns = given_.w.lines - column;
    if (row >= given_.x.lines || columns <= 0) return;
    Bits* to = static_cast<Bits*>(given_.out.data) + given_.out.index(entry, row, column);
    if (given_.out.aligned && columns >= kRun) {
      note_access(to, sizeof(Run));
      *reinterpret_cast<Run*>(to) = run;
      return;
    }
    PG_UNROLLED(index, kRun) {
      if (index >= columns) return;
      note_access(to, sizeof(Bits));
      *to = run[index], to += given_.out.column_stride;
    }
  }
};

}  // namespace pallas_gemm::hip
