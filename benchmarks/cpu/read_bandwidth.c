// The limit on decoding: how fast all threads together can read memory.
#include <stdint.h>

typedef uint32_t Line __attribute__((vector_size(32), aligned(4)));

uint32_t read_all(const Line* lines, int64_t count, int threads) {
  uint32_t total = 0;
#pragma omp parallel num_threads(threads) reduction(+ : total)
  {
    Line sums = {0};
#pragma omp for schedule(static)
    for (int64_t i = 0; i < count; i += 2) {
      __builtin_prefetch(lines + i + 64);
      sums += lines[i] ^ lines[i + 1];
    }
    for (int lane = 0; lane < 8; lane++) total += sums[lane];
  }
  return total;
}
