// The signature that all handlers share, and the checks that turn a call into a Product.
// pallas_gemm/_backends/native/call.py is the other side.
#pragma once

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string>

#include "epilogue.h"
#include "xla/ffi/api/ffi.h"

namespace pallas_gemm {

namespace ffi = xla::ffi;

// What each argument is, in the order of `Role` in call.py. Scales follow the values that they belong to.
enum class Role : int32_t { kX, kW, kScales, kGlobalScale, kBias, kOperand, kFill, kSizes, kOffsets, kIds, kActive };
enum class Gating : int32_t { kNone, kHalves, kInterleaved };

struct Attributes {
  ffi::Span<const int32_t> roles;
  ffi::Span<const int32_t> blocks;  // For each argument of scales, the logarithms of a block's lines and its K.
  ffi::Span<const int32_t> plane_splits;
  ffi::Span<const uint32_t> code;  // Operation, source and argument of each instruction.
  int32_t k, experts, groups, size_cap;
  Gating gating;
  bool transpose_rhs, transpose_out;
};

struct FfiAttributes : Attributes {
  int32_t tile_m, tile_k, warps;
};

}  // namespace pallas_gemm

XLA_FFI_REGISTER_ENUM_ATTR_DECODING(pallas_gemm::Gating);

#define PG_MEMBER(Struct, name) ::xla::ffi::StructMember<decltype(pallas_gemm::Struct::name)>(#name)
#define PG_COMMON_MEMBERS                                                                             \
  PG_MEMBER(Attributes, roles), PG_MEMBER(Attributes, blocks), PG_MEMBER(Attributes, plane_splits),   \
      PG_MEMBER(Attributes, code), PG_MEMBER(Attributes, k), PG_MEMBER(Attributes, experts),          \
      PG_MEMBER(Attributes, groups), PG_MEMBER(Attributes, size_cap), PG_MEMBER(Attributes, gating),  \
      PG_MEMBER(Attributes, transpose_rhs), PG_MEMBER(Attributes, transpose_out)

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(pallas_gemm::FfiAttributes, PG_COMMON_MEMBERS, PG_MEMBER(FfiAttributes, tile_m),
                                      PG_MEMBER(FfiAttributes, tile_k), PG_MEMBER(FfiAttributes, warps));

namespace pallas_gemm {

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

inline Type type_of(const ffi::AnyBuffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::F32: return Type::kFloat32;
    case ffi::BF16: return Type::kBfloat16;
    case ffi::F16: return Type::kFloat16;
    case ffi::F8E4M3FN: return Type::kE4m3;
    case ffi::F8E5M2: return Type::kE5m2;
    case ffi::S32: case ffi::U32: return Type::kInteger32;
    case ffi::PRED: case ffi::U8: case ffi::F8E8M0FNU: return Type::kByte;
    default: throw std::invalid_argument("got an array of a type that the kernel cannot read");
  }
}

using Triple = std::array<int64_t, 3>;  // For the outer axis, the rows and the columns.
constexpr Triple kAsStored = {0, 1, 2}, kTransposed = {0, 2, 1}, kPlanesFirst = {1, 0, 2};

// A view of `sizes`, whose axes are stored at `axes`. A stored axis of size 1 broadcasts.
inline View view_of(const ffi::AnyBuffer& buffer, Triple axes, Triple sizes) {
  const auto stored = buffer.dimensions();
  require(stored.size() == 3, "got an array without three axes");
  const Triple stored_strides = {stored[1] * stored[2], stored[2], 1};
  Triple strides;
  for (int axis = 0; axis < 3; ++axis) {
    const int64_t size = stored[axes[axis]];
    require(size == sizes[axis] || size == 1, "got an array whose shape does not fit the product");
    strides[axis] = size == 1 ? 0 : stored_strides[axes[axis]];
  }
  const Type type = type_of(buffer);
  const auto starts = reinterpret_cast<intptr_t>(buffer.untyped_data()) | (strides[0] | strides[1]) * bytes_of(type);
  return {buffer.untyped_data(), strides[0], strides[1], strides[2], type, strides[2] == 1 && starts % 16 == 0};
}

inline View side_view_of(const ffi::AnyBuffer& buffer, Triple axes, Triple sizes) {
  require(type_of(buffer) != Type::kE4m3 && type_of(buffer) != Type::kE5m2, "got float8 beside x and w");
  return view_of(buffer, axes, sizes);
}

inline const int32_t* integers_of(const ffi::AnyBuffer& buffer, int64_t count) {
  require(buffer.element_type() == ffi::S32 && static_cast<int64_t>(buffer.element_count()) == count,
          "got groups that are not int32, or not of the stated number");
  return static_cast<const int32_t*>(buffer.untyped_data());
}

// Holds a checked call. The constructor throws std::invalid_argument for a call that call.py would not make.
class Call {
 public:
  Product product = {};
  Epilogue epilogue = {};

  Call(ffi::RemainingArgs arguments, const ffi::AnyBuffer& out, const Attributes& attributes) : given_(attributes) {
    read_sizes(out);
    require(arguments.size() == given_.roles.size(), "got arguments and roles of different numbers");
    for (size_t index = 0; index < arguments.size(); ++index) {
      const auto buffer = arguments.get<ffi::AnyBuffer>(index);
      require(buffer.has_value(), "got an argument that is not an array");
      read_argument(static_cast<Role>(given_.roles[index]), *buffer);
    }
    require(has_x_ && weights_ > 0, "got no x or no w");
    require(!given_.groups || product.groups.sizes || product.groups.offsets, "got groups with no sizes or offsets");
    if (product.parts == 2) split_gate_and_up();
    read_code();
  }

 private:
  const Attributes& given_;
  bool has_x_ = false;
  int weights_ = 0, biases_ = 0, operands_ = 0, scales_ = 0;
  int64_t operand_outers_[kMaxOperands];
  Factor* factor_ = nullptr;  // The latest, with its axes and sizes.
  Triple factor_axes_, factor_sizes_;

  Triple out_axes() const { return given_.transpose_out ? kTransposed : kAsStored; }

  void read_sizes(const ffi::AnyBuffer& out) {
    const auto stored = out.dimensions();
    require(stored.size() == 3, "got a result without three axes");
    const int64_t batch = stored[0], m = stored[out_axes()[1]], n = stored[out_axes()[2]];
    require(greater<int64_t>(greater(batch * m, n), given_.k) <= 1 << 30, "got an axis that is longer than 2^30");
    require(given_.k >= 0 && given_.groups >= 0, "got a negative size");
    require(given_.groups ? batch == 1 : given_.experts == 1 || given_.experts == batch, "got a batch that w lacks");
    product.batch = batch, product.m = m, product.n = n, product.k = given_.k;
    product.parts = given_.gating == Gating::kNone ? 1 : 2;
    product.groups.count = given_.groups, product.groups.experts = given_.experts;
    product.groups.size_cap = given_.size_cap;
    product.out = view_of(out, out_axes(), {batch, m, n});
    require(product.out.type <= Type::kFloat16, "got a result that is not float32, bfloat16 or float16");
    require(given_.plane_splits.size() < kMaxPlanes, "got too many planes");
    for (const int split : given_.plane_splits) {
      require(split >= product.plane_bounds[product.planes] && split <= n, "got plane splits that fall, or pass N");
      product.plane_bounds[++product.planes] = split;
    }
    product.plane_bounds[++product.planes] = n;
  }

  void read_argument(Role role, const ffi::AnyBuffer& buffer) {
    Groups& groups = product.groups;
    switch (role) {
      case Role::kX:
        has_x_ = true;
        return read_factor(product.x, buffer, kPlanesFirst, {product.planes, product.batch * product.m, product.k});
      case Role::kW: {
        require(weights_ < product.parts, "got too many arrays of weights");
        const Triple sizes = {groups.experts, stored_width(Role::kW), product.k};
        return read_factor(product.w[weights_++], buffer, given_.transpose_rhs ? kAsStored : kTransposed, sizes);
      }
      case Role::kScales: return read_scales(buffer);
      case Role::kGlobalScale:
        require(factor_, "got a global scale before any values");
        factor_->global_scale = view_of(buffer, factor_axes_, {factor_sizes_[0], factor_sizes_[1], 1});
        return;
      case Role::kBias:
        require(biases_ < product.parts, "got too many biases");
        product.bias[biases_++] = side_view_of(buffer, kAsStored, {groups.experts, 1, stored_width(Role::kBias)});
        return;
      case Role::kOperand: return read_operand(buffer);
      case Role::kFill: product.fill = side_view_of(buffer, out_axes(), {1, product.m, product.n}); return;
      case Role::kSizes: groups.sizes = integers_of(buffer, groups.count); return;
      case Role::kOffsets: groups.offsets = integers_of(buffer, groups.count + int64_t{1}); return;
      case Role::kIds: groups.ids = integers_of(buffer, groups.count); return;
      case Role::kActive: groups.active = integers_of(buffer, 1); return;
    }
    throw std::invalid_argument("got an unknown role");
  }

  // A lone array holds the columns of gate and up.
  int64_t stored_width(Role role) const {
    const auto arrays = std::count(given_.roles.begin(), given_.roles.end(), static_cast<int32_t>(role));
    return int64_t{product.n} * product.parts / arrays;
  }

  void read_factor(Factor& factor, const ffi::AnyBuffer& buffer, Triple axes, Triple sizes) {
    factor_ = &factor, factor_axes_ = axes, factor_sizes_ = sizes;
    if (type_of(buffer) == Type::kByte) sizes[2] = (sizes[2] + 1) / 2;
    factor.values = view_of(buffer, axes, sizes);
    factor.line_step = 1;
  }

  void read_scales(const ffi::AnyBuffer& buffer) {
    require(factor_ && given_.blocks.size() >= 2u * ++scales_, "got scales without values or a block size");
    const int lines = factor_->block_lines_log2 = given_.blocks[2 * scales_ - 2];
    const int k = factor_->block_k_log2 = given_.blocks[2 * scales_ - 1];
    require(lines >= 0 && lines < 31 && k >= 0 && k < 31, "got a block size out of range");
    const Triple sizes = {factor_sizes_[0], -(-factor_sizes_[1] >> lines), -(-factor_sizes_[2] >> k)};
    factor_->scales = view_of(buffer, factor_axes_, sizes);
  }

  // Whether it is led by the batch or by the experts shows in the code, so `read_code` checks that axis.
  void read_operand(const ffi::AnyBuffer& buffer) {
    require(operands_ < kMaxOperands && buffer.dimensions().size() == 3, "got too many operands, or a misshapen one");
    const int64_t outer = operand_outers_[operands_] = buffer.dimensions()[0];
    epilogue.operands[operands_++] = side_view_of(buffer, kAsStored, {outer, product.m, product.n});
  }

  void split_gate_and_up() {
    const bool halves = given_.gating == Gating::kHalves;
    const int up = halves ? product.n : 1, step = halves ? 1 : 2;
    if (weights_ == 1) {
      product.w[0].line_step = step;
      product.w[1] = product.w[0];
      product.w[1].first_line = up;
    }
    if (biases_ == 1) {
      View& gate = product.bias[0];
      const int64_t up_bytes = up * gate.column_stride * bytes_of(gate.type);
      gate.column_stride *= step;
      gate.aligned &= halves && up_bytes % 16 == 0;
      product.bias[1] = gate;
      product.bias[1].data = static_cast<char*>(gate.data) + up_bytes;
    }
  }

  void read_code() {
    const auto& code = given_.code;
    require(code.size() % 3 == 0 && code.size() <= 3 * kMaxInstructions, "got code that is cut short or too long");
    epilogue.slots = product.parts - 1;
    for (size_t at = 0; at < code.size(); at += 3) {
      require(code[at] < static_cast<uint32_t>(Operation::kCount), "got an unknown operation");
      require(code[at + 1] < static_cast<uint32_t>(Source::kCount), "got an unknown source");
      const Instruction next = {static_cast<Operation>(code[at]), static_cast<Source>(code[at + 1]), code[at + 2]};
      if (next.source == Source::kSlot || next.operation == Operation::save) {
        require(next.argument < kMaxSlots, "got too many slots");
        epilogue.slots = greater<int>(epilogue.slots, next.argument + 1);
      }
      if (next.source == Source::kArray || next.source == Source::kPerExpert) {
        require(next.argument < static_cast<uint32_t>(operands_), "got code that reads a missing operand");
        const int64_t outer = operand_outers_[next.argument];
        require(outer == 1 || outer == (next.source == Source::kArray ? product.batch : given_.experts),
                "got an operand whose shape does not fit the product");
      }
      epilogue.code[epilogue.length++] = next;
    }
  }
};

// Checks a call, and passes it to `run` unless the result is empty.
template <typename Run>
ffi::Error handle(ffi::RemainingArgs arguments, const ffi::AnyBuffer& out, const Attributes& attributes, Run run) {
  try {
    const Call call(arguments, out, attributes);
    return out.element_count() ? run(call) : ffi::Error::Success();
  } catch (const std::invalid_argument& fault) {
    return ffi::Error::InvalidArgument(std::string("pallas_gemm ffi: ") + fault.what());
  }
}

}  // namespace pallas_gemm

// The operations in the order of their numbers, so that Python needs no copy of the list.
PG_EXPORT const char* pallas_gemm_operations() { return pallas_gemm::kOperationNames; }

// Each library defines these two. The first says why the library cannot work on this machine, or is null.
PG_EXPORT const char* pallas_gemm_fault();
PG_EXPORT XLA_FFI_Error* pallas_gemm_product(XLA_FFI_CallFrame* call_frame);
