// The threads that run a CPU kernel's work-groups. A launch through OpenCL costs 10 to 20 µs, which is more than
// most kernels of a decode step take. Handing work to a thread that is polling for it costs under 1 µs.
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>

// A compiled kernel, which runs the work-groups from `first` up to `last`. See KERNEL in sycl/lanes_vector.hpp.
using CpuKernel = void (*)(const uint64_t* arguments, int first, int last);

class CpuThreads {
 public:
  // The thread that calls `run` is one of the `count`. The others never end, so this object must not either.
  explicit CpuThreads(int count) : count_(count) {
    for (int index = 1; index < count; ++index) std::thread([this] { serve(); }).detach();
  }

  void run(CpuKernel kernel, const uint64_t* arguments, int groups) {
    if (groups == 1 || count_ == 1) return kernel(arguments, 0, groups);
    const std::lock_guard one_caller(running_);
    kernel_ = kernel, arguments_ = arguments, groups_ = groups;
    unfinished_ = groups;
    unclaimed_ = groups;
    if (sleepers_) {
      const std::lock_guard lock(sleeping_);
      wake_.notify_all();
    }
    work();
    for (int polls = 0; unfinished_; ++polls) relax(polls);
  }

 private:
  // An idle thread polls for this long, which covers the host's work between two steps.
  static constexpr auto kPollTime = std::chrono::milliseconds(1);
  static constexpr int kPollsBeforeYielding = 64;
  // Each claim takes this fraction of a thread's share of what is left. Long runs keep the hardware's prefetchers
  // going, and the short ones at the end let slow cores finish with fast ones.
  static constexpr int kClaimsPerShare = 2;

  static void relax(int polls) {
    if (polls < kPollsBeforeYielding) __builtin_ia32_pause();
    else sched_yield();  // Another rank or program may need this core.
  }

  // A launch does not wait for a thread that claimed nothing, so a thread without a core holds up no other.
  void work() {
    for (int left = unclaimed_; left > 0;) {
      const int taken = std::max(left / (kClaimsPerShare * count_), 1);
      if (!unclaimed_.compare_exchange_weak(left, left - taken)) continue;
      // The launch cannot change before these groups are finished.
      kernel_(arguments_, groups_ - left, groups_ - left + taken);
      unfinished_ -= taken;
      left = unclaimed_;
    }
  }

  void serve() {
    for (;;) {
      const auto deadline = std::chrono::steady_clock::now() + kPollTime;
      for (int polls = 0; !unclaimed_; ++polls) {
        if (polls > kPollsBeforeYielding && std::chrono::steady_clock::now() > deadline) {
          sleep();
          break;
        }
        relax(polls);
      }
      work();
    }
  }

  void sleep() {
    std::unique_lock lock(sleeping_);
    ++sleepers_;
    if (!unclaimed_) wake_.wait(lock);
    --sleepers_;
  }

  const int count_;
  std::mutex running_, sleeping_;
  std::condition_variable wake_;
  std::atomic<int> sleepers_ = 0;
  // The launch in progress. It shares a cache line with the counter that idle threads poll.
  alignas(64) std::atomic<int> unclaimed_ = 0;
  CpuKernel kernel_ = nullptr;
  const uint64_t* arguments_ = nullptr;
  int groups_ = 0;
  alignas(64) std::atomic<int> unfinished_ = 0;
};
