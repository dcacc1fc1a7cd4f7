// How every wait behaves: spin briefly, then sleep, and stay open to Ctrl-C.
#pragma once

#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <limits>

namespace ringreduce {

constexpr double kForever = std::numeric_limits<double>::infinity();

// The coordinator thread takes its cycles from the training step, unless a caller is waiting for it.
inline thread_local bool in_background = false;
inline std::atomic<int> waiting_callers{0};

// From Linux 6.12, a thread with a short time slice gets a busy core as soon as it wakes, and no more
// of it in all. Otherwise the wire idles for milliseconds. Older kernels ignore the wish.
inline void ask_for_short_turns() {
  struct {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t runtime_ns, deadline, period;
  } attributes{};
  if (syscall(SYS_sched_getattr, 0, &attributes, sizeof attributes, 0) || attributes.policy != SCHED_OTHER)
    return;
  attributes.runtime_ns = 300'000;
  syscall(SYS_sched_setattr, 0, &attributes, 0);
}

// Throws to abandon a wait.
inline void (*check_interrupt)() = [] {};

class Wait {
 public:
  // The longest sleep, and how old a wait must be before a signal may abandon it: a transfer that
  // is given up halfway cannot be resumed, so one that is merely busy is left to finish.
  static constexpr double kSlice = 0.1;

  static constexpr double kSpin = 500e-6;  // Several times what a sleep and a wake-up cost.

  explicit Wait(double callers_spin = kSpin) : callers_spin_(callers_spin) {}

  double elapsed() const { return std::chrono::duration<double>(Clock::now() - start_).count(); }

  // Passes a moment and returns true, until it is time to sleep instead.
  bool spin() const {
    double waited = elapsed();
    if (waited >= (!in_background ? callers_spin_ : waiting_callers ? kSpin : kThriftySpin)) return false;
    if (waited < kBusySeconds) {
      relax();
    } else {
      sched_yield();  // The peer may be waiting for this very core.
    }
    return true;
  }

  void after_sleep() {
    if (elapsed() < next_check_) return;
    next_check_ = elapsed() + kSlice / 2;
    check_interrupt();
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr double kBusySeconds = 2e-6;
  static constexpr double kThriftySpin = 30e-6;

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  double callers_spin_;
  Clock::time_point start_ = Clock::now();
  double next_check_ = kSlice;
};

}  // namespace ringreduce
