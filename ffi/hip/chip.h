// All that differs between gfx942, gfx950 and Hopper: first their instructions, and then which lane holds what.
// A compiler for the CPU gets the instructions from simulated_chip.h, and the rest from here.
#pragma once

#include "arguments.h"

#if defined(__gfx942__) || defined(__gfx950__)
#define PG_CDNA
#endif

namespace pallas_gemm::hip {

#ifdef PG_CDNA
constexpr int kLanes = 64, kChiplets = 8;
#else
constexpr int kLanes = 32, kChiplets = 1;
#endif

// Neighbouring registers. clang would move arrays of structs to LDS, and nvcc has no vector types.
#ifdef __CUDACC__
template <typename T, int kCount>
struct alignas(sizeof(T) * kCount) Pack {
  T at[kCount];
  PG_DEVICE T& operator[](int index) { return at[index]; }
  PG_DEVICE T operator[](int index) const { return at[index]; }
};
#else
template <typename T, int kCount>
using Pack [[gnu::vector_size(sizeof(T) * kCount)]] = T;
#endif

using Vector = Pack<uint32_t, 4>;  // Eight 16-bit elements.
using Quad = Pack<float, 4>;

// Counters only grow, and may wrap.
PG_DEVICE bool has_reached(uint32_t count, uint32_t target) { return static_cast<int32_t>(count - target) >= 0; }

}  // namespace pallas_gemm::hip

#if !defined(__HIP__) && !defined(__CUDACC__)
#include "simulated_chip.h"
#endif

namespace pallas_gemm::hip {

#if defined(__HIP__)

#define PG_KERNEL(name, threads, Shared, run)                                                                       \
  extern "C" __attribute__((global, amdgpu_flat_work_group_size(threads, threads))) void name(Arguments arguments) { \
    run(arguments, *reinterpret_cast<Shared*>(shared_memory));                                                      \
  }
extern __attribute__((shared)) Vector shared_memory[];

PG_DEVICE uint32_t block() { return __builtin_amdgcn_workgroup_id_x(); }
PG_DEVICE uint32_t lane() { return __builtin_amdgcn_workitem_id_x() % kLanes; }
PG_DEVICE uint32_t warp() { return __builtin_amdgcn_readfirstlane(__builtin_amdgcn_workitem_id_x() / kLanes); }

PG_DEVICE void sync_block() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
  __builtin_amdgcn_s_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

PG_DEVICE void sync_warp() {
  __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
  __builtin_amdgcn_wave_barrier();
  __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

PG_DEVICE void count_up(uint32_t* counter) {
  __hip_atomic_fetch_add(counter, 1, __ATOMIC_RELEASE, __HIP_MEMORY_SCOPE_WORKGROUP);
}

PG_DEVICE uint32_t peek(uint32_t* counter) {
  return __builtin_amdgcn_readfirstlane(__hip_atomic_load(counter, __ATOMIC_ACQUIRE, __HIP_MEMORY_SCOPE_WORKGROUP));
}

PG_DEVICE void pause(const uint32_t*) { __builtin_amdgcn_s_sleep(1); }
PG_DEVICE void note_access(const void*, int) {}

template <Type kType>
PG_DEVICE uint32_t rounded(float value) {
  return kType == Type::kBfloat16 ? to_bfloat16(value) : __builtin_bit_cast(uint16_t, static_cast<_Float16>(value));
}

#define PG_MFMA(name, Element, count)                                            \
  __builtin_amdgcn_mfma_f32_##name(__builtin_bit_cast(Pack<Element, count>, a), \
                                   __builtin_bit_cast(Pack<Element, count>, b), c, 0, 0, 0)
#ifdef __gfx950__
template <Type kType>
PG_DEVICE Quad mfma_16x16x32(Vector a, Vector b, Quad c) {
  return kType == Type::kBfloat16 ? PG_MFMA(16x16x32_bf16, __bf16, 8) : PG_MFMA(16x16x32_f16, _Float16, 8);
}
#else
template <Type kType>
PG_DEVICE Quad mfma_16x16x16(Pack<uint32_t, 2> a, Pack<uint32_t, 2> b, Quad c) {
  return kType == Type::kBfloat16 ? PG_MFMA(16x16x16bf16_1k, short, 4) : PG_MFMA(16x16x16f16, _Float16, 4);
}
#endif

#elif defined(__CUDACC__)

#define PG_KERNEL(name, threads, Shared, run)                                                               \
  extern "C" __global__ void __launch_bounds__(threads, 1) name(const __grid_constant__ Arguments arguments) { \
    run(arguments, *reinterpret_cast<Shared*>(shared_memory));                                              \
  }
extern __shared__ Vector shared_memory[];

PG_DEVICE uint32_t block() { return blockIdx.x; }
PG_DEVICE uint32_t lane() { return threadIdx.x % kLanes; }
PG_DEVICE uint32_t warp() { return threadIdx.x / kLanes; }
PG_DEVICE void sync_block() { __syncthreads(); }
PG_DEVICE void sync_warp() { __syncwarp(); }

PG_DEVICE void count_up(uint32_t* counter) {
  asm volatile("red.release.cta.shared.add.u32 [%0], 1;" ::"r"(uint32_t(__cvta_generic_to_shared(counter))) : "memory");
}

PG_DEVICE uint32_t peek(uint32_t* counter) {
  uint32_t count;
  asm volatile("ld.acquire.cta.shared.u32 %0, [%1];"
               : "=r"(count)
               : "r"(uint32_t(__cvta_generic_to_shared(counter)))
               : "memory");
  return count;
}

PG_DEVICE void pause(const uint32_t*) { __nanosleep(32); }
PG_DEVICE void note_access(const void*, int) {}

template <Type kType>
PG_DEVICE uint32_t rounded(float value) {
  return kType == Type::kBfloat16 ? to_bfloat16(value) : to_float16(value);
}

#define PG_MMA(type)                                                                                \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                               \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"               \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                     \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
template <Type kType>
PG_DEVICE Quad mma_m16n8k16(Vector a, Pack<uint32_t, 2> b, Quad c) {
  if constexpr (kType == Type::kBfloat16) {
    PG_MMA("bf16");
  } else {
    PG_MMA("f16");
  }
  return c;
}

#endif

// A warp multiplies 16 lines of `x` by 16 of `w`, 32 terms at a time. A lane has `kParts` vectors of each, and as
// many quads of the sums. The terms are not in the instruction's order, which is harmless as both operands agree.
constexpr int kParts = 64 / kLanes;
constexpr int kRun = 4 / kParts;  // So many of a quad's sums are neighbours in a row.

struct Fragment {
  Vector part[kParts];
};

struct Sums {
  Quad part[kParts];
};

#ifdef PG_CDNA

PG_DEVICE int line_of_vector(int) { return lane() % 16; }
PG_DEVICE int place_of_vector() { return lane() / 16; }  // Among the four vectors of its line.
PG_DEVICE int row_of_sum(int, int) { return lane() % 16; }
PG_DEVICE int column_of_sum(int, int index) { return lane() / 16 * 4 + index; }

// MFMA gives a lane four rows of one column. With `w` as its first operand, they are four columns of one row.
template <Type kType>
PG_DEVICE void multiply(const Fragment& x, const Fragment& w, Sums& sums) {
  const Vector a = w.part[0], b = x.part[0];
#ifdef __gfx950__
  sums.part[0] = mfma_16x16x32<kType>(a, b, sums.part[0]);
#else
  using Half = Pack<uint32_t, 2>;
  sums.part[0] = mfma_16x16x16<kType>(Half{a[0], a[1]}, Half{b[0], b[1]}, sums.part[0]);
  sums.part[0] = mfma_16x16x16<kType>(Half{a[2], a[3]}, Half{b[2], b[3]}, sums.part[0]);
#endif
}

#else

PG_DEVICE int line_of_vector(int part) { return lane() / 4 + 8 * part; }
PG_DEVICE int place_of_vector() { return lane() % 4; }
PG_DEVICE int row_of_sum(int, int index) { return lane() / 4 + index / 2 * 8; }
PG_DEVICE int column_of_sum(int part, int index) { return 8 * part + lane() % 4 * 2 + index % 2; }

template <Type kType>
PG_DEVICE void multiply(const Fragment& x, const Fragment& w, Sums& sums) {
  PG_UNROLLED(half, 2) PG_UNROLLED(part, kParts) {
    const int low = 2 * half, high = low + 1;
    const Vector a = {x.part[0][low], x.part[1][low], x.part[0][high], x.part[1][high]};
    sums.part[part] = mma_m16n8k16<kType>(a, Pack<uint32_t, 2>{w.part[part][low], w.part[part][high]}, sums.part[part]);
  }
}

#endif

}  // namespace pallas_gemm::hip
