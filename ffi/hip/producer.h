// A producer warp, which copies its share of one operand's tiles into that operand's ring.
#pragma once

#include "ring.h"

namespace pallas_gemm::hip {

template <typename T>
PG_DEVICE T load(const uint16_t* from) {
  note_access(from, sizeof(T));
  return *reinterpret_cast<const T*>(from);
}

// Terms past K are zeros. Lines past the last repeat an earlier one, and their sums are never stored.
template <typename OwnRing, bool kKIsLast>
class Producer {
 public:
  PG_DEVICE Producer(const Operand& operand, int k, OwnRing& ring, int own_warp)
      : operand_(operand), k_(k), ring_(ring), thread_(own_warp * kLanes + lane()) {}

  PG_DEVICE void copy_tile(int entry, int first_line) {
    const uint16_t* tile = operand_.data + entry * operand_.entry_stride + first_line * operand_.line_stride;
    const int lines = operand_.lines - first_line;
    for (int k = 0; k < k_; k += kBlockK, at_.advance()) {
      if (operand_.in_vectors) {
        copy_vectors(tile + k * operand_.k_stride, lines, k_ - k);
      } else {
        copy_elements(tile + k * operand_.k_stride, lines, k_ - k);
      }
      ring_.mark_full(at_);
    }
  }

 private:
  // A thread copies units of 8 terms: of one line, or where K is not last, of 8 lines that it transposes.
  static constexpr int kUnitLines = kKIsLast ? 1 : 8;
  static constexpr int kThreads = OwnRing::kProducers * kLanes;
  static constexpr int kUnits = OwnRing::kLines / kUnitLines * kVectorsPerLine;
  static constexpr int kOwnUnits = (kUnits + kThreads - 1) / kThreads;
  static constexpr int kHeldUnits = kOwnUnits * kUnitLines < 8 ? kOwnUnits : 8 / kUnitLines;  // In registers at once.

  const Operand& operand_;
  const int k_;
  OwnRing& ring_;
  const uint32_t thread_;
  Cursor at_;

  struct Unit {
    int line, place;
  };

  // Neighbouring threads read neighbouring vectors.
  static PG_DEVICE Unit unit_at(uint32_t index) {
    if (kKIsLast) return {int(index / kVectorsPerLine), int(index % kVectorsPerLine)};
    return {int(index % (OwnRing::kLines / 8) * 8), int(index / (OwnRing::kLines / 8))};
  }

  // The loads start before the wait for the slot, so the registers are one more stage.
  PG_DEVICE void copy_vectors(const uint16_t* tile, int lines, int terms) {
#pragma unroll 1
    for (int first = 0; first < kOwnUnits; first += kHeldUnits) {
      Vector held[kHeldUnits][kUnitLines];
      PG_UNROLLED(i, kHeldUnits) fetch(tile, lines, terms, unit_at((first + i) * kThreads + thread_), held[i]);
      if (first == 0) ring_.wait_until_empty(at_);
      PG_UNROLLED(i, kHeldUnits) {
        const uint32_t index = (first + i) * kThreads + thread_;
        if (kUnits % (kHeldUnits * kThreads) == 0 || index < kUnits) put(terms, unit_at(index), held[i]);
      }
    }
  }

  // A load that would leave the array takes its last vector, so that none needs a branch.
  PG_DEVICE void fetch(const uint16_t* tile, int lines, int terms, Unit unit, Vector (&to)[kUnitLines]) const {
    const int line = lesser(unit.line, lines - kUnitLines);
    if constexpr (kKIsLast) {
      to[0] = load<Vector>(tile + line * operand_.line_stride + lesser(8 * unit.place, terms - 8));
    } else {
      PG_UNROLLED(j, 8) to[j] = load<Vector>(tile + line + lesser(8 * unit.place + j, terms - 1) * operand_.k_stride);
    }
  }

  PG_DEVICE void put(int terms, Unit unit, Vector (&from)[kUnitLines]) {
    PG_UNROLLED(j, kUnitLines) from[j] = 8 * unit.place + j < terms ? from[j] : Vector{};
    if constexpr (kKIsLast) {
      ring_.vector(at_, unit.line, unit.place) = from[0];
    } else {
      PG_UNROLLED(line, 8) {
        Vector along_k;
        PG_UNROLLED(pair, 4) {
          const uint32_t even = from[2 * pair][line / 2], odd = from[2 * pair + 1][line / 2];
          along_k[pair] = line % 2 ? even >> 16 | (odd & 0xFFFF0000) : (even & 0xFFFF) | odd << 16;
        }
        ring_.vector(at_, unit.line + line, unit.place) = along_k;
      }
    }
  }

  // For any size and alignment, with eight loads for each vector.
  PG_DEVICE void copy_elements(const uint16_t* tile, int lines, int terms) {
    ring_.wait_until_empty(at_);
#pragma unroll 1
    for (uint32_t index = thread_; index < OwnRing::kLines * kVectorsPerLine; index += kThreads) {
      const int line = kKIsLast ? index / kVectorsPerLine : index % OwnRing::kLines;
      const int place = kKIsLast ? index % kVectorsPerLine : index / OwnRing::kLines;
      const uint16_t* from = tile + lesser(line, lines - 1) * operand_.line_stride;
      Vector along_k = {};
      PG_UNROLLED(j, 8) {
        const uint32_t element = load<uint16_t>(from + lesser(8 * place + j, terms - 1) * operand_.k_stride);
        along_k[j / 2] |= (8 * place + j < terms ? element : 0) << j % 2 * 16;
      }
      ring_.vector(at_, line, place) = along_k;
    }
  }
};

}  // namespace pallas_gemm::hip
