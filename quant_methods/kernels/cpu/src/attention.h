// Attention on 16-bit tensors, in float32. Query heads that share a key head share each load of it.
#pragma once
#include "activations.h"

namespace qx {
namespace {

constexpr float MINUS_INFINITY = -__builtin_inff();

// Lane i of the result is the sum of vector i % 4.
INLINE F32 sum_each_of_four(const F32* vectors) {
  const auto merge = [](F32 a, F32 b, int bit) INLINED {
    const auto second = (lane_numbers() & bit) != 0;
    return (second ? b : a) + permute(second ? a : b, lane_numbers() ^ bit);
  };
  F32 sums = merge(merge(vectors[0], vectors[1], 1), merge(vectors[2], vectors[3], 1), 2);
  UNROLL for (int distance = 4; distance < LANES; distance *= 2) sums += permute(sums, lane_numbers() ^ distance);
  return sums;
}

// Turns scores into weights, and returns the factor that makes them sum to one. A row that sees no key gives zeros.
inline float softmax(float* scores, int count) {
  store(scores + count, splat(MINUS_INFINITY));
  F32 largest = splat(-0x1p127f), total{};
  for (int i = 0; i < count; i += LANES) largest = max(largest, load<F32>(scores + i));
  const float shift = reduce(largest, [](F32 a, F32 b) { return max(a, b); });
  for (int i = 0; i < count; i += LANES) {
    const F32 weights = exponential(load<F32>(scores + i) - shift);
    store(scores + i, weights), total += weights;
  }
  return sum(total) == 0 ? 0 : 1 / sum(total);
}

INLINE int64_t score_stride(const Attention& a) { return round_up(a.keys, 16) + 16; }
INLINE int64_t attention_floats(const Attention& a) { return 4 * (a.width + score_stride(a)); }

// Rows `first` to `first + ROWS` of one key head's queries, which are counted by position and then by head.
template <int DTYPE, int ROWS>
void attend(const Attention& a, int64_t batch, int64_t key_head, int64_t first, float* buffer) {
  const int64_t group = a.heads / a.key_heads, width = a.width, stride = score_stride(a);
  float *const queries = buffer, *const scores = buffer + ROWS * width;
  const uint8_t* masks[ROWS];
  uint8_t* outs[ROWS];
  int64_t limits[ROWS], begin = a.keys, end = 0;
  for (int row = 0; row < ROWS; row++) {
    const int64_t index = min(first + row, a.queries * group - 1), position = index / group,
                  head = key_head * group + index % group;
    read_floats(queries + row * width, a.query.at(batch, head, position), DTYPE, width);
    outs[row] = a.out + 2 * ((batch * a.queries + position) * a.heads + head) * width;
    masks[row] = a.mask.data ? a.mask.at(batch, head, position) : nullptr;
    int64_t low = 0, high = a.causal ? min(position + 1, a.keys) : a.keys;
    while (masks[row] && high && !masks[row][high - 1]) high--;
    while (masks[row] && low < high && !masks[row][low]) low++;
    limits[row] = high, begin = min(begin, low), end = max(end, high);
  }
  const int count = end - begin;

  for (int i = 0; i < count; i++) {
    const uint8_t* key = a.key.at(batch, key_head, begin + i);
    F32 sums[4] = {};
    for (int column = 0; column < width; column += 16) UNROLL for (int j = 0; j < 16; j += LANES) {
        const F32 values = load_floats(key, column + j, DTYPE);
        UNROLL for (int row = 0; row < ROWS; row++) sums[row] += values * load<F32>(queries + row * width + column + j);
      }
    const F32 dots = sum_each_of_four(sums) * a.scale;
    UNROLL for (int row = 0; row < ROWS; row++) scores[row * stride + i] = dots[row];
  }

  float factors[ROWS];
  for (int row = 0; row < ROWS; row++) {
    for (int i = masks[row] ? 0 : limits[row]; i < count; i++)
      if (begin + i >= limits[row] || !masks[row][begin + i]) scores[row * stride + i] = MINUS_INFINITY;
    factors[row] = softmax(scores + row * stride, count);
  }

  for (int column = 0; column < width; column += 16) {
    F32 sums[ROWS][16 / LANES] = {};
    const uint8_t* value = a.value.at(batch, key_head, begin);
    for (int i = 0; i < count; i++, value += a.value.position) UNROLL for (int v = 0; v < 16 / LANES; v++) {
        const F32 values = load_floats(value, column + v * LANES, DTYPE);
        UNROLL for (int row = 0; row < ROWS; row++) sums[row][v] += values * scores[row * stride + i];
      }
    UNROLL for (int row = 0; row < ROWS; row++) UNROLL for (int v = 0; v < 16 / LANES; v++)
        store_floats(outs[row], column + v * LANES, DTYPE, sums[row][v] * factors[row]);
  }
}

}  // namespace
}  // namespace qx
