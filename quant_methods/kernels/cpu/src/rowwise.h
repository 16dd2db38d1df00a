// The small steps between a block's products, each on one row, in float32. `buffer` holds four rows and their padding.
#pragma once
#include "floats.h"

namespace qx {
namespace {

INLINE int64_t row_floats(int64_t width) { return round_up(width, 16); }

inline void normalize_row(const Norm& norm, int64_t row, const Options& options, float* buffer) {
  const int dtype = options.dtype;
  const int64_t width = norm.width, offset = row * width * size_of(dtype);
  float *const x = buffer, *const weight = x + row_floats(width);
  std::memset(weight - 16, 0, 16 * sizeof(float));
  read_floats(x, norm.x + offset, dtype, width);
  read_floats(weight, norm.weight, options.other_dtype, width);
  F32 squares{};
  for (int i = 0; i < width; i += LANES) squares += load<F32>(x + i) * load<F32>(x + i);
  const float factor = 1 / __builtin_sqrtf(sum(squares) / width + norm.epsilon);
  for (int i = 0; i < width; i += LANES)
    store(x + i, load<F32>(x + i) * factor * (load<F32>(weight + i) + norm.offset));
  write_floats(norm.out + offset, x, dtype, width);
}

// Every head of one position.
inline void rotate_row(const Rotary& rotary, int64_t row, int dtype, float* buffer) {
  const int64_t batch = row / rotary.positions, position = row % rotary.positions, width = rotary.width,
                half = width / 2;
  float *const x = buffer, *const cosines = x + width, *const sines = cosines + width, *const out = sines + width;
  read_floats(cosines, rotary.cosines.at(batch, 0, position), dtype, width);
  read_floats(sines, rotary.sines.at(batch, 0, position), dtype, width);
  for (int64_t head = 0; head < rotary.heads; head++) {
    read_floats(x, rotary.x.at(batch, head, position), dtype, width);
    for (int i = 0; i < half; i++) out[i] = x[i] * cosines[i] - x[i + half] * sines[i];
    for (int i = half; i < width; i++) out[i] = x[i] * cosines[i] + x[i - half] * sines[i];
    write_floats(rotary.out + ((batch * rotary.heads + head) * rotary.positions + position) * width * size_of(dtype),
                 out, dtype, width);
  }
}

inline void mix_row(const Mixture& mixture, int64_t token, const Options& options, float* buffer) {
  const int64_t width = mixture.width, row_bytes = width * size_of(options.dtype);
  float *const total = buffer, *const values = total + row_floats(width);
  std::memset(total, 0, width * sizeof(float));
  for (int64_t slot = token * mixture.chosen; slot < (token + 1) * mixture.chosen; slot++) {
    if (mixture.row_of[slot] < 0) continue;
    float share;
    read_floats(&share, mixture.shares + slot * size_of(options.other_dtype), options.other_dtype, 1);
    read_floats(values, mixture.rows + mixture.row_of[slot] * row_bytes, options.dtype, width);
    for (int i = 0; i < width; i++) total[i] += share * values[i];
  }
  write_floats(mixture.out + token * row_bytes, total, options.dtype, width);
}

}  // namespace
}  // namespace qx
