// Threads and scratch memory. OpenMP's runtime is the one that torch has loaded, so its threads are shared.
#include <pthread.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <cstdlib>

#include "interface.h"

#if QX_GOMP
// What GCC turns `omp parallel` into. Clang turns it into calls of LLVM's runtime, which would start more threads.
extern "C" void GOMP_parallel(void (*body)(void*), void* data, unsigned threads, unsigned flags);
extern "C" int omp_get_thread_num();
#endif

namespace qx {
namespace {

// libgomp's threads do not survive a fork, and a child that asked for them would wait for ever.
bool forked = false;
[[maybe_unused]] const int fork_handler = pthread_atfork(nullptr, nullptr, [] { forked = true; });

struct Arena {
  uint8_t* memory = nullptr;
  size_t size = 0;
  ~Arena() { std::free(memory); }
};

bool is_zen_5_or_later() {
#ifdef __x86_64__
  unsigned version, b, c, d;
  __builtin_cpu_init();
  return __builtin_cpu_is("amd") && __get_cpuid(1, &version, &b, &c, &d) && 0xF + (version >> 20 & 0xFF) >= 0x1A;
#else
  return false;
#endif
}

}  // namespace

const bool prefers_level_1 = is_zen_5_or_later();

void parallel(int threads, void (*work)(void*, int), void* context) {
#if QX_GOMP
  if (threads > 1 && !forked) {
    auto body = [&] { work(context, omp_get_thread_num()); };
    GOMP_parallel([](void* data) { (*static_cast<decltype(body)*>(data))(); }, &body, threads, 0);
    return;
  }
#endif
  work(context, 0);
}

uint8_t* scratch(size_t bytes) {
  thread_local Arena arena;
  if (bytes > arena.size) {
    std::free(arena.memory);
    bytes = (bytes + 4095) / 4096 * 4096;
    arena.memory = static_cast<uint8_t*>(std::aligned_alloc(4096, bytes));
    arena.size = arena.memory ? bytes : 0;
  }
  return arena.memory;
}

}  // namespace qx
