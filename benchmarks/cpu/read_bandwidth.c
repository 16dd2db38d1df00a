// The limit on decoding: how fast all threads together can read memory.
#include <stdint.h>

typedef uint32_t Line __attribute__((vector_size(32), aligned(4)));

// Which cache is best to prefetch into, if any, depends on the CPU.
uint32_t read_all(const Line* lines, int64_t count, int threads, int cache_level) {
  uint32_t total = 0;
#pragma omp parallel num_threads(threads) reduction(+ : total)
  {
    Line sums = {0};
#pragma omp for schedule(static)
    for (int64_t i = 0; i < count; i += 2) {
      if (cache_level == 1) __builtin_prefetch(lines + i + 64, 0, 3);
      if (cache_level == 2) __builtin_prefetch(lines + i + 128, 0, 2);
      sums += lines[i] ^ lines[i + 1];
    }
    for (int lane = 0; lane < 8; lane++) total += sums[lane];
  }
  return total;
}
