// How a Python function reaches a kernel: its first arguments choose the instruction set and the number of threads.
#pragma once
#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "python.h"
#include "x86.h"

namespace qx {
namespace {

struct Isa {
  const char* name;
  const Kernels* kernels;
};

// Those that this CPU can run, from the slowest to the fastest.
std::vector<Isa> supported_isas() {
  std::vector<Isa> found = {{"portable", &portable_kernels}};
#if defined(__x86_64__)
  if (X86.avx2) found.push_back({"avx2", &avx2_kernels});
  if (X86.avx512) found.push_back({"avx512", &avx512_kernels});
#elif defined(__aarch64__)
#if defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
#endif
    found.push_back({"neon", &neon_kernels});
#endif
  return found;
}
const std::vector<Isa> ISAS = supported_isas();

struct Call {
  size_t isa;
  int threads;
  PyObject* const* arguments;  // the rest
  PyObject* operator[](int index) const { return arguments[index]; }

  // Calls work(kernels, options) without the interpreter's lock.
  template <class Work> void run(Options options, Work work) const {
    options.threads = threads;
    PyThreadState* const state = PyEval_SaveThread();
    const bool done = work(*ISAS[isa].kernels, options);
    PyEval_RestoreThread(state);
    if (!done) throw std::bad_alloc();
  }
};

}  // namespace
}  // namespace qx
