// The layers that carry a state from one position to the next. interface.h has the formulas. They go position by
// position even over a prompt: a head's state stays in the cache, so chunking would only add arithmetic.
#pragma once
#include "elementwise.h"

namespace qx {
namespace {

constexpr int CHANNEL_BLOCK = 128;

// TAPS is 0 to read their number at run time.
template <int TAPS> void convolve_block(const Convolution& c, int64_t batch, int64_t first) {
  const int taps = TAPS ? TAPS : c.weight.shape[3], count = min<int64_t>(CHANNEL_BLOCK, c.x.shape[3] - first);
  alignas(64) float stored[MOST_TAPS * CHANNEL_BLOCK], weights[MOST_TAPS][CHANNEL_BLOCK];
  alignas(64) float window[MOST_TAPS][CHANNEL_BLOCK], bias[CHANNEL_BLOCK] = {}, out[CHANNEL_BLOCK];
  const auto read_by_tap = [&](float (*to)[CHANNEL_BLOCK], const uint8_t* from, int dtype) INLINED {
    if (from) read_floats(stored, from, dtype, count * taps);
    const int known = from ? count * taps : 0;
    std::memset(stored + known, 0, (CHANNEL_BLOCK * taps - known) * sizeof(float));
    for (int channel = 0; channel < CHANNEL_BLOCK; channel++)
      UNROLL for (int tap = 0; tap < taps; tap++) to[tap][channel] = stored[channel * taps + tap];
  };
  uint8_t* const state = c.state.data ? c.state.at(0, batch, first) : nullptr;
  read_by_tap(weights, c.weight.at(0, 0, first), c.weight.dtype);
  read_by_tap(window, state, c.state.dtype);
  if (c.bias.data) read_floats(bias, c.bias.at(0, 0, 0, first), c.bias.dtype, count);

  for (int64_t position = 0; position < c.x.shape[2]; position++) {
    std::memmove(window[0], window[1], (taps - 1) * sizeof window[0]);
    read_strided(window[taps - 1], c.x.at(0, batch, position, first), c.x.dtype, c.x.strides[3], count);
    for (int i = 0; i < count; i += LANES) {
      F32 total = load<F32>(bias + i);
      UNROLL for (int tap = 0; tap < taps; tap++) total += load<F32>(window[tap] + i) * load<F32>(weights[tap] + i);
      store(out + i, c.applies_silu ? activate(total, SILU) : total);
    }
    write_floats(c.out.at(0, batch, position, first), out, c.out.dtype, count);
  }

  if (!state) return;
  for (int channel = 0; channel < CHANNEL_BLOCK; channel++)
    UNROLL for (int tap = 0; tap < taps; tap++) stored[channel * taps + tap] = window[tap][channel];
  write_floats(state, stored, c.state.dtype, count * taps);
}

INLINE int64_t vector_floats(const Recurrence& r) {
  return round_up(max(r.next_state.shape[2], r.next_state.shape[3]), 16);
}
// Four vectors and a head's state.
INLINE int64_t recurrence_floats(const Recurrence& r) { return (4 + r.next_state.shape[2]) * vector_floats(r); }

// What one head takes at one position.
struct Position {
  float *query, *key, *value, *out;
  float decay, rate;
  Position(const Recurrence& r, int64_t batch, int64_t position, int64_t head, float* buffer)
      : query(buffer), key(query + vector_floats(r)), value(key + vector_floats(r)), out(value + vector_floats(r)) {
    const int64_t key_head = head / (r.value.shape[2] / r.key.shape[2]);
    read_floats(query, r.query.at(batch, position, key_head), r.query.dtype, r.query.shape[3]);
    read_floats(key, r.key.at(batch, position, key_head), r.key.dtype, r.key.shape[3]);
    read_floats(value, r.value.at(batch, position, head), r.value.dtype, r.value.shape[3]);
    decay = __builtin_expf(read_value(r.decay.at(batch, position, head), r.decay.dtype));
    rate = read_value(r.rate.at(batch, position, head), r.rate.dtype);
  }
};

// Both are zero from `count` to the end of its vector.
INLINE float dot(const float* a, const float* b, int count) {
  F32 total{};
  for (int i = 0; i < count; i += LANES) total += load<F32>(a + i) * load<F32>(b + i);
  return sum(total);
}

inline void scale_to_length(float* x, int count, float length) {
  const float factor = length / __builtin_sqrtf(dot(x, x, count) + 1e-6f);
  for (int i = 0; i < count; i += LANES) store(x + i, load<F32>(x + i) * factor);
}

// Yang, Kautz and Hatamizadeh, "Gated Delta Networks" (2024). Each run of VECTORS columns of the state is on its own.
template <int VECTORS> void run_delta_rule(const Recurrence& r, int64_t batch, int64_t head, float* buffer) {
  constexpr int WIDTH = VECTORS * LANES;
  const int64_t rows = r.next_state.shape[2], width = r.next_state.shape[3], positions = r.out.shape[1];
  const auto* const first_state = reinterpret_cast<const float*>(r.state.at(batch, head));
  auto* const last_state = reinterpret_cast<float*>(r.next_state.at(batch, head));
  // Between positions, a run's rows lie together. A power of two apart, they would push each other out of the cache.
  float* const held = buffer + 4 * vector_floats(r);
  std::memset(buffer, 0, 2 * vector_floats(r) * sizeof(float));

  for (int64_t position = 0; position < positions; position++) {
    const Position at(r, batch, position, head, buffer);
    scale_to_length(at.query, rows, 1 / __builtin_sqrtf(rows));
    scale_to_length(at.key, rows, 1);
    const float overlap = dot(at.query, at.key, rows);
    const bool is_first = position == 0, is_last = position == positions - 1;
    for (int64_t column = 0; column < width; column += WIDTH) {
      const float* const from = is_first ? first_state + column : held + column * rows;
      float* const to = is_last ? last_state + column : held + column * rows;
      const int64_t from_step = is_first ? width : WIDTH, to_step = is_last ? width : WIDTH;
      const auto* const next_head = reinterpret_cast<const uint8_t*>(first_state + rows * (width + column));
      F32 recalled[VECTORS] = {}, answers[VECTORS] = {}, changes[VECTORS];
      for (int64_t row = 0; row < rows; row++) UNROLL for (int v = 0; v < VECTORS; v++) {
          const F32 state = load<F32>(from + row * from_step + v * LANES);
          recalled[v] += state * at.key[row];
          answers[v] += state * at.query[row];
        }
      UNROLL for (int v = 0; v < VECTORS; v++) {
        changes[v] = (load<F32>(at.value + column + v * LANES) - recalled[v] * at.decay) * at.rate;
        store(at.out + column + v * LANES, answers[v] * at.decay + changes[v] * overlap);
      }
      const float decay = at.decay;
      for (int64_t row = 0; row < rows; row++) {
        if (is_last) prefetch(next_head + row * WIDTH * sizeof(float), WIDTH * sizeof(float));
        const float key = at.key[row];
        UNROLL for (int v = 0; v < VECTORS; v++) store(
            to + row * to_step + v * LANES, load<F32>(from + row * from_step + v * LANES) * decay + changes[v] * key);
      }
    }
    write_floats(r.out.at(batch, position, head), at.out, r.out.dtype, width);
  }
}

// Dao and Gu, "Transformers are SSMs" (2024), which is Mamba-2. The rows are a multiple of 4.
inline void run_state_space(const Recurrence& r, int64_t batch, int64_t head, float* buffer) {
  const int64_t rows = r.next_state.shape[2], width = r.next_state.shape[3];
  const auto* from = reinterpret_cast<const float*>(r.state.at(batch, head));
  auto* const to = reinterpret_cast<float*>(r.next_state.at(batch, head));
  for (int64_t position = 0; position < r.out.shape[1]; position++, from = to) {
    const Position at(r, batch, position, head, buffer);
    const float decay = at.decay;
    for (int64_t row = 0; row < rows; row += 4) {
      F32 totals[4] = {};
      float inputs[4];
      UNROLL for (int i = 0; i < 4; i++) inputs[i] = at.value[row + i] * at.rate;
      for (int64_t column = 0; column < width; column += LANES) {
        const F32 key = load<F32>(at.key + column), query = load<F32>(at.query + column);
        UNROLL for (int i = 0; i < 4; i++) {
          const F32 state = load<F32>(from + (row + i) * width + column) * decay + key * inputs[i];
          store(to + (row + i) * width + column, state);
          totals[i] += state * query;
        }
      }
      const F32 outs = sum_each_of_four(totals);
      std::memcpy(at.out + row, &outs, 4 * sizeof(float));
    }
    write_floats(r.out.at(batch, position, head), at.out, r.out.dtype, rows);
  }
}

}  // namespace
}  // namespace qx
