// Threads and scratch memory. OpenMP's runtime is the one that torch has loaded, so its threads are shared.
#include <pthread.h>

#include <atomic>
#include <cstdlib>

#include "interface.h"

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

}  // namespace

void parallel(int threads, void (*work)(void*, int), void* context) {
  if (threads < 2 || forked) return work(context, 0);
  std::atomic<int> next{0};
#pragma omp parallel num_threads(threads)
  work(context, next++);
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
