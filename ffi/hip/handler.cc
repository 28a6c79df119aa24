// The handler of the "hip" backend. A call brings its kernel, so one build serves every chip, type and config.
#include <map>
#include <mutex>

#include "../call.h"
#include "runtime.h"

namespace pallas_gemm {

struct HipAttributes : Attributes {
  std::string_view image, digest;  // The compiled kernel, and a short name for those bytes.
  int32_t block_m, block_n, threads, shared_bytes, cores;
};

}  // namespace pallas_gemm

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(pallas_gemm::HipAttributes, PG_COMMON_MEMBERS, PG_MEMBER(HipAttributes, image),
                                      PG_MEMBER(HipAttributes, digest), PG_MEMBER(HipAttributes, block_m),
                                      PG_MEMBER(HipAttributes, block_n), PG_MEMBER(HipAttributes, threads),
                                      PG_MEMBER(HipAttributes, shared_bytes), PG_MEMBER(HipAttributes, cores));

namespace pallas_gemm::hip {
namespace {

Operand operand_of(const Factor& factor, int64_t entry_stride, int lines, int k, bool k_is_last) {
  const View& view = factor.values;
  require(bytes_of(view.type) == 2 && !factor.scales.data, "got an operand that is not a plain 16-bit array");
  const int64_t along = k_is_last ? view.column_stride : view.row_stride;
  const int64_t across = k_is_last ? view.row_stride : view.column_stride;
  const bool is_aligned = reinterpret_cast<intptr_t>(view.data) % 16 == 0 && (entry_stride | across) % 8 == 0;
  const bool in_vectors = is_aligned && along == 1 && (k_is_last ? k : lines) % 8 == 0;
  return {static_cast<uint16_t*>(view.data), entry_stride, view.row_stride, view.column_stride, lines, in_vectors};
}

Arguments arguments_of(const Call& call, const HipAttributes& given) {
  const Product& product = call.product;
  require(!product.groups.count && product.planes == 1 && product.parts == 1 && !call.epilogue.length,
          "got groups, planes or an epilogue");
  require(given.block_m > 0 && given.block_n > 0 && given.cores > 0, "got a config out of range");
  Arguments arguments = {
      operand_of(product.x, product.m * product.x.values.row_stride, product.m, product.k, true),
      operand_of(product.w[0], product.w[0].values.outer_stride, product.n, product.k, given.transpose_rhs),
      product.bias[0], product.out, product.batch, product.k};
  arguments.row_tiles = (product.m - 1) / given.block_m + 1;
  arguments.column_tiles = (product.n - 1) / given.block_n + 1;
  const int64_t tiles = int64_t{product.batch} * arguments.row_tiles * arguments.column_tiles;
  require(tiles <= INT32_MAX, "got a config that needs too many tiles");
  arguments.tiles = tiles;
  return arguments;
}

// A kernel is loaded once on each device, and stays.
const Kernel& kernel_of(const HipAttributes& given) {
  static std::mutex one_thread;
  static std::map<std::pair<int, std::string>, Kernel> kernels;
  const std::lock_guard lock(one_thread);
  const std::pair key(current_device(), std::string(given.digest));
  return kernels.try_emplace(key, given.image, BlockSize{given.threads, given.shared_bytes}).first->second;
}

ffi::Error on_stream(void* stream, ffi::RemainingArgs buffers, ffi::Result<ffi::AnyBuffer> out, HipAttributes given) {
  return handle(buffers, *out, given, [&](const Call& call) {
    Arguments arguments = arguments_of(call, given);
    try {
      const Kernel& kernel = kernel_of(given);
      arguments.blocks = lesser<uint32_t>(arguments.tiles, given.cores * greater(kernel.blocks_per_core, 1));
      kernel.launch(arguments, stream);
    } catch (const std::runtime_error& fault) {
      return ffi::Error::Internal(std::string("pallas_gemm hip: ") + fault.what());
    }
    return ffi::Error::Success();
  });
}

}  // namespace
}  // namespace pallas_gemm::hip

const char* pallas_gemm_fault() { return nullptr; }

#define PG_PRODUCT RemainingArgs().Ret<xla::ffi::AnyBuffer>().Attrs<pallas_gemm::HipAttributes>()
#if defined(PG_ROCM) || defined(PG_CUDA)
XLA_FFI_DEFINE_HANDLER_SYMBOL(pallas_gemm_product, pallas_gemm::hip::on_stream,
                              xla::ffi::Ffi::Bind().Ctx<xla::ffi::PlatformStream<void*>>().PG_PRODUCT);
#else
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    pallas_gemm_product, [](auto... call) { return pallas_gemm::hip::on_stream(nullptr, call...); },
    xla::ffi::Ffi::Bind().PG_PRODUCT);
#endif
