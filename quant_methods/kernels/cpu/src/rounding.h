// Activations rounded to integers, a chunk at a time. A NaN or an infinity becomes its chunk's scale, and so is passed
// on.
#pragma once
#include "floats.h"

namespace qx {
namespace {

constexpr int SPAN = 8;  // chunks that a kernel prepares its weights for at a time

struct Int8Chunk {
  int8_t values[CHUNK];
  float scale;
  float sums[2];  // of each step's rounded values, times the scale and a factor that the kernel chooses
};

// What rounding left over of one chunk, rounded in its turn.
struct Residue {
  const Residue* next;  // in the same chunk of another row
  int row;
  Int8Chunk rounded;
};

constexpr int INT16_LIMIT = 8191;  // 32 products of two such values fit 32 bits
struct Int16Chunk {
  int16_t values[CHUNK];
  float scale, sum;
};

// int16 chunks are stored span by span, and within a span row by row, which is the order that they are read in.
INLINE int64_t chunk_index(int rows, int row, int chunk) {
  return (int64_t{chunk / SPAN} * rows + row) * SPAN + chunk % SPAN;
}

INLINE F32 inverse_or_zero(F32 scale) { return scale > 0x1p-126f ? 1 / scale : F32{}; }
// Compares bits, so that a NaN wins.
INLINE I32 larger_magnitude(I32 bits, F32 values) { return max(bits, (I32)values & 0x7FFFFFFF); }

// Returns the scale. With `pairs`, the limit also holds for the sum of each even value and the next.
INLINE float round_chunk(const float* x, int limit, bool pairs, I32* rounded) {
  I32 largest{};
  UNROLL for (int i = 0; i < CHUNK; i += LANES) largest = larger_magnitude(largest, load<F32>(x + i));
  if (pairs)
    UNROLL for (int i = 0; i < CHUNK; i += LANES) largest =
        larger_magnitude(largest, load<F32>(x + i) + permute(load<F32>(x + i), lane_numbers() ^ 1));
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
    to.scale = round_chunk(x + chunk * CHUNK, INT16_LIMIT, false, rounded);
    UNROLL for (int v = 0; v < CHUNK / LANES; v++) {
      store_shorts(to.values + v * LANES, (U32)rounded[v] & 0xFFFF);
      total += (U32)rounded[v];
    }
    to.sum = to.scale * int32_t(sum(total));
  }
}

// How a kernel wants its activations.
struct Int8Form {
  int step;
  float sum_factor;
  bool limit_pairs;
  float weight_error = 0;  // what rounding its table has already spent of the budget
  bool operator==(const Int8Form& other) const {
    return step == other.step && sum_factor == other.sum_factor && limit_pairs == other.limit_pairs &&
           weight_error == other.weight_error;
  }
};

INLINE void round_int8_chunk(const float* x, Int8Form form, Int8Chunk& to) {
  I32 rounded[CHUNK / LANES];
  U32 halves[2] = {};
  const float scale = to.scale = round_chunk(x, form.limit_pairs ? 126 : 127, form.limit_pairs, rounded);
  store_32_bytes(to.values, rounded);
  UNROLL for (int v = 0; v < CHUNK / LANES; v++) halves[v / STRIP_VECTORS] += (U32)rounded[v];
  if (form.step == CHUNK) {
    to.sums[0] = form.sum_factor * scale * int32_t(sum(halves[0] + halves[1]));
  } else {
    UNROLL for (int half = 0; half < 2; half++) to.sums[half] = form.sum_factor * scale * int32_t(sum(halves[half]));
  }
}

struct Int8Rows {
  int rows, chunks;
  const Residue** lists;  // of each chunk's residues
  Residue* residues;      // [rows, capacity]
  Int8Chunk* values;      // [chunks, rows]

  int capacity() const { return 3 + chunks / 8; }
  size_t bytes() const {
    return chunks * (sizeof *lists + rows * sizeof *values) + rows * capacity() * sizeof *residues;
  }
  void place(uint8_t* memory) {
    lists = static_cast<const Residue**>(std::memset(memory, 0, chunks * sizeof *lists));
    residues = reinterpret_cast<Residue*>(lists + chunks);
    values = reinterpret_cast<Int8Chunk*>(residues + rows * capacity());
  }
};

// A chunk's rounding error grows with its largest value, and where outliers hold most of a row's energy it would reach
// 1.3% of the output. So the worst chunks are given a residue, until the expected error is below this.
constexpr float ERROR_BUDGET = 0.0075f;

// Overwrites x. Threads may round different rows at once.
inline void round_to_int8(float* x, int row, Int8Form form, const Int8Rows& out, float* variances) {
  F32 energy{};
  float variance = 0;
  for (int chunk = 0; chunk < out.chunks; chunk++) {
    Int8Chunk& to = out.values[chunk * out.rows + row];
    round_int8_chunk(x + chunk * CHUNK, form, to);
    F32 squares{};
    UNROLL for (int i = 0; i < CHUNK; i += LANES) {
      const F32 values = load<F32>(x + chunk * CHUNK + i);
      squares += values * values;
    }
    energy += squares;
    variance += variances[chunk] = to.scale * to.scale * (CHUNK / 12.f);
  }
  const float allowed = sum(energy) * (ERROR_BUDGET * ERROR_BUDGET - form.weight_error * form.weight_error);
  for (int used = 0; used < out.capacity() && variance > allowed; used++) {
    int worst = 0;
    float most = 0;
    for (int chunk = 0; chunk < out.chunks; chunk++)
      if (variances[chunk] > most) most = variances[worst = chunk];
    if (most == 0) break;
    const Int8Chunk& rounded = out.values[worst * out.rows + row];
    for (int i = 0; i < CHUNK; i++) x[worst * CHUNK + i] -= rounded.values[i] * rounded.scale;
    Residue& residue = out.residues[row * out.capacity() + used];
    round_int8_chunk(x + worst * CHUNK, form, residue.rounded);
    residue.row = row;
    residue.next = __atomic_exchange_n(out.lists + worst, &residue, __ATOMIC_RELAXED);
    variance -= most, variances[worst] = 0;
  }
}

}  // namespace
}  // namespace qx
