// A GPU's block of threads on one thread of the CPU, with a coroutine for each.
#pragma once

#include <stdint.h>
#include <ucontext.h>

namespace pallas_gemm {

// It picks a warp at random and runs it for a random time, from one thread's turn to all that the warp can do. So
// any warp may be far ahead of any other, and a missing wait gives wrong numbers. The order is the same on every run.
class Block {
 public:
  static constexpr int kMaxThreads = 1024;

  Block(int threads, int lanes) : count_(threads), lanes_(lanes), threads_(new Thread[threads]) {}
  Block(const Block&) = delete;
  ~Block() { delete[] threads_; }

  static Block& running() { return *running_; }
  int thread() const { return thread_; }

  // Runs `body` on every thread. Returns false if some are left that wait for ever.
  template <typename Body>
  bool run(Body body) {
    running_ = this, body_ = &body;
    for (int index = 0; index < count_; ++index) {
      start(threads_[index], [] {
        (*static_cast<Body*>(running_->body_))();
        running_->threads_[running_->thread_].is_done = true;
      });
    }
    for (int warp; (warp = some_ready_warp()) >= 0;) run_warp(warp, 1 << random() % 20);
    for (int index = 0; index < count_; ++index) {
      if (!threads_[index].is_done) return false;
    }
    return true;
  }

  // Lets other threads run until one of them changes the word.
  void wait_for_change(const uint32_t* word) {
    Thread& own = threads_[thread_];
    own.watched = word, own.seen = *word;
    swapcontext(&own.context, &scheduler_);
    own.watched = nullptr;
  }

  // Other warps may run here, as they may anywhere on a GPU.
  void yield() { swapcontext(&threads_[thread_].context, &scheduler_); }

  void sync_block() { meet(whole_, count_); }
  void sync_warp() { meet(of_warp_[thread_ / lanes_], lanes_); }

 private:
  struct Thread {
    ucontext_t context;
    const uint32_t* watched;
    uint32_t seen;
    bool is_done;
    alignas(16) char stack[1 << 15];

    bool is_ready() const { return !is_done && (!watched || *watched != seen); }
  };
  struct Barrier {
    uint32_t arrived = 0, round = 0;
  };

  static inline thread_local Block* running_;
  const int count_, lanes_;
  Thread* const threads_;
  void* body_;
  int thread_;
  ucontext_t scheduler_;
  Barrier whole_, of_warp_[kMaxThreads / 32];
  uint64_t state_ = 0;

  uint32_t random() { return (state_ = state_ * 6364136223846793005u + 1442695040888963407u) >> 33; }

  void start(Thread& thread, void (*entry)()) {
    getcontext(&thread.context);
    thread.context.uc_stack.ss_sp = thread.stack, thread.context.uc_stack.ss_size = sizeof(thread.stack);
    thread.context.uc_link = &scheduler_;
    makecontext(&thread.context, entry, 0);
    thread.watched = nullptr, thread.is_done = false;
  }

  int some_ready_warp() {
    int ready[kMaxThreads / 32], count = 0;
    for (int index = 0; index < count_; ++index) {
      if (threads_[index].is_ready()) ready[count++] = index / lanes_, index |= lanes_ - 1;
    }
    return count ? ready[random() % count] : -1;
  }

  void run_warp(int warp, int turns) {
    for (int lane = random() % lanes_, idle = 0; turns && idle < lanes_; lane = (lane + 1) % lanes_, ++idle) {
      thread_ = warp * lanes_ + lane;
      if (!threads_[thread_].is_ready()) continue;
      swapcontext(&scheduler_, &threads_[thread_].context);
      --turns, idle = -1;
    }
  }

  void meet(Barrier& barrier, uint32_t count) {
    if (++barrier.arrived < count) return wait_for_change(&barrier.round);
    barrier.arrived = 0, ++barrier.round;
  }
};

}  // namespace pallas_gemm
