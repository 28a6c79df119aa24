// The instructions of chip.h on the CPU, for `testing.simulate`. chip.h includes it.
// The matrix instructions follow their makers' descriptions, and use none of the kernel's functions for lanes.
#pragma once

#include "../coroutines.h"

namespace pallas_gemm::hip {

struct Simulation {
  const Arguments* arguments;
  uint32_t block;
  const char* fault;
  float a[Block::kMaxThreads / kLanes][2][16][32], b[Block::kMaxThreads / kLanes][2][16][32];  // Two for each warp.
  bool turn[Block::kMaxThreads];                                                               // Which of the two.
};
inline thread_local Simulation* simulation;

// Returns what went wrong, or null. Blocks run one after another, and shared memory starts as NaN, which
// in a counter is a large count.
template <typename Shared>
const char* simulate(void (*run)(const Arguments&, Shared&), const Arguments& arguments, int threads) {
  Block block(threads, kLanes);
  Simulation* const own = simulation = new Simulation{&arguments};
  Shared* const shared = new Shared;
  for (; own->block < arguments.blocks && !own->fault; ++own->block) {
    for (unsigned at = 0; at < sizeof(Shared) / 2; ++at) reinterpret_cast<uint16_t*>(shared)[at] = 0x7FFF;
    if (!block.run([&] { run(arguments, *shared); }) && !own->fault) own->fault = "its warps wait for one another";
  }
  const char* const fault = own->fault;
  delete shared;
  delete own;
  return fault;
}

#define PG_KERNEL(name, threads, Shared, run)                                                           \
  PG_EXPORT const char* name(const Arguments& arguments, int given_threads, int shared_bytes) {         \
    if (given_threads != threads || shared_bytes != sizeof(Shared)) return "it has another block size"; \
    return simulate<Shared>(run, arguments, threads);                                                   \
  }

inline uint32_t block() { return simulation->block; }
inline uint32_t lane() { return Block::running().thread() % kLanes; }
inline uint32_t warp() { return Block::running().thread() / kLanes; }
inline void sync_block() { Block::running().sync_block(); }
inline void sync_warp() { Block::running().sync_warp(); }
inline void count_up(uint32_t* counter) { ++*counter, Block::running().yield(); }
inline uint32_t peek(uint32_t* counter) { return *counter; }
inline void pause(const uint32_t* counter) { Block::running().wait_for_change(counter); }

// A thread stops for good before an access of global memory that is misaligned, or outside all four arrays.
__attribute__((noinline)) inline void note_access(const void* address, int bytes) {
  const Arguments& given = *simulation->arguments;
  const auto start = reinterpret_cast<uintptr_t>(address);
  const auto is_before = [&](const void* data, int64_t last, int element_bytes) {
    const auto first = reinterpret_cast<uintptr_t>(data);
    return data && start >= first && start + bytes <= first + (last + 1) * element_bytes;
  };
  const auto is_in_operand = [&](const Operand& of) {
    const int64_t in_entry = (of.lines - 1) * of.line_stride + (given.k - 1) * of.k_stride;
    return is_before(of.data, (given.batch - 1) * of.entry_stride + in_entry, 2);
  };
  const auto is_in = [&](const View& of) {
    return is_before(of.data, of.index(given.batch - 1, given.x.lines - 1, given.w.lines - 1), bytes_of(of.type));
  };
  const bool is_inside = is_in_operand(given.x) || is_in_operand(given.w) || is_in(given.bias) || is_in(given.out);
  if (is_inside && start % bytes == 0) return;
  simulation->fault = is_inside ? "it makes a misaligned access" : "it reaches outside its arrays";
  const uint32_t never = 0;
  Block::running().wait_for_change(&never);
}

template <Type kType>
uint32_t rounded(float value) {
  return kType == Type::kBfloat16 ? to_bfloat16(value) : to_float16(value);
}

// The operands of one instruction, as A[i][k] and B[j][k]. Each lane puts in its elements, and takes out its sums.
// The next instruction uses the other copy, so a lane may start on it while others still read this one.
class Matrices {
 public:
  explicit Matrices(Type type)
      : type_(type),
        turn_(simulation->turn[Block::running().thread()] ^= true),
        a_(simulation->a[warp()][turn_]),
        b_(simulation->b[warp()][turn_]) {}

  // A register holds two elements, with the lower k in its low half.
  void put_a(int i, int k, uint32_t pair) { put(&a_[i][k], pair); }
  void put_b(int j, int k, uint32_t pair) { put(&b_[j][k], pair); }

  float dot(int i, int j, int terms) const {
    float sum = 0;
    for (int k = 0; k < terms; ++k) sum += a_[i][k] * b_[j][k];
    return sum;
  }

 private:
  const Type type_;
  const bool turn_;
  float (*const a_)[32], (*const b_)[32];

  void put(float* to, uint32_t pair) const {
    const auto widened = type_ == Type::kBfloat16 ? from_bfloat16 : from_float16;
    to[0] = widened(pair & 0xFFFF), to[1] = widened(pair >> 16);
  }
};

// As AMD's Matrix Instruction Calculator gives it for 16 terms, and Composable Kernel's tables for 32: with K / 4
// terms in a lane, A[i][k] is in lane 16 * (k / terms) + i, and B[k][j] likewise. D[i][j] is in register i % 4 of
// lane 16 * (i / 4) + j.
template <int kRegisters>
__attribute__((noinline)) Quad mfma(Type type, Pack<uint32_t, kRegisters> a, Pack<uint32_t, kRegisters> b, Quad c) {
  Matrices matrices(type);
  const int own = lane();
  for (int index = 0; index < kRegisters; ++index) {
    const int k = own / 16 * 2 * kRegisters + 2 * index;
    matrices.put_a(own % 16, k, a[index]);
    matrices.put_b(own % 16, k, b[index]);
  }
  sync_warp();
  for (int index = 0; index < 4; ++index) c[index] += matrices.dot(own / 16 * 4 + index, own % 16, 8 * kRegisters);
  return c;
}

template <Type kType>
Quad mfma_16x16x16(Pack<uint32_t, 2> a, Pack<uint32_t, 2> b, Quad c) { return mfma<2>(kType, a, b, c); }

template <Type kType>
Quad mfma_16x16x32(Vector a, Vector b, Quad c) { return mfma<4>(kType, a, b, c); }

// As the PTX manual gives it, where lanes form groups of four.
template <Type kType>
__attribute__((noinline)) Quad mma_m16n8k16(Vector a, Pack<uint32_t, 2> b, Quad c) {
  Matrices matrices(kType);
  const int group = lane() / 4, pair = lane() % 4 * 2;
  for (int index = 0; index < 4; ++index) matrices.put_a(group + index % 2 * 8, pair + index / 2 * 8, a[index]);
  for (int index = 0; index < 2; ++index) matrices.put_b(group, pair + index * 8, b[index]);
  sync_warp();
  for (int index = 0; index < 4; ++index) c[index] += matrices.dot(group + index / 2 * 8, pair + index % 2, 16);
  return c;
}

}  // namespace pallas_gemm::hip
