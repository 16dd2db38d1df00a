// One parallel region for a whole decoding step. Thread 0 goes through the step, and the others spin until it shares
// some work. It waits only for threads that have joined that work, so one that the system has put aside delays nothing.
#pragma once
#include <atomic>
#include <thread>

#include "interface.h"

namespace qx {
namespace {

class Spinner {
  int turns = 0;

 public:
  void wait() {
    if (++turns > 10000) return std::this_thread::yield();  // another program may need the core
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }
};

class SpinningTeam : public Team {
  // The low bits of `state` count the threads inside the work, and the high ones count the works.
  static constexpr uint64_t INSIDE = 0xFFFF, OPEN = 1 << 16, DISBANDED = 1 << 17, WORK = 1 << 18;
  alignas(128) std::atomic<uint64_t> state{0};
  void (*work)(void*, int) = nullptr;
  void* context = nullptr;

  static void share_work(Team* team, void (*work)(void*, int), void* context) {
    auto& self = *static_cast<SpinningTeam*>(team);
    self.work = work, self.context = context;
    self.state.fetch_add(WORK + OPEN);
    work(context, 0);
    self.state.fetch_sub(OPEN);
    for (Spinner spinner; self.state.load() & INSIDE;) spinner.wait();
  }

  template <class Idle> void serve(int thread, Idle idle) {
    for (uint64_t done = 0;;) {
      uint64_t seen;
      const auto is_called = [&] {
        seen = state.load();
        return seen & DISBANDED || (seen & OPEN && seen / WORK != done);
      };
      if (!is_called()) idle(thread, is_called);
      for (Spinner spinner; !is_called();) spinner.wait();
      if (seen & DISBANDED) return;
      if (!state.compare_exchange_weak(seen, seen + 1)) continue;
      work(context, thread);
      state.fetch_sub(1);
      done = seen / WORK;
    }
  }

 public:
  SpinningTeam() : Team{share_work} {}

  // Calls lead() on this thread, with the others at its service. It must not throw.
  // Before they spin, they call idle(thread, is_called), which must return once is_called() holds.
  template <class Lead, class Idle> void run(int threads, Lead lead, Idle idle) {
    auto body = [&](int thread) {
      if (thread) return serve(thread, idle);
      lead();
      state.fetch_or(DISBANDED);
    };
    parallel(threads, [](void* data, int thread) { (*static_cast<decltype(body)*>(data))(thread); }, &body);
  }
};

}  // namespace
}  // namespace qx
