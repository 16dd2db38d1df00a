// Functions of each value, to within a few float32 ulps of the largest result.
#pragma once
#include "floats.h"

namespace qx {
namespace {

// For x below 88.
INLINE F32 exponential(F32 x) {
  const I32 power = to_integer(x * 1.44269504f);
  const F32 t = x - to_float((U32)power) * 0.693359375f + to_float((U32)power) * 2.12194440e-4f;
  const F32 series = 1 + t * (1 + t * (0.5f + t * (1.f / 6 + t * (1.f / 24 + t * (1.f / 120 + t * (1.f / 720))))));
  return x < -80 ? F32{} : series * (F32)((U32)(power + 127) << 23);
}

INLINE F32 magnitude(F32 x) { return (F32)((U32)x & 0x7FFFFFFF); }

INLINE F32 sigmoid(F32 x) {
  const F32 small = exponential(-magnitude(x));
  return (x < 0 ? small : splat(1)) / (1 + small);
}

INLINE F32 hyperbolic_tangent(F32 x) {
  const F32 square = x * x;
  const F32 series = x + x * square * (-1.f / 3 + square * (2.f / 15 + square * (-17.f / 315)));
  return square < 0.04f ? series : 2 * sigmoid(2 * x) - 1;
}

// Abramowitz and Stegun, 7.1.26.
INLINE F32 normal_distribution(F32 x) {
  const F32 z = magnitude(x) * 0.707106781f, t = 1 / (1 + 0.3275911f * z);
  const F32 series =
      t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
  const F32 tail = 0.5f * series * exponential(-z * z);
  return x < 0 ? tail : 1 - tail;
}

INLINE F32 activate(F32 x, int activation) {
  if (activation == GELU) return x * normal_distribution(x);
  return x * sigmoid(activation == SILU ? x : x * (1.595769122f + 0.0713548163f * x * x));
}

// x *= activation(gates), in whole vectors.
inline void apply_gates(float* x, const float* gates, int activation, int count) {
  for (int i = 0; i < count; i += LANES) store(x + i, load<F32>(x + i) * activate(load<F32>(gates + i), activation));
}

}  // namespace
}  // namespace qx
