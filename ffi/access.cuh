// The loads and stores of global memory that both kernels use.
#pragma once

#include "layout.h"

namespace pallas_gemm {

struct Run {
  Word at[kColumns];
};

// The first `count` of a run of elements. All the loads are in flight before the first is used.
PG_DEVICE Run gather(Type type, const void* data, int64_t start, int64_t stride, int count) {
  Run run;
  const auto take = [&](const auto* from) {
    PG_UNROLLED(j, kColumns) {
      run.at[j] = j < count ? static_cast<uint32_t>(*from) : 0u;
      from += stride;
    }
  };
  if (type == Type::kByte) {
    take(static_cast<const uint8_t*>(data) + start);
  } else if (bytes_of(type) == 4) {
    take(static_cast<const uint32_t*>(data) + start);
  } else {
    take(static_cast<const uint16_t*>(data) + start);
    const bool is_bfloat16 = type == Type::kBfloat16;
    PG_UNROLLED(j, kColumns) run.at[j] = is_bfloat16 ? from_bfloat16(run.at[j].u()) : from_float16(run.at[j].u());
  }
  return run;
}

PG_DEVICE uint32_t pair_of_bfloat16(Word low, Word high) {
#if __CUDA_ARCH__ >= 800
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high.f()), "f"(low.f()));
  return pair;
#else
  return to_bfloat16(low.f()) | to_bfloat16(high.f()) << 16;
#endif
}

PG_DEVICE uint32_t pair_of_float16(Word low, Word high) { return to_float16(low.f()) | to_float16(high.f()) << 16; }

// nvcc splits some plain assignments of 16 bytes into four stores.
PG_DEVICE void store_whole(uint4* to, uint4 four) {
#ifdef __CUDA_ARCH__
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(to), "r"(four.x), "r"(four.y), "r"(four.z), "r"(four.w));
#else
  *to = four;
#endif
}

}  // namespace pallas_gemm
