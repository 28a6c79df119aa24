// The element types, and their conversions. It uses no header of CUDA, ROCm or the C library, so that every
// compiler can read it.
#pragma once

#include <stdint.h>

#ifdef __CUDACC__
#define PG_INLINE __host__ __device__ __forceinline__
#define PG_OUTLINE inline __host__ __device__ __noinline__
#define PG_DEVICE __device__ __forceinline__
#elif defined(__HIP__)
#define PG_INLINE inline __attribute__((device, always_inline))
#define PG_DEVICE PG_INLINE
#else
#define PG_INLINE inline
#define PG_OUTLINE inline
#define PG_DEVICE inline
#endif

#define PG_UNROLLED(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)
#define PG_EXPORT extern "C" __attribute__((visibility("default")))

namespace pallas_gemm {

constexpr float kNan = __builtin_nanf("");

enum class Type : int32_t { kFloat32, kBfloat16, kFloat16, kE4m3, kE5m2, kInteger32, kByte };

PG_INLINE int bytes_of(Type type) {
  if (type == Type::kFloat32 || type == Type::kInteger32) return 4;
  return type == Type::kBfloat16 || type == Type::kFloat16 ? 2 : 1;
}

template <typename T>
PG_INLINE T lesser(T a, T b) { return a < b ? a : b; }

template <typename T>
PG_INLINE T greater(T a, T b) { return a > b ? a : b; }

// One value of any type: a float as float32, and a boolean as 0 or 1.
struct Word {
  uint32_t bits;

  Word() = default;
  PG_INLINE Word(uint32_t value) : bits(value) {}
  PG_INLINE Word(int32_t value) : bits(value) {}
  PG_INLINE Word(bool value) : bits(value) {}
  PG_INLINE Word(float value) {
#ifdef __CUDA_ARCH__
    bits = __float_as_uint(value);
#else
    __builtin_memcpy(&bits, &value, 4);
#endif
  }
  PG_INLINE float f() const {
#ifdef __CUDA_ARCH__
    return __uint_as_float(bits);
#else
    float value;
    __builtin_memcpy(&value, &bits, 4);
    return value;
#endif
  }
  PG_INLINE int32_t i() const { return static_cast<int32_t>(bits); }
  PG_INLINE uint32_t u() const { return bits; }
};

PG_INLINE float from_bfloat16(uint32_t bits) { return Word(bits << 16).f(); }

PG_INLINE float from_float16(uint32_t bits) {
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(static_cast<uint16_t>(bits)));
  return value;
#else
  const uint32_t low = bits & 0x7FFF;
  const Word magnitude = low < 0x400 ? Word(low * 0x1p-24f) : Word((low << 13) + ((low < 0x7C00 ? 112u : 224u) << 23));
  return Word(magnitude.u() | (bits & 0x8000) << 16).f();
#endif
}

// The narrower floats are float16 with their fields moved over, times a power of two.
PG_INLINE float from_e4m3(uint32_t bits) {
  return (bits & 0x7F) == 0x7F ? kNan : from_float16((bits & 0x80) << 8 | (bits & 0x7F) << 7) * 0x1p8f;
}

PG_INLINE float from_e2m1(uint32_t bits) { return from_float16((bits & 8) << 12 | (bits & 7) << 9) * 0x1p14f; }

// 2^-127 is subnormal, which XLA's CPU threads read as zero.
PG_INLINE float times_e8m0(float value, uint32_t bits) {
  return bits == 0xFF ? kNan : bits == 0 ? value * 0.5f * 0x1p-126f : value * Word(bits << 23).f();
}

PG_INLINE uint32_t to_bfloat16(float value) {
#if __CUDA_ARCH__ >= 800
  uint16_t bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  const uint32_t bits = Word(value).u();
  return value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
#endif
}

PG_INLINE uint32_t to_float16(float value) {
#ifdef __CUDA_ARCH__
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  const uint32_t sign = Word(value).u() >> 16 & 0x8000, bits = Word(value).u() & 0x7FFFFFFF;
  if (value != value) return 0x7FFF;
  if (Word(bits).f() < 0x1p-14f) return sign | static_cast<uint32_t>(__builtin_rintf(Word(bits).f() * 0x1p24f));
  return sign | lesser<uint32_t>(((bits + 0xFFF + (bits >> 13 & 1)) >> 13) - (112 << 10), 0x7C00);
#endif
}

PG_INLINE Word read(Type type, const void* data, int64_t index) {
  switch (bytes_of(type)) {
    case 4:
      return static_cast<const uint32_t*>(data)[index];
    case 2: {
      const uint32_t bits = static_cast<const uint16_t*>(data)[index];
      return type == Type::kBfloat16 ? from_bfloat16(bits) : from_float16(bits);
    }
    default: {
      const uint32_t bits = static_cast<const uint8_t*>(data)[index];
      if (type == Type::kByte) return bits;
      return type == Type::kE4m3 ? from_e4m3(bits) : from_float16(bits << 8);
    }
  }
}

// For the types of a result: float32, bfloat16 and float16.
PG_INLINE void write(Type type, void* data, int64_t index, Word value) {
  if (type == Type::kFloat32) {
    static_cast<uint32_t*>(data)[index] = value.u();
  } else {
    static_cast<uint16_t*>(data)[index] = type == Type::kBfloat16 ? to_bfloat16(value.f()) : to_float16(value.f());
  }
}

}  // namespace pallas_gemm
