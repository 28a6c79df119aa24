// The tile kernel, which takes every product. A block has `tile_m` rows by kTileN columns of the result.
#pragma once

#include "mainloop.cuh"
#include "patches.cuh"

namespace pallas_gemm {

class Tile {
 public:
  PG_DEVICE Tile(const Product& product, const Epilogue& epilogue, const TileLayout& layout, float* shared)
      : product_(product), epilogue_(epilogue), layout_(layout), shared_(shared),
        first_column_(blockIdx.x % layout.grid.column_tiles * kTileN) {}

  PG_DEVICE void run() {
    each_patch(product_, layout_.grid, blockIdx.x, [&](const Patch& patch) { run_patch(patch); });
  }

 private:
  const Product& product_;
  const Epilogue& epilogue_;
  const TileLayout& layout_;
  float* const shared_;
  const int first_column_;

  PG_DEVICE float* weights(int part) const {
    return shared_ + layout_.weights_at + (layout_.resident ? part : 0) * layout_.tile_k * kWeightPitch;
  }

  PG_DEVICE void stage_step(const Patch& patch, int part, int row, int rows, int k, int depth) {
    __syncthreads();
    const Box columns = {patch.expert, first_column_, patch.column_end - first_column_, k, depth};
    stage<true>(product_.w[part], columns, layout_.threads, weights(part), kWeightPitch);
    const Box of_x = {patch.plane, patch.entry * product_.m + row, rows, k, depth};
    stage<false>(product_.x, of_x, layout_.threads, shared_, layout_.x_pitch);
    __syncthreads();
  }

  PG_DEVICE void run_patch(const Patch& patch) {
    if (layout_.resident && patch.expert != kSkipped) {
      for (int part = 0; part < product_.parts; ++part) {
        stage_step(patch, part, patch.row, part ? 0 : patch.row_end - patch.row, 0, product_.k);
      }
    }
    Place place;
    place.column = first_column_ + threadIdx.x % kThreadsAcross * kColumns;
    place.first = greater(patch.column - place.column, 0);
    place.end = lesser(patch.column_end - place.column, kColumns);
    for (int pass = patch.row; pass < patch.row_end; pass += layout_.pass_rows) {
      place.row = pass + threadIdx.x / kThreadsAcross * kRows;
      place.rows = patch.row_end - place.row;
      if (layout_.resident && !place.is_inside()) return;  // No barrier is left in this patch.
      Fragment values;
      if (patch.expert != kSkipped) {
        compute(patch, pass, place, values);
      } else if (place.is_inside()) {
        load(product_.fill, 0, place, values);
      }
      if (place.is_inside()) store(product_.out, patch.entry, place, values);
    }
  }

  // With a long K every thread comes here, inside the patch or not, because staging has barriers.
  PG_DEVICE void compute(const Patch& patch, int pass, const Place& place, Fragment& values) {
    const Slots slots = {reinterpret_cast<uint4*>(shared_ + layout_.slots_at) + threadIdx.x, layout_.threads};
    for (int part = 0; part < product_.parts; ++part) {
      if (part) slots.save(0, values);
      accumulate(patch, pass, place, part, values);
      if (product_.bias[part].data && place.is_inside()) {
        Run bias[1];
        load(product_.bias[part], patch.expert, place, bias);
        PG_EACH_ELEMENT values[i].at[j] = values[i].at[j].f() + bias[0].at[j].f();
      }
    }
    if (place.is_inside()) evaluate(epilogue_, patch, place, slots, values);
  }

  PG_DEVICE void accumulate(const Patch& patch, int pass, const Place& place, int part, Fragment& sums) {
    const float* own_x = shared_ + (place.row - (layout_.resident ? patch.row : pass));
    const float* own_weights = weights(part) + weight_position(place.column - first_column_);
    if (layout_.resident) return multiply<true>(own_x, layout_.x_pitch, own_weights, product_.k, sums);
    PG_EACH_ELEMENT sums[i].at[j] = 0.0f;
    for (int k = 0; k < product_.k; k += layout_.tile_k) {
      const int depth = lesser(layout_.tile_k, product_.k - k);
      stage_step(patch, part, pass, lesser(layout_.pass_rows, patch.row_end - pass), k, depth);
      if (place.is_inside()) multiply<false>(own_x, layout_.x_pitch, own_weights, depth, sums);
    }
  }
};

}  // namespace pallas_gemm
