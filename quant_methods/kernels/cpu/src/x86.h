// Which vector instructions an x86 CPU and its operating system offer. __builtin_cpu_supports would need the compiler's
// run-time library, and in Zig's, which builds for Windows, it always says no.
#pragma once
#ifdef __x86_64__
#include <cpuid.h>

namespace qx {
namespace {

struct X86Features {
  bool avx2 = false;    // with FMA and F16C
  bool avx512 = false;  // F, BW, DQ, VL and VNNI
};

inline X86Features read_x86_features() {
  const auto has = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  X86Features found;
  unsigned a, b, c, d;
  if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return found;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d)) return found;
  // XCR0 tells which registers the operating system keeps when it switches threads.
  constexpr unsigned YMM_STATE = 0x06, ZMM_STATE = 0xE6;
  unsigned kept;
  asm volatile("xgetbv" : "=a"(kept), "=d"(d) : "c"(0));
  found.avx2 = has(kept, YMM_STATE) && has(b, bit_AVX2);
  found.avx512 = found.avx2 && has(kept, ZMM_STATE) && has(c, bit_AVX512VNNI) &&
                 has(b, unsigned(bit_AVX512F) | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL);
  return found;
}

const X86Features X86 = read_x86_features();

}  // namespace
}  // namespace qx
#endif
