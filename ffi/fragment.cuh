// A thread's part of a tile, kRows by kColumns in registers: its loads, its epilogue and its store.
#pragma once

#include "access.cuh"

namespace pallas_gemm {

#define PG_EACH_ELEMENT PG_UNROLLED(i, kRows) PG_UNROLLED(j, kColumns)

using Fragment = Run[kRows];

// Where a fragment lies. Its first `rows` rows, and its columns from `first` up to `end`, are inside the patch.
struct Place {
  int row, column;
  int rows, first, end;

  PG_DEVICE bool is_inside() const { return rows > 0 && first < end; }
  PG_DEVICE bool is_full_width() const { return first == 0 && end == kColumns; }
};

// Ragged edges go through a loop over the rows. It shifts the registers, since they cannot be indexed.
template <int kCount>
PG_DEVICE void shift_rows(Run (&runs)[kCount]) {
  PG_UNROLLED(i, kCount - 1) runs[i] = runs[i + 1];
}

// Rows outside the patch repeat the last one inside, so that no load needs a branch.
template <int kCount>
PG_DEVICE void load(const View& view, int outer, const Place& place, Run (&runs)[kCount]) {
  const int64_t origin = view.index(outer, place.row, place.column);
  const auto start = [&](int i) { return origin + lesser(i, place.rows - 1) * view.row_stride; };
  const bool whole = view.aligned && place.end == kColumns;
  if (whole && bytes_of(view.type) == 2) {
    uint4 loaded[kCount];
    PG_UNROLLED(i, kCount) loaded[i] = *reinterpret_cast<const uint4*>(static_cast<uint16_t*>(view.data) + start(i));
    const auto widen = [&](auto convert) {
      PG_UNROLLED(i, kCount) {
        const uint32_t pairs[] = {loaded[i].x, loaded[i].y, loaded[i].z, loaded[i].w};
        PG_UNROLLED(j, kColumns) runs[i].at[j] = convert(pairs[j / 2] >> j % 2 * 16);
      }
    };
    if (view.type == Type::kBfloat16) {
      widen([](uint32_t bits) { return from_bfloat16(bits); });
    } else {
      widen([](uint32_t bits) { return from_float16(bits); });
    }
  } else if (whole && bytes_of(view.type) == 4) {
    PG_UNROLLED(i, kCount) PG_UNROLLED(half, 2) {
      const uint4 four = reinterpret_cast<const uint4*>(static_cast<uint32_t*>(view.data) + start(i))[half];
      Word* to = runs[i].at + 4 * half;
      to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
    }
  } else if (view.column_stride == 0) {
    Word value = read(view.type, view.data, origin);
    PG_UNROLLED(i, kCount) {
      if (i > 0 && view.row_stride) value = read(view.type, view.data, start(i));
      PG_UNROLLED(j, kColumns) runs[i].at[j] = value;
    }
  } else {
#pragma unroll 1
    for (int i = 0; i < kCount; ++i) {
      shift_rows(runs);
      runs[kCount - 1] = gather(view.type, view.data, start(i), view.column_stride, place.end);
    }
  }
}

// It spoils `values`.
PG_DEVICE void store(const View& out, int entry, const Place& place, Fragment& values) {
  const int64_t origin = out.index(entry, place.row, place.column);
  const auto each_row = [&](auto* data, auto store_row) {
    auto* row = data + origin;
    PG_UNROLLED(i, kRows) {
      if (i > 0 && i >= place.rows) return;
      store_row(reinterpret_cast<uint4*>(row), values[i].at);
      row += out.row_stride;
    }
  };
  const auto in_pairs = [&](auto pair) {
    each_row(static_cast<uint16_t*>(out.data), [&](uint4* to, const Word* at) {
      store_whole(to, uint4{pair(at[0], at[1]), pair(at[2], at[3]), pair(at[4], at[5]), pair(at[6], at[7])});
    });
  };
  if (!out.aligned || !place.is_full_width()) {
#pragma unroll 1
    for (int i = 0; i < lesser(place.rows, kRows); ++i) {
      int64_t index = origin + i * out.row_stride;
      PG_UNROLLED(j, kColumns) {
        if (j >= place.first && j < place.end) write(out.type, out.data, index, values[0].at[j]);
        index += out.column_stride;
      }
      shift_rows(values);
    }
  } else if (out.type == Type::kBfloat16) {
    in_pairs([](Word low, Word high) { return pair_of_bfloat16(low, high); });
  } else if (out.type == Type::kFloat16) {
    in_pairs([](Word low, Word high) { return pair_of_float16(low, high); });
  } else {
    each_row(static_cast<uint32_t*>(out.data), [&](uint4* to, const Word* at) {
      store_whole(to, uint4{at[0].u(), at[1].u(), at[2].u(), at[3].u()});
      store_whole(to + 1, uint4{at[4].u(), at[5].u(), at[6].u(), at[7].u()});
    });
  }
}

// Fragments that an epilogue puts aside, in shared memory. Each thread reads only what it wrote.
struct Slots {
  uint4* own;  // This thread's first four words; the next four are `threads` further on.
  int threads;

  PG_DEVICE uint4& quarter(int slot, int i, int half) const { return own[((slot * kRows + i) * 2 + half) * threads]; }

  PG_DEVICE void save(int slot, const Fragment& values) const {
    PG_UNROLLED(i, kRows) PG_UNROLLED(half, 2) {
      const Word* at = values[i].at + 4 * half;
      quarter(slot, i, half) = uint4{at[0].u(), at[1].u(), at[2].u(), at[3].u()};
    }
  }

  PG_DEVICE void load(int slot, Fragment& values) const {
    PG_UNROLLED(i, kRows) PG_UNROLLED(half, 2) {
      const uint4 four = quarter(slot, i, half);
      Word* to = values[i].at + 4 * half;
      to[0] = four.x, to[1] = four.y, to[2] = four.z, to[3] = four.w;
    }
  }
};

// An instruction is decoded once for the whole fragment, and alike in every thread.
PG_DEVICE void evaluate(const Epilogue& epilogue, const Patch& patch, const Place& place, const Slots& slots,
                        Fragment& values) {
  for (int step = 0; step < epilogue.length; ++step) {
    const Instruction next = epilogue.code[step];
    if (next.operation == Operation::save) {
      slots.save(next.argument, values);
      continue;
    }
    Fragment others;
    if (next.source == Source::kArray || next.source == Source::kPerExpert) {
      load(epilogue.operands[next.argument], next.source == Source::kArray ? patch.entry : patch.expert, place, others);
    } else if (next.source == Source::kSlot) {
      slots.load(next.argument, others);
    } else if (next.source == Source::kRow || next.source == Source::kColumn) {
      PG_EACH_ELEMENT others[i].at[j] = next.source == Source::kRow ? place.row + i : place.column + j;
    } else {
      PG_EACH_ELEMENT others[i].at[j] = next.argument;
    }
#define PG_ON_FRAGMENT(name, result)                                     \
  case Operation::name:                                                  \
    PG_EACH_ELEMENT {                                                    \
      [[maybe_unused]] const Word a = values[i].at[j], b = others[i].at[j]; \
      values[i].at[j] = result;                                          \
    }                                                                    \
    break;
    switch (next.operation) {
      PG_ON_FRAGMENT(load, b)
      PG_COMMON_OPERATIONS(PG_ON_FRAGMENT)
      default:
        PG_EACH_ELEMENT values[i].at[j] = apply(next.operation, values[i].at[j], others[i].at[j]);
    }
  }
}

}  // namespace pallas_gemm
