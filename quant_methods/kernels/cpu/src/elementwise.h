// torch's elementwise operations and reductions, on one row of strided tensors. As in torch, the arithmetic is float32.
#pragma once
#include "activations.h"

namespace qx {
namespace {

constexpr int BLOCK = 512;  // values that are converted at a time

INLINE int bytes_of(int dtype) { return dtype == INT64 ? 8 : dtype >= UINT8 ? 1 : size_of(dtype); }

inline float read_value(const uint8_t* from, int dtype) {
  if (dtype == INT64) return load<int64_t>(from);
  if (dtype >= UINT8) return *from;
  if (dtype == FLOAT32) return load<float>(from);
  uint8_t padded[sizeof(F32)] = {from[0], from[1]};
  return load_floats(padded, 0, dtype)[0];
}

// `to` has room for whole vectors.
inline void read_strided(float* to, const uint8_t* from, int dtype, int64_t stride, int count) {
  if (dtype <= FLOAT16 && stride == size_of(dtype)) return read_floats(to, from, dtype, count);
  if (stride == 0) {
    const F32 value = splat(read_value(from, dtype));
    for (int i = 0; i < count; i += LANES) store(to + i, value);
  } else if (dtype == BFLOAT16 || dtype == FLOAT16) {
    uint16_t together[BLOCK];
    for (int i = 0; i < count; i++) together[i] = load<uint16_t>(from + i * stride);
    read_floats(to, reinterpret_cast<uint8_t*>(together), dtype, count);
  } else {
    for (int i = 0; i < count; i++) to[i] = read_value(from + i * stride, dtype);
  }
}

// Floats or booleans.
inline void write_strided(uint8_t* to, const float* from, int dtype, int64_t stride, int count) {
  if (dtype == BOOL) {
    for (int i = 0; i < count; i++) to[i * stride] = from[i] != 0;
  } else if (stride == size_of(dtype)) {
    write_floats(to, from, dtype, count);
  } else if (dtype == FLOAT32) {
    for (int i = 0; i < count; i++) store(to + i * stride, from[i]);
  } else {
    uint16_t together[BLOCK];
    write_floats(reinterpret_cast<uint8_t*>(together), from, dtype, count);
    for (int i = 0; i < count; i++) store(to + i * stride, together[i]);
  }
}

template <class Scalar> INLINE F32 each_lane(F32 a, F32 b, Scalar scalar) {
  for (int lane = 0; lane < LANES; lane++) a[lane] = scalar(a[lane], b[lane]);
  return a;
}

template <Function FUNCTION> INLINE F32 apply(F32 a, F32 b, F32 c) {
  using F = Function;
  const auto root = [](float x, float) INLINED { return __builtin_sqrtf(x); };
  const auto log_1_plus = [](float x, float) INLINED { return __builtin_log1pf(x); };
  switch (FUNCTION) {
    case F::COPY: return a;
    case F::ADD: return a + b;
    case F::SUBTRACT: return a - b;
    case F::MULTIPLY: return a * b;
    case F::DIVIDE: return a / b;
    case F::MAXIMUM: return (a > b) | (a != a) ? a : b;
    case F::MINIMUM: return (a < b) | (a != a) ? a : b;
    case F::EQUAL: return a == b ? splat(1) : F32{};
    case F::LESS: return a < b ? splat(1) : F32{};
    case F::WHERE: return a != 0 ? b : c;
    case F::POWER: return each_lane(a, b, [](float x, float y) { return __builtin_powf(x, y); });
    case F::EXP: return a > 88 ? splat(__builtin_inff()) : exponential(a);
    case F::LOG: return each_lane(a, a, [](float x, float) { return __builtin_logf(x); });
    case F::LOG1P: return each_lane(a, a, log_1_plus);
    case F::SQRT: return each_lane(a, a, root);
    case F::RSQRT: return 1 / each_lane(a, a, root);
    case F::ABS: return magnitude(a);
    case F::FLOOR: return each_lane(a, a, [](float x, float) { return __builtin_floorf(x); });
    case F::TANH: return hyperbolic_tangent(a);
    case F::SIGMOID: return sigmoid(a);
    case F::SOFTPLUS: return a > 20 ? a : each_lane(exponential(a), a, log_1_plus);
    case F::SILU: return activate(a, SILU);
    case F::GELU: return activate(a, GELU);
    case F::GELU_TANH: return activate(a, GELU_TANH);
  }
  return a;
}

template <Function FUNCTION> void map_row(const Map& map, int64_t i, int64_t j, int64_t k) {
  const View& out = *map.out;
  alignas(64) float values[3][BLOCK];
  for (int64_t first = 0; first < out.shape[3]; first += BLOCK) {
    const int count = min<int64_t>(BLOCK, out.shape[3] - first);
    for (int input = 0; input < map.count; input++) {
      const View& view = map.inputs[input];
      store(values[input] + (count - 1) / LANES * LANES, splat(1));  // what lies past the end must not be slow
      read_strided(values[input], view.at(i, j, k, first), view.dtype, view.strides[3], count);
    }
    for (int at = 0; at < count; at += LANES) {
      const auto input = [&](int index) INLINED { return load<F32>(values[index] + at); };
      store(values[0] + at, apply<FUNCTION>(input(0), input(1), input(2)));
    }
    write_strided(out.at(i, j, k, first), values[0], out.dtype, out.strides[3], count);
  }
}

// Between tensors of one dtype, which keeps integers whole.
inline void copy_row(const Map& map, int64_t i, int64_t j, int64_t k) {
  const View &out = *map.out, &x = map.inputs[0];
  const int size = bytes_of(out.dtype);
  if (out.strides[3] == size && x.strides[3] == size)
    return void(std::memmove(out.at(i, j, k), x.at(i, j, k), out.shape[3] * size));
  if (out.dtype != INT64) return map_row<Function::COPY>(map, i, j, k);
  for (int64_t l = 0; l < out.shape[3]; l++) store(out.at(i, j, k, l), load<int64_t>(x.at(i, j, k, l)));
}

inline auto row_mapper(const Map& map) {
  if (map.function == Function::COPY && map.out->dtype == map.inputs[0].dtype) return copy_row;
  switch (map.function) {
#define X(name) \
  case Function::name: return map_row<Function::name>;
    QX_FUNCTIONS(X)
#undef X
  }
  return copy_row;
}

inline void reduce_row(const Reduction& reduction, int64_t i, int64_t j, int64_t k) {
  const View& x = reduction.x;
  const auto combine = [&](F32 a, F32 b) {
    return reduction.takes_maximum ? apply<Function::MAXIMUM>(a, b, b) : a + b;
  };
  const F32 neutral = splat(reduction.takes_maximum ? -__builtin_inff() : 0);
  F32 total = neutral;
  alignas(64) float values[BLOCK + LANES];
  for (int64_t first = 0; first < x.shape[3]; first += BLOCK) {
    const int count = min<int64_t>(BLOCK, x.shape[3] - first);
    read_strided(values, x.at(i, j, k, first), x.dtype, x.strides[3], count);
    store(values + count, neutral);
    for (int at = 0; at < count; at += LANES) total = combine(total, load<F32>(values + at));
  }
  const float result = reduce(total, combine) * reduction.factor;
  write_floats(reduction.out.at(i, j, k), &result, reduction.out.dtype, 1);
}

}  // namespace
}  // namespace qx
