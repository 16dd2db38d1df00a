// Attention on 16-bit tensors, in float32. Query heads that share a key head share each load of it.
#pragma once
#include "activations.h"

namespace qx {
namespace {

constexpr float MINUS_INFINITY = -__builtin_inff();

// Turns scores into weights, and returns the factor that makes them sum to one. A row that sees no key gives zeros.
inline float softmax(float* scores, int count, float sink) {
  store(scores + count, splat(MINUS_INFINITY));
  F32 largest = splat(max(sink, -__FLT_MAX__)), total{};
  for (int i = 0; i < count; i += LANES) largest = max(largest, load<F32>(scores + i));
  const float shift = reduce(largest, [](F32 a, F32 b) { return max(a, b); });
  for (int i = 0; i < count; i += LANES) {
    const F32 weights = exponential(load<F32>(scores + i) - shift);
    store(scores + i, weights), total += weights;
  }
  const float whole = sum(total) + exponential(splat(sink - shift))[0];
  return whole == 0 ? 0 : 1 / whole;
}

INLINE int64_t score_stride(const Attention& a) { return round_up(a.keys, 16) + 16; }
INLINE int64_t attention_floats(const Attention& a) { return 4 * (a.width + score_stride(a)); }

inline void add_mask(float* scores, const uint8_t* mask, int dtype, int count) {
  float terms[CHUNK];
  for (int first = 0; first < count; first += CHUNK) {
    const int length = min(CHUNK, count - first);
    read_floats(terms, mask + 2 * first, dtype, length);
    for (int i = 0; i < length; i++) scores[first + i] += terms[i];
  }
}

// VECTORS of each row's output, from `column` on.
template <int DTYPE, int ROWS, int VECTORS> INLINE void mix_values(const uint8_t* value, int64_t step, int column,
                                                                   int count, const float* weights, int64_t stride,
                                                                   const float* factors, uint8_t* const* outs) {
  F32 sums[ROWS][VECTORS] = {};
  for (int i = 0; i < count; i++, value += step) UNROLL for (int v = 0; v < VECTORS; v++) {
      const F32 values = load_floats(value, column + v * LANES, DTYPE);
      UNROLL for (int row = 0; row < ROWS; row++) sums[row][v] += values * weights[row * stride + i];
    }
  UNROLL for (int row = 0; row < ROWS; row++) UNROLL for (int v = 0; v < VECTORS; v++)
      store_floats(outs[row], column + v * LANES, DTYPE, sums[row][v] * factors[row]);
}

// Rows `first` to `first + ROWS` of one key head's queries, which are counted by position and then by head.
template <int DTYPE, int ROWS>
void attend(const Attention& a, int64_t batch, int64_t key_head, int64_t first, float* buffer) {
  const int64_t group = a.heads / a.key_heads, width = a.width, stride = score_stride(a);
  float *const queries = buffer, *const scores = buffer + ROWS * width;
  const uint8_t* masks[ROWS];
  uint8_t* outs[ROWS];
  float sinks[ROWS];
  int64_t limits[ROWS], begin = a.keys, end = 0;
  for (int row = 0; row < ROWS; row++) {
    const int64_t index = min(first + row, a.queries * group - 1), position = index / group,
                  head = key_head * group + index % group;
    read_floats(queries + row * width, a.query.at(batch, head, position), DTYPE, width);
    outs[row] = a.out + 2 * ((batch * a.queries + position) * a.heads + head) * width;
    masks[row] = a.mask.data ? a.mask.at(batch, head, position) : nullptr;
    int64_t low = 0, high = a.causal ? min(position + 1, a.keys) : a.keys;
    sinks[row] = a.sinks ? a.sinks[head] : MINUS_INFINITY;
    if (masks[row] && !a.adds_mask) {
      while (high && !masks[row][high - 1]) high--;
      while (low < high && !masks[row][low]) low++;
    }
    limits[row] = high, begin = min(begin, low), end = max(end, high);
  }
  const int count = end - begin;

  // Two keys at a time share each load of the queries. The first rows find the keys and values in memory.
  for (int i = 0; i < count; i += 2) {
    const uint8_t* keys[2] = {a.key.at(batch, key_head, begin + i),
                              a.key.at(batch, key_head, begin + min(i + 1, count - 1))};
    if (first == 0)
      for (int line = 0; line < 4 * width; line += 64) {
        prefetch(keys[0] + PREFETCH_BYTES + line);
        prefetch(a.value.at(batch, key_head, begin + i) + line);
      }
    F32 sums[2][4] = {};
    for (int column = 0; column < width; column += 16) UNROLL for (int j = 0; j < 16; j += LANES) {
        const F32 values[2] = {load_floats(keys[0], column + j, DTYPE), load_floats(keys[1], column + j, DTYPE)};
        UNROLL for (int row = 0; row < ROWS; row++) {
          F32 query = load<F32>(queries + row * width + column + j);
          pin(query);
          UNROLL for (int key = 0; key < 2; key++) sums[key][row] += values[key] * query;
        }
      }
    UNROLL for (int key = 0; key < 2; key++) {
      const F32 dots = sum_each_of_four(sums[key]) * a.scale;
      UNROLL for (int row = 0; row < ROWS; row++) scores[row * stride + i + key] = dots[row];
    }
  }

  float factors[ROWS];
  for (int row = 0; row < ROWS; row++) {
    float* const own = scores + row * stride;
    if (a.soft_cap)
      for (int i = 0; i < count; i += LANES)
        store(own + i, hyperbolic_tangent(load<F32>(own + i) / a.soft_cap) * a.soft_cap);
    if (masks[row] && a.adds_mask) add_mask(own, masks[row], DTYPE, count);
    if (masks[row] && !a.adds_mask)
      for (int i = 0; i < count; i++) own[i] = masks[row][begin + i] ? own[i] : MINUS_INFINITY;
    for (int i = max<int64_t>(0, limits[row] - begin); i < count; i++) own[i] = MINUS_INFINITY;
    factors[row] = softmax(own, count, sinks[row]);
  }

  const uint8_t* const values = a.value.at(batch, key_head, begin);
  // Enough sums at once that none waits for its own last result.
  constexpr int WIDE = max(16, 8 / ROWS * LANES);
  int column = 0;
  for (; column + WIDE <= width; column += WIDE)
    mix_values<DTYPE, ROWS, WIDE / LANES>(values, a.value.position, column, count, scores, stride, factors, outs);
  for (; column < width; column += 16)
    mix_values<DTYPE, ROWS, 16 / LANES>(values, a.value.position, column, count, scores, stride, factors, outs);
}

}  // namespace
}  // namespace qx
