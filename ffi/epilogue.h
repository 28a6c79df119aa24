// An epilogue is code for a machine with one register, so one build of the kernel runs them all.
// Each instruction sets `a = operation(a, b)`. pallas_gemm/_backends/ffi/assembler.py writes the code.
#pragma once

#include <math.h>

#include "product.h"

namespace pallas_gemm {

PG_INLINE float logistic(float value) {
#ifdef __CUDA_ARCH__
  return __fdividef(1.0f, 1.0f + __expf(-value));
#else
  return 1.0f / (1.0f + expf(-value));
#endif
}

// Where C++ leaves a result undefined, these give XLA's.
PG_INLINE Word quotient(int32_t a, int32_t b) { return b == 0 ? Word(-1) : b == -1 ? Word(0u - a) : Word(a / b); }
PG_INLINE Word remainder_of(int32_t a, int32_t b) { return b == 0 ? a : b == -1 ? 0 : a % b; }
PG_INLINE Word to_signed(float a) {
  return a != a ? 0 : a >= 0x1p31f ? INT32_MAX : static_cast<int32_t>(fmaxf(a, -0x1p31f));
}
PG_INLINE Word to_unsigned(float a) { return a >= 0x1p32f ? UINT32_MAX : a > 0 ? static_cast<uint32_t>(a) : 0u; }

// A name ends in the type of its inputs: f for float, i for signed, and u for unsigned or where that makes no odds.
// The kernel holds a copy of each common operation for every element, and calls a function for the rare ones.
#define PG_COMMON_OPERATIONS(X)                                  \
  X(add_f, a.f() + b.f())                                        \
  X(sub_f, a.f() - b.f())                                        \
  X(mul_f, a.f() * b.f())                                        \
  X(max_f, a.f() > b.f() || a.f() != a.f() ? a : b)              \
  X(min_f, a.f() < b.f() || a.f() != a.f() ? a : b)              \
  X(eq_f, a.f() == b.f())                                        \
  X(ne_f, a.f() != b.f())                                        \
  X(lt_f, a.f() < b.f())                                         \
  X(le_f, a.f() <= b.f())                                        \
  X(gt_f, a.f() > b.f())                                         \
  X(ge_f, a.f() >= b.f())                                        \
  X(neg_f, -a.f())                                               \
  X(abs_f, fabsf(a.f()))                                         \
  X(exp_f, expf(a.f()))                                          \
  X(tanh_f, tanhf(a.f()))                                        \
  X(logistic_f, logistic(a.f()))                                 \
  X(as_bfloat16_f, from_bfloat16(to_bfloat16(a.f())))            \
  X(as_float16_f, from_float16(to_float16(a.f())))               \
  X(mul_u, a.u() * b.u())                                        \
  X(xor_u, a.u() ^ b.u())

#define PG_RARE_OPERATIONS(X)                                    \
  X(div_f, a.f() / b.f())                                        \
  X(pow_f, powf(a.f(), b.f()))                                   \
  X(atan2_f, atan2f(a.f(), b.f()))                               \
  X(ceil_f, ceilf(a.f()))                                        \
  X(floor_f, floorf(a.f()))                                      \
  X(round_f, roundf(a.f()))                                      \
  X(round_even_f, rintf(a.f()))                                  \
  X(sin_f, sinf(a.f()))                                          \
  X(cos_f, cosf(a.f()))                                          \
  X(erf_f, erff(a.f()))                                          \
  X(erfc_f, erfcf(a.f()))                                        \
  X(exp2_f, exp2f(a.f()))                                        \
  X(expm1_f, expm1f(a.f()))                                      \
  X(log_f, logf(a.f()))                                          \
  X(log1p_f, log1pf(a.f()))                                      \
  X(sqrt_f, sqrtf(a.f()))                                        \
  X(rsqrt_f, 1.0f / sqrtf(a.f()))                                \
  X(sign_f, a.f() > 0 ? 1.0f : a.f() < 0 ? -1.0f : a.f())        \
  X(is_finite_f, fabsf(a.f()) < INFINITY)                        \
  X(as_signed_f, to_signed(a.f()))                               \
  X(as_unsigned_f, to_unsigned(a.f()))                           \
  X(as_float_i, static_cast<float>(a.i()))                       \
  X(abs_i, a.i() < 0 ? 0u - a.u() : a.u())                       \
  X(sign_i, (a.i() > 0) - (a.i() < 0))                           \
  X(div_i, quotient(a.i(), b.i()))                               \
  X(rem_i, remainder_of(a.i(), b.i()))                           \
  X(max_i, greater(a.i(), b.i()))                                \
  X(min_i, lesser(a.i(), b.i()))                                 \
  X(lt_i, a.i() < b.i())                                         \
  X(le_i, a.i() <= b.i())                                        \
  X(gt_i, a.i() > b.i())                                         \
  X(ge_i, a.i() >= b.i())                                        \
  X(as_float_u, static_cast<float>(a.u()))                       \
  X(abs_u, a)                                                    \
  X(sign_u, a.u() != 0)                                          \
  X(div_u, b.u() ? a.u() / b.u() : UINT32_MAX)                   \
  X(rem_u, b.u() ? a.u() % b.u() : a.u())                        \
  X(max_u, greater(a.u(), b.u()))                                \
  X(min_u, lesser(a.u(), b.u()))                                 \
  X(lt_u, a.u() < b.u())                                         \
  X(le_u, a.u() <= b.u())                                        \
  X(gt_u, a.u() > b.u())                                         \
  X(ge_u, a.u() >= b.u())                                        \
  X(eq_u, a.u() == b.u())                                        \
  X(ne_u, a.u() != b.u())                                        \
  X(add_u, a.u() + b.u())                                        \
  X(sub_u, a.u() - b.u())                                        \
  X(neg_u, 0u - a.u())                                           \
  X(and_u, a.u() & b.u())                                        \
  X(or_u, a.u() | b.u())                                         \
  X(shift_left_u, b.u() < 32 ? a.u() << b.u() : 0u)              \
  X(shift_right_logical_u, b.u() < 32 ? a.u() >> b.u() : 0u)     \
  X(shift_right_arithmetic_u, a.i() >> lesser(b.u(), 31u))

// `load` sets `a = b`, and `save` copies `a` to a slot.
#define PG_OPERATIONS(X) X(load, b) X(save, a) PG_COMMON_OPERATIONS(X) PG_RARE_OPERATIONS(X)

#define PG_ENUMERATOR(name, result) name,
enum class Operation : uint16_t { PG_OPERATIONS(PG_ENUMERATOR) kCount };

#define PG_NAME(name, result) #name " "
constexpr char kOperationNames[] = PG_OPERATIONS(PG_NAME);

PG_OUTLINE Word apply(Operation operation, Word a, Word b) {
#define PG_RETURN(name, result) \
  case Operation::name:         \
    return result;
  switch (operation) {
    PG_OPERATIONS(PG_RETURN)
    default:
      return a;
  }
}

// Where `b` comes from. The order is that of `Source` in assembler.py.
enum class Source : uint16_t { kNone, kConstant, kSlot, kArray, kPerExpert, kRow, kColumn, kCount };

struct Instruction {
  Operation operation;
  Source source;
  uint32_t argument;  // A constant's bits, or the number of a slot or an operand.
};

constexpr int kMaxInstructions = 256, kMaxOperands = 16, kMaxSlots = 11;

// It starts with the accumulator in `a`. If there are two, up is in `a` and gate in slot 0.
struct Epilogue {
  int length, slots;
  View operands[kMaxOperands];
  Instruction code[kMaxInstructions];
};

}  // namespace pallas_gemm
