// Row-major float weights: a dot product along each row, a few weight rows and activation rows at a time.
#pragma once
#include "floats.h"

namespace qx {
namespace {

template <int DTYPE, int OUTPUTS, int ROWS>
INLINE void dense_block(Weight weight, int first_output, const float* x, int64_t stride, float* out) {
  const Part& part = *weight.part;
  constexpr int SIZE = DTYPE == FLOAT32 ? 4 : 2, LINE = 64 / SIZE;
  const uint8_t* values[OUTPUTS];
  UNROLL for (int i = 0; i < OUTPUTS; i++) values[i] = weight.at(part.values, min(first_output + i, part.rows - 1));
  F32 sums[OUTPUTS][ROWS] = {};
  const auto add_line = [&](int i, const uint8_t* line, int column) INLINED {
    UNROLL for (int j = 0; j < LINE; j += LANES) {
      const F32 weights = load_floats(line, j, DTYPE);
      UNROLL for (int row = 0; row < ROWS; row++) sums[i][row] += weights * load<F32>(x + row * stride + column + j);
    }
  };
  int column = 0;
  for (; column + LINE <= part.columns; column += LINE) {
    // The next block's rows follow these, and are fetched as one stream.
    prefetch(values[0] + OUTPUTS * (part.values.stride + column * SIZE), OUTPUTS * 64);
    UNROLL for (int i = 0; i < OUTPUTS; i++) add_line(i, values[i] + column * SIZE, column);
  }
  UNROLL for (int i = 0; i < OUTPUTS; i++) {
    if (column < part.columns) {
      uint8_t rest[64] = {};
      std::memcpy(rest, values[i] + column * SIZE, (part.columns - column) * SIZE);
      add_line(i, rest, column);
    }
    UNROLL for (int row = 0; row < ROWS; row++) out[row * TILE + i] = sum(sums[i][row]);
  }
}

template <int DTYPE>
void multiply_dense_as(Weight weight, int tile, const float* x, int64_t stride, int rows, float* out) {
  for (int i = 0; i < TILE; i += 4) {
    int row = 0;
    for (; row + 2 <= rows; row += 2)
      dense_block<DTYPE, 4, 2>(weight, tile * TILE + i, x + row * stride, stride, out + row * TILE + i);
    if (row < rows) dense_block<DTYPE, 4, 1>(weight, tile * TILE + i, x + row * stride, stride, out + row * TILE + i);
  }
}

inline void multiply_dense(Weight weight, int tile, const float* x, int64_t stride, int rows, float* out) {
  if (weight.part->dtype == BFLOAT16) return multiply_dense_as<BFLOAT16>(weight, tile, x, stride, rows, out);
  if (weight.part->dtype == FLOAT16) return multiply_dense_as<FLOAT16>(weight, tile, x, stride, rows, out);
  multiply_dense_as<FLOAT32>(weight, tile, x, stride, rows, out);
}

}  // namespace
}  // namespace qx
