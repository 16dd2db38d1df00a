// The transforms around a matrix, on one float32 row. Indices come from the weight's bytes, so they are clamped.
#pragma once
#include "activations.h"

namespace qx {
namespace {

inline void hadamard(float* x, int count, int block) {
  const float scale = 1 / __builtin_sqrtf(block);
  for (int i = 0; i < count; i += LANES) {
    F32 values = load<F32>(x + i) * scale;
    UNROLL for (int bit = 0; bit < LANE_BITS; bit++) {
      const int distance = 1 << bit;
      const F32 signs = (lane_numbers() & distance) != 0 ? splat(-1) : splat(1);
      if (distance < block) values = values * signs + permute(values, lane_numbers() ^ distance);
    }
    store(x + i, values);
  }
  for (int distance = LANES; distance < block; distance *= 2)
    for (int first = 0; first < count; first += 2 * distance)
      for (int i = first; i < first + distance; i += LANES) {
        const F32 low = load<F32>(x + i), high = load<F32>(x + i + distance);
        store(x + i, low + high), store(x + i + distance, low - high);
      }
}

// `spare` is a buffer as long as x.
inline void multiply_by(float* x, float* spare, const uint8_t* scales, int dtype, int count) {
  read_floats(spare, scales, dtype, count);
  for (int i = 0; i < count; i++) x[i] *= spare[i];
}

// Within an ulp or two, for the angles of a few turns that a writer learns.
INLINE void sine_and_cosine(F32 angle, F32& sine, F32& cosine) {
  const U32 quadrant = (U32)to_integer(angle * 0.636619772f);
  const F32 turns = to_float(quadrant);
  const F32 t = angle - turns * 1.5703125f - turns * 4.837512969970703125e-4f - turns * 7.54978995489188e-8f, u = t * t;
  const F32 s = t + t * u * (-1.f / 6 + u * (1.f / 120 + u * (-1.f / 5040 + u * (1.f / 362880))));
  const F32 c = 1 + u * (-0.5f + u * (1.f / 24 + u * (-1.f / 720 + u * (1.f / 40320))));
  sine = (F32)((U32)((quadrant & 1) != 0 ? c : s) ^ (quadrant & 2) << 30);
  cosine = (F32)((U32)((quadrant & 1) != 0 ? s : c) ^ ((quadrant + 1) & 2) << 30);
}

inline void rotate_pairs(Weight weight, int round, float* x, float* spare) {
  const Part& part = *weight.part;
  const int count = part.columns / 2, span = part.rotation_span;
  const uint8_t* pairs = weight.at(part.pairs, round);
  read_floats(spare, weight.at(part.angles, round), part.angle_dtype, count);
  F32 sine{}, cosine{};
  for (int pair = 0, first = 0; pair < count; pair++) {
    if (pair % LANES == 0) sine_and_cosine(load<F32>(spare + pair), sine, cosine);
    if (2 * pair == first + span) first += span;
    float& a = x[first + min<int>(load<uint16_t>(pairs + 4 * pair), span - 1)];
    float& b = x[first + min<int>(load<uint16_t>(pairs + 4 * pair + 2), span - 1)];
    const float s = sine[pair % LANES], c = cosine[pair % LANES], turned = a * c + b * s;
    b = b * c - a * s, a = turned;
  }
}

inline void mix(Weight weight, const float* __restrict x, float* __restrict out) {
  const int order = weight.part->mix_order, width = weight.part->columns / order;
  const auto* signs = reinterpret_cast<const int8_t*>(weight.at(weight.part->mix));
  const float scale = 1 / __builtin_sqrtf(order);
  for (int to = 0; to < order; to++) {
    std::memset(out + to * width, 0, width * sizeof(float));
    for (int from = 0; from < order; from++) {
      const float factor = signs[to * order + from] * scale;
      for (int i = 0; i < width; i++) out[to * width + i] += factor * x[from * width + i];
    }
  }
}

inline void reorder(Weight weight, const float* x, float* out) {
  const uint32_t columns = weight.part->columns;
  const uint8_t* order = weight.at(weight.part->order);
  for (uint32_t i = 0; i < columns; i++) out[i] = x[min(load<uint32_t>(order + 4 * i), columns - 1)];
}

INLINE bool changes_input(const Part& part) {
  return part.in_features != part.columns || part.input_scales.present() || part.rotation_rounds ||
         part.input_hadamard || part.mix_order || part.order.present();
}

// One row of the layer's input as the matrix's, padded with zeros to whole chunks. Returns `x` or `spare`.
inline float* transform_input(const Product& product, int64_t row, int dtype, float* x, float* spare) {
  const Weight weight = product.weight;
  const Part& part = *weight.part;
  const int padded = chunks_of(part) * CHUNK, end = part.in_start + part.in_features;
  const auto exchange = [&] {
    float* const held = x;
    x = spare, spare = held;
    std::memset(x + part.columns, 0, (padded - part.columns) * sizeof(float));
  };
  std::memset(x, 0, part.in_start * sizeof(float));
  const int64_t offset = row * product.x_stride * size_of(dtype);
  read_floats(x + part.in_start, product.x + offset, dtype, part.in_features);
  if (product.gates) {
    read_floats(spare, product.gates + offset, dtype, part.in_features);
    apply_gates(x + part.in_start, spare, product.activation, part.in_features);
  }
  std::memset(x + end, 0, (padded - end) * sizeof(float));
  if (part.input_scales.present())
    multiply_by(x, spare, weight.at(part.input_scales), part.input_scale_dtype, part.columns);
  for (int round = 0; round < part.rotation_rounds; round++) rotate_pairs(weight, round, x, spare);
  if (part.input_hadamard) hadamard(x, part.columns, part.input_hadamard);
  if (part.mix_order) mix(weight, x, spare), exchange();
  if (part.order.present()) reorder(weight, x, spare), exchange();
  return x;
}

// `y` holds `count` of the matrix's outputs from `first` on. Writes those that belong to the layer.
inline void finish_output(const Product& product, const Options& options, int64_t row, int first, int count, float* y,
                          float* spare) {
  const Part& part = *product.weight.part;
  if (part.output_hadamard) hadamard(y, count, part.output_hadamard);
  if (part.output_scales.present())
    multiply_by(y, spare, product.weight.at(part.output_scales, first), part.output_scale_dtype, count);
  const int low = max(first, part.out_start), kept = min(first + count, part.out_start + part.out_features) - low;
  if (kept <= 0) return;
  const int64_t place = part.first_output + low - part.out_start;
  y += low - first;
  if (product.scale != 1)
    for (int i = 0; i < kept; i++) y[i] *= product.scale;
  if (product.bias) {
    const int dtype = product.bias_dtype < 0 ? options.other_dtype : product.bias_dtype;
    read_floats(spare, product.bias + place * size_of(dtype), dtype, kept);
    for (int i = 0; i < kept; i++) y[i] += spare[i];
  }
  const int dtype = product.out_dtype < 0 ? options.dtype : product.out_dtype;
  write_floats(product.out + (row * product.out_stride + place) * size_of(dtype), y, dtype, kept);
}

}  // namespace
}  // namespace qx
