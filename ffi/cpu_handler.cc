// The handler for the CPU. It is there to be right, not fast: one thread, and small tiles on the stack.
#include "call.h"

namespace pallas_gemm {
namespace {

constexpr int kTile = 32;

Word evaluate(const Epilogue& epilogue, const Patch& patch, int row, int column, Word gate, Word a) {
  Word slots[kMaxSlots] = {gate};
  for (int step = 0; step < epilogue.length; ++step) {
    const auto [operation, source, argument] = epilogue.code[step];
    Word b = argument;
    switch (source) {
      case Source::kSlot: b = slots[argument]; break;
      case Source::kArray: b = epilogue.operands[argument].at(patch.entry, row, column); break;
      case Source::kPerExpert: b = epilogue.operands[argument].at(patch.expert, row, column); break;
      case Source::kRow: b = row; break;
      case Source::kColumn: b = column; break;
      default: break;
    }
    if (operation == Operation::save) slots[argument] = a;
    a = apply(operation, a, b);
  }
  return a;
}

void accumulate(const Product& product, const Patch& tile, int part, float (&sums)[kTile][kTile]) {
  const int rows = tile.row_end - tile.row, columns = tile.column_end - tile.column;
  float weights[kTile] = {};
  for (int k = 0; k < product.k; ++k) {
    for (int j = 0; j < columns; ++j) weights[j] = product.w[part].at(tile.expert, tile.column + j, k);
    for (int i = 0; i < rows; ++i) {
      const float x = product.x.at(tile.plane, tile.entry * product.m + tile.row + i, k);
      for (int j = 0; j < kTile; ++j) sums[i][j] += x * weights[j];
    }
  }
  if (!product.bias[part].data) return;
  for (int j = 0; j < columns; ++j) {
    const float bias = product.bias[part].at(tile.expert, 0, tile.column + j).f();
    for (int i = 0; i < rows; ++i) sums[i][j] += bias;
  }
}

void run_tile(const Product& product, const Epilogue& epilogue, const Patch& tile) {
  const bool skipped = tile.expert == kSkipped;
  if (skipped && !product.fill.data) return;
  float sums[2][kTile][kTile] = {};
  for (int part = 0; part < product.parts && !skipped; ++part) accumulate(product, tile, part, sums[part]);
  for (int row = tile.row, i = 0; row < tile.row_end; ++row, ++i) {
    for (int column = tile.column, j = 0; column < tile.column_end; ++column, ++j) {
      const Word value = skipped ? product.fill.at(0, row, column)
                                 : evaluate(epilogue, tile, row, column, sums[0][i][j], sums[product.parts - 1][i][j]);
      write(product.out.type, product.out.data, product.out.index(tile.entry, row, column), value);
    }
  }
}

void run_rows(const Call& call, int entry, int expert, int start, int end) {
  const int* bounds = call.product.plane_bounds;
  for (int row = start; row < end; row += kTile) {
    for (int plane = 0; plane < call.product.planes; ++plane) {
      for (int column = bounds[plane]; column < bounds[plane + 1]; column += kTile) {
        const int row_end = lesser(row + kTile, end), column_end = lesser(column + kTile, bounds[plane + 1]);
        run_tile(call.product, call.epilogue, {entry, expert, plane, row, row_end, column, column_end});
      }
    }
  }
}

ffi::Error run(const Call& call) {
  const Groups& groups = call.product.groups;
  const int m = call.product.m;
  if (!groups.count) {
    for (int entry = 0; entry < call.product.batch; ++entry) {
      run_rows(call, entry, groups.experts == 1 ? 0 : entry, 0, m);
    }
    return ffi::Error::Success();
  }
  int done = 0;
  const auto run_to = [&](int offset, int expert) {
    const int end = std::clamp(offset, done, m);
    run_rows(call, 0, expert, done, end);
    done = end;
  };
  if (groups.offsets) run_to(groups.offsets[0], kSkipped);
  uint32_t total = 0;
  for (int group = 0; group < groups.count; ++group) {
    if (groups.sizes) total += lesser(groups.sizes[group], groups.size_cap);
    run_to(groups.offsets ? groups.offsets[group + 1] : static_cast<int>(total), groups.expert_of(group));
  }
  run_to(m, kSkipped);
  return ffi::Error::Success();
}

ffi::Error on_cpu(ffi::RemainingArgs arguments, ffi::Result<ffi::AnyBuffer> out, FfiAttributes attributes) {
  return handle(arguments, *out, attributes, run);
}

}  // namespace
}  // namespace pallas_gemm

const char* pallas_gemm_fault() { return nullptr; }

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    pallas_gemm_product, pallas_gemm::on_cpu,
    xla::ffi::Ffi::Bind().RemainingArgs().Ret<xla::ffi::AnyBuffer>().Attrs<pallas_gemm::FfiAttributes>());
