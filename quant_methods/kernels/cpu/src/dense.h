// Row-major float weights: a dot product along each row, a few weight rows and activation rows at a time.
#pragma once
#include "floats.h"

namespace qx {
namespace {

constexpr int DENSE_OUTPUTS = 4;

template <int DTYPE, int ROWS>
INLINE void dense_block(Weight weight, int first_output, const float* x, int64_t stride, float* out) {
  constexpr int OUTPUTS = DENSE_OUTPUTS;
  const Part& part = *weight.part;
  constexpr int SIZE = DTYPE == FLOAT32 ? 4 : 2, LINE = 64 / SIZE;
  const uint8_t* values[OUTPUTS];
  UNROLL for (int i = 0; i < OUTPUTS; i++) values[i] = weight.at(part.values, min(first_output + i, part.rows - 1));
  F32 sums[ROWS][OUTPUTS] = {};
  const auto add_line = [&](int i, const uint8_t* line, int column) INLINED {
    UNROLL for (int j = 0; j < LINE; j += LANES) {
      const F32 weights = load_floats(line, j, DTYPE);
      UNROLL for (int row = 0; row < ROWS; row++) sums[row][i] += weights * load<F32>(x + row * stride + column + j);
    }
  };
  int column = 0;
  for (; column + LINE <= part.columns; column += LINE) {
    // The next block's rows follow these, and are fetched as one stream.
    prefetch(values[0] + max<int64_t>(PREFETCH_BYTES, OUTPUTS * part.values.stride) + OUTPUTS * column * SIZE,
             OUTPUTS * 64);
    UNROLL for (int i = 0; i < OUTPUTS; i++) add_line(i, values[i] + column * SIZE, column);
  }
  if (column < part.columns) UNROLL for (int i = 0; i < OUTPUTS; i++) {
      uint8_t rest[64] = {};
      std::memcpy(rest, values[i] + column * SIZE, (part.columns - column) * SIZE);
      add_line(i, rest, column);
    }
  UNROLL for (int row = 0; row < ROWS; row++) {
    const F32 totals = sum_each_of_four(sums[row]);
    std::memcpy(out + row * TILE, &totals, OUTPUTS * sizeof(float));
  }
}

template <int DTYPE>
void multiply_dense_as(Weight weight, int first, int count, const float* x, int64_t stride, int rows, float* out) {
  for (int i = 0; i < count; i += DENSE_OUTPUTS) {
    int row = 0;
    for (; row + 2 <= rows; row += 2)
      dense_block<DTYPE, 2>(weight, first + i, x + row * stride, stride, out + row * TILE + i);
    if (row < rows) dense_block<DTYPE, 1>(weight, first + i, x + row * stride, stride, out + row * TILE + i);
  }
}

// `count` outputs from `first` on, at most a tile of them. `out` is [rows, TILE].
inline void multiply_dense(Weight weight, int first, int count, const float* x, int64_t stride, int rows, float* out) {
  const int dtype = weight.part->dtype;
  if (dtype == BFLOAT16) return multiply_dense_as<BFLOAT16>(weight, first, count, x, stride, rows, out);
  if (dtype == FLOAT16) return multiply_dense_as<FLOAT16>(weight, first, count, x, stride, rows, out);
  multiply_dense_as<FLOAT32>(weight, first, count, x, stride, rows, out);
}

}  // namespace
}  // namespace qx
