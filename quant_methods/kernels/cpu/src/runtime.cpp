// Threads and scratch memory. The threads are torch's own: a second pool would fight with them for the cores.
#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#include <pthread.h>
#endif
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <new>

#include "interface.h"

namespace qx {
namespace {

// Two functions of torch's stable C ABI. They are looked up at run time, so that the build needs no torch.
int32_t (*torch_parallel_for)(int64_t begin, int64_t end, int64_t grain, void (*body)(int64_t, int64_t, void*), void*);
int32_t (*torch_get_thread_idx)(uint32_t* index);

void* torch_function(const char* name) {
#ifdef _WIN32
  const HMODULE library = GetModuleHandleA("torch_cpu.dll");
  return library ? reinterpret_cast<void*>(GetProcAddress(library, name)) : nullptr;
#else
#ifdef __APPLE__
  void* const library = dlopen("@rpath/libtorch_cpu.dylib", RTLD_LAZY | RTLD_NOLOAD);
#else
  void* const library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
#endif
  return library ? dlsym(library, name) : nullptr;
#endif
}

bool has_threads = false;
thread_local int current_team_size = 1;

struct Region {
  int threads;
  void (*work)(void*, int);
  void* context;
};

// torch cuts the range [0, threads) into equal chunks, one for each thread that it could get. So the length of a chunk
// tells how many those are. Only the last chunk may be shorter.
void run_worker(int64_t begin, int64_t end, void* data) {
  const Region& region = *static_cast<const Region*>(data);
  uint32_t thread = 0;
  if (begin > 0) torch_get_thread_idx(&thread);
  const int64_t chunk = begin > 0 ? begin / thread : end;
  const int outer_size = current_team_size;
  current_team_size = (region.threads + chunk - 1) / chunk;
  region.work(region.context, thread);
  current_team_size = outer_size;
}

constexpr size_t PAGE = 4096;

struct Arena {
  uint8_t* memory = nullptr;
  size_t size = 0;
  void release() { operator delete(memory, std::align_val_t{PAGE}); }
  ~Arena() { release(); }
};

bool is_zen_5_or_later() {
#ifdef __x86_64__
  unsigned version, b, c, d;
  const bool is_amd = __get_cpuid(0, &version, &b, &c, &d) && b == signature_AMD_ebx;
  return is_amd && __get_cpuid(1, &version, &b, &c, &d) && 0xF + (version >> 20 & 0xFF) >= 0x1A;
#else
  return false;
#endif
}

}  // namespace

const bool prefers_level_1 = is_zen_5_or_later();

bool share_torch_threads() {
  torch_parallel_for = reinterpret_cast<decltype(torch_parallel_for)>(torch_function("torch_parallel_for"));
  torch_get_thread_idx = reinterpret_cast<decltype(torch_get_thread_idx)>(torch_function("torch_get_thread_idx"));
  has_threads = torch_parallel_for && torch_get_thread_idx;
#ifndef _WIN32
  // OpenMP's threads do not survive a fork, and a child that asked for them would wait for ever.
  pthread_atfork(nullptr, nullptr, [] { has_threads = false; });
#endif
  return has_threads;
}

void parallel(int threads, void (*work)(void*, int), void* context) {
  Region region{threads, work, context};
  if (threads > 1 && has_threads)
    torch_parallel_for(0, threads, 1, run_worker, &region);
  else
    run_worker(0, threads, &region);
}

int team_size() { return current_team_size; }

uint8_t* scratch(size_t bytes) {
  thread_local Arena arena;
  if (bytes > arena.size) {
    arena.release();
    bytes = (bytes + PAGE - 1) / PAGE * PAGE;
    arena.memory = static_cast<uint8_t*>(operator new(bytes, std::align_val_t{PAGE}, std::nothrow));
    arena.size = arena.memory ? bytes : 0;
  }
  return arena.memory;
}

}  // namespace qx
