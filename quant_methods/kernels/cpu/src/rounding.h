// Activations rounded to integers, a chunk at a time. A NaN or an infinity becomes its chunk's scale, and so is passed on.
#pragma once
#include "floats.h"

namespace qx {
namespace {

constexpr int SPAN = 8;  // chunks that a many-row kernel unpacks at a time

struct Int8Chunk {
  int8_t values[CHUNK];
  float scale;
  float sums[2];  // of each step's rounded values, times the scale and a factor that the kernel chooses
};

// What rounding left over of one chunk, rounded in its turn.
struct Residue {
  int chunk;
  Int8Chunk rounded;
};

constexpr int INT16_LIMIT = 8191;  // 32 products of two such values fit 32 bits
struct Int16Chunk {
  int16_t values[CHUNK];
  float scale, sum;
};

// Chunks are stored span by span, and within a span row by row, which is the order that they are read in.
INLINE int64_t chunk_index(int rows, int row, int chunk) { return (int64_t{chunk / SPAN} * rows + row) * SPAN + chunk % SPAN; }

INLINE F32 inverse_or_zero(F32 scale) { return scale > 0x1p-126f ? 1 / scale : F32{}; }
// Compares bits, so that a NaN wins.
INLINE I32 larger_magnitude(I32 bits, F32 values) { return max(bits, (I32)values & 0x7FFFFFFF); }

// Returns the scale.
INLINE float round_chunk(const float* x, int limit, I32* rounded) {
  I32 largest{};
  UNROLL for (int i = 0; i < CHUNK; i += LANES) largest = larger_magnitude(largest, load<F32>(x + i));
  const int32_t bits = reduce(largest, [](I32 a, I32 b) { return max(a, b); });
  const float scale = load<float>(&bits) * (1.f / limit), inverse = scale > 0x1p-126f ? 1 / scale : 0;
  UNROLL for (int i = 0; i < CHUNK; i += LANES) rounded[i / LANES] = to_integer(load<F32>(x + i) * inverse);
  return scale;
}

inline void round_to_int16(const float* x, int chunks, int rows, int row, Int16Chunk* out) {
  for (int chunk = 0; chunk < chunks; chunk++) {
    Int16Chunk& to = out[chunk_index(rows, row, chunk)];
    I32 rounded[CHUNK / LANES];
    U32 total{};
    to.scale = round_chunk(x + chunk * CHUNK, INT16_LIMIT, rounded);
    UNROLL for (int v = 0; v < CHUNK / LANES; v++) {
      store_shorts(to.values + v * LANES, (U32)rounded[v] & 0xFFFF);
      total += (U32)rounded[v];
    }
    to.sum = to.scale * int32_t(sum(total));
  }
}

INLINE void round_int8_chunk(const float* x, int step, float sum_factor, Int8Chunk& to) {
  I32 rounded[CHUNK / LANES];
  U32 halves[2] = {};
  const float scale = to.scale = round_chunk(x, 127, rounded);
  store_32_bytes(to.values, rounded);
  UNROLL for (int v = 0; v < CHUNK / LANES; v++) halves[v / STRIP_VECTORS] += (U32)rounded[v];
  if (step == CHUNK) {
    to.sums[0] = sum_factor * scale * int32_t(sum(halves[0] + halves[1]));
  } else {
    UNROLL for (int half = 0; half < 2; half++) to.sums[half] = sum_factor * scale * int32_t(sum(halves[half]));
  }
}

INLINE int residue_capacity(int chunks) { return 4 + chunks / 8; }

// A chunk's rounding error grows with its largest value, and where outliers hold most of a row's energy it would reach
// 1.3% of the output. So the worst chunks are given a residue, until the expected error is below this.
constexpr float ERROR_BUDGET = 0.007f;

// Fills `residues`, ends them with a chunk of -1, and overwrites x.
inline void round_to_int8(float* x, int chunks, int rows, int row, int step, float sum_factor, Int8Chunk* out,
                          Residue* residues, float* variances) {
  F32 energy{};
  float variance = 0;
  for (int chunk = 0; chunk < chunks; chunk++) {
    Int8Chunk& to = out[chunk_index(rows, row, chunk)];
    round_int8_chunk(x + chunk * CHUNK, step, sum_factor, to);
    F32 squares{};
    UNROLL for (int i = 0; i < CHUNK; i += LANES) squares += load<F32>(x + chunk * CHUNK + i) * load<F32>(x + chunk * CHUNK + i);
    energy += squares;
    variance += variances[chunk] = to.scale * to.scale * (CHUNK / 12.f);
  }
  const float allowed = sum(energy) * (ERROR_BUDGET * ERROR_BUDGET);
  for (int left = residue_capacity(chunks) - 1; left && variance > allowed; left--, residues++) {
    int worst = 0;
    float most = 0;
    for (int chunk = 0; chunk < chunks; chunk++)
      if (variances[chunk] > most) most = variances[worst = chunk];
    const Int8Chunk& rounded = out[chunk_index(rows, row, worst)];
    for (int i = 0; i < CHUNK; i++) x[worst * CHUNK + i] -= rounded.values[i] * rounded.scale;
    if (most == 0) break;
    residues->chunk = worst;
    round_int8_chunk(x + worst * CHUNK, step, sum_factor, residues->rounded);
    variance -= most, variances[worst] = 0;
  }
  residues->chunk = -1;
}

}  // namespace
}  // namespace qx
