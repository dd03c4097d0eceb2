// A team of threads for cores that other processes also want.
//
// The caller always works, and never waits for a helper that has not started. Each thread takes
// tasks from its own contiguous share, which keeps its reads sequential, and then from the others'.
//
// A job's fields and results are plain memory. The sequentially consistent operations on the door
// order them, also on a CPU that reorders stores.
#pragma once

#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <cstdint>
#include <thread>
#include <utility>
#include <vector>

#include "simd.h"

// A number whose change can be waited for.
class alignas(64) Signal {
 public:
  std::atomic<uint32_t> value{0};

  // Whether the number changed within `patience`. It yields the core to any thread that wants it.
  bool watch(uint32_t old, std::chrono::microseconds patience) const {
    const auto start = std::chrono::steady_clock::now();
    for (auto now = start; now - start < patience; now = std::chrono::steady_clock::now()) {
      if (now - start > std::chrono::microseconds(20)) sched_yield();
      for (int i = 0; i < 64; i++) {
        if (value != old) return true;
        spin_pause();
      }
    }
    return false;
  }

  void sleep_while(uint32_t old) {
    sleepers_++;
    while (value == old) futex(FUTEX_WAIT_PRIVATE, old);
    sleepers_--;
  }

  void notify() {
    if (sleepers_) futex(FUTEX_WAKE_PRIVATE, INT_MAX);
  }

 private:
  void futex(int op, uint32_t argument) {
    syscall(SYS_futex, &value, op, argument, nullptr, nullptr, 0);
  }

  std::atomic<int> sleepers_{0};
};

// Serves one caller at a time, and is never destroyed: its helpers sleep until the process ends.
class Pool {
 public:
  explicit Pool(int threads) : shares_(threads) {
    for (int id = 1; id < threads; id++) helpers_.emplace_back([this, id] { help(id); });
  }

  int threads() const { return shares_.size(); }

  // Calls task(0) ... task(count - 1), which must not throw, and returns when all have.
  template <class F>
  void for_each(int count, const F& task) {
    const int64_t threads = shares_.size();
    if (count <= 1 || threads == 1) {
      for (int i = 0; i < count; i++) task(i);
      return;
    }
    keep_helpers_off(sched_getcpu());
    task_ = &task;
    call_ = [](const void* f, int i) { (*static_cast<const F*>(f))(i); };
    for (int id = 0; id < threads; id++) {
      shares_[id].next.store(count * int64_t{id} / threads, std::memory_order_relaxed);
      shares_[id].end = count * int64_t{id + 1} / threads;
    }
    door_.value = kOpen;
    jobs_.value++;
    jobs_.notify();
    work(0);
    for (uint32_t inside = door_.value &= ~kOpen; inside; inside = door_.value) {
      if (door_.watch(inside, kForHelpers)) continue;
      keep_helpers_off(kNoCore);  // a helper that lost its own core can finish on this one
      door_.sleep_while(inside);
    }
  }

 private:
  struct alignas(64) Share {
    std::atomic<int> next{0};
    int end = 0;
  };

  // When no core is idle, Linux tends to wake a helper on its waker's core, and leaves it there.
  // A refusal, as in a sandbox, costs only speed.
  void keep_helpers_off(int core) {
    cpu_set_t rest;
    if (std::exchange(avoided_, core) == core || sched_getaffinity(0, sizeof rest, &rest)) return;
    if (core != kNoCore && CPU_COUNT(&rest) > 1) CPU_CLR(core, &rest);
    for (auto& each : helpers_) pthread_setaffinity_np(each.native_handle(), sizeof rest, &rest);
  }

  void work(int id) {
    for (size_t turn = 0; turn < shares_.size(); turn++) {
      Share& share = shares_[(id + turn) % shares_.size()];
      for (int i; (i = share.next++) < share.end;) call_(task_, i);
    }
  }

  [[noreturn]] void help(int id) {
    pthread_setname_np(pthread_self(), "vigil-kernels");
    for (uint32_t seen = 0;;) {
      if (!jobs_.watch(seen, kForJobs)) jobs_.sleep_while(seen);
      seen = jobs_.value;
      uint32_t door = door_.value;
      while ((door & kOpen) && !door_.value.compare_exchange_weak(door, door + 1)) {}
      if (!(door & kOpen)) continue;
      work(id);
      if (--door_.value == 0) door_.notify();
    }
  }

  static constexpr uint32_t kOpen = 1u << 31;
  static constexpr int kNoCore = -1;  // also what sched_getcpu gives when it fails
  // A thread that sleeps may not get its core back at once. So a helper spins from one decode step
  // to the next. The caller spins only briefly, since a helper that is late needs a core.
  static constexpr std::chrono::microseconds kForJobs{1500}, kForHelpers{300};

  Signal jobs_;  // how many have been posted
  Signal door_;  // kOpen while helpers may join the job, plus the number that are in it
  std::vector<Share> shares_;
  std::vector<std::thread> helpers_;
  int avoided_ = kNoCore;
  const void* task_ = nullptr;
  void (*call_)(const void*, int) = nullptr;
};
