// Any number of rows times any weight: decode a panel of it to float32, then share that among the rows.
#pragma once
#include "grouped_float.h"
#include "grouped_int8.h"
#include "trellis.h"

namespace qx {
namespace {

using Decoder = void (*)(Weight, int tile, int first_chunk, int chunks, float* panel);
constexpr int PANEL_CHUNKS = 4;

template <int CODEC> Decoder trellis_decoder(const Part& part, bool exact) {
  if (exact) return decode_trellis<CODEC, true, 0>;
  return with_rate(part, [](auto rate) -> Decoder { return decode_trellis<CODEC, false, decltype(rate)::HALF_BITS>; });
}

inline Decoder decoder_of(const Part& part, bool exact) {
  if (part.codec == TRELLIS_3INST) return trellis_decoder<TRELLIS_3INST>(part, exact);
  if (part.codec == TRELLIS_MCG) return trellis_decoder<TRELLIS_MCG>(part, exact);
  if (part.codec == TRELLIS_MUL1) return trellis_decoder<TRELLIS_MUL1>(part, exact);
  return with_codec(part, [](auto tag) -> Decoder { return decode_grouped<typename decltype(tag)::Type>; });
}

template <int ROWS>
INLINE void multiply_floats(const float* panel, int columns, const float* x, int64_t stride, float* out) {
  F32 sums[ROWS][TILE_VECTORS] = {};
  for (int column = 0; column < columns; column++) UNROLL for (int v = 0; v < TILE_VECTORS; v++) {
      F32 weights = load<F32>(panel + column * TILE + v * LANES);
      if (ROWS > 1) pin(weights);
      UNROLL for (int row = 0; row < ROWS; row++) sums[row][v] += weights * x[row * stride + column];
    }
  UNROLL for (int row = 0; row < ROWS; row++) UNROLL for (int v = 0; v < TILE_VECTORS; v++)
      store(out + row * TILE + v * LANES, load<F32>(out + row * TILE + v * LANES) + sums[row][v]);
}

// x is [rows, stride] and out is [rows, TILE].
inline void multiply_float_panels(Decoder decode, Weight weight, int tile, const float* x, int64_t stride, int rows,
                                  float* out) {
  constexpr int ROWS = LANES == 16 ? 8 : QX_INT8 ? 3 : 1;
  alignas(64) float panel[PANEL_CHUNKS * CHUNK * TILE];
  std::memset(out, 0, rows * TILE * sizeof(float));
  for (int first = 0, chunks = chunks_of(*weight.part); first < chunks; first += PANEL_CHUNKS) {
    const int count = min(PANEL_CHUNKS, chunks - first), columns = count * CHUNK;
    const float* inputs = x + first * CHUNK;
    decode(weight, tile, first, count, panel);
    int row = 0;
    for (; row + ROWS <= rows; row += ROWS)
      multiply_floats<ROWS>(panel, columns, inputs + row * stride, stride, out + row * TILE);
    for (; row + 2 <= rows; row += 2)
      multiply_floats<2>(panel, columns, inputs + row * stride, stride, out + row * TILE);
    if (row < rows) multiply_floats<1>(panel, columns, inputs + row * stride, stride, out + row * TILE);
  }
}

// Weights that int8 cannot hold still multiply twice as fast as int16 as they do as float32.
struct alignas(64) ShortPanel {
  uint32_t pairs[SPAN][CHUNK / 2][TILE];
  float scales[SPAN][TILE];
};

INLINE F32 largest_in_columns(const float* chunk) {
  I32 largest{};
  UNROLL for (int column = 0; column < CHUNK; column++) largest =
      larger_magnitude(largest, load<F32>(chunk + column * TILE));
  return (F32)largest;
}

inline void round_weights(const float* values, ShortPanel& panel, int chunk) {
  for (int lane = 0; lane < TILE; lane += LANES) {
    const F32 scale = largest_in_columns(values + lane) * (1.f / INT16_LIMIT), inverse = inverse_or_zero(scale);
    store(panel.scales[chunk] + lane, scale);
    UNROLL for (int pair = 0; pair < CHUNK / 2; pair++) {
      const U32 even = (U32)to_integer(load<F32>(values + 2 * pair * TILE + lane) * inverse);
      const U32 odd = (U32)to_integer(load<F32>(values + (2 * pair + 1) * TILE + lane) * inverse);
      store(panel.pairs[chunk][pair] + lane, (even & 0xFFFF) | odd << 16);
    }
  }
}

template <int ROWS> INLINE void multiply_shorts(const ShortPanel& panel, int count, const Int16Chunk* x, float* out) {
  for (int lane = 0; lane < TILE; lane += 2 * LANES)
    for (int chunk = 0; chunk < count; chunk++) {
      U32 dots[ROWS][2] = {};
      UNROLL for (int pair = 0; pair < CHUNK / 2; pair++) {
        U32 weights[2] = {load<U32>(panel.pairs[chunk][pair] + lane),
                          load<U32>(panel.pairs[chunk][pair] + lane + LANES)};
        pin(weights[0]), pin(weights[1]);
        UNROLL for (int row = 0; row < ROWS; row++) UNROLL for (int v = 0; v < 2; v++) {
          dots[row][v] = dot_pairs(dots[row][v], weights[v], splat_word(x[row * SPAN + chunk].values + 2 * pair));
          pin(dots[row][v]);
        }
      }
      UNROLL for (int row = 0; row < ROWS; row++) UNROLL for (int v = 0; v < 2; v++) {
        const F32 scale = load<F32>(panel.scales[chunk] + lane + v * LANES) * x[row * SPAN + chunk].scale;
        *reinterpret_cast<F32*>(out + row * TILE + lane + v * LANES) += to_float(dots[row][v]) * scale;
      }
    }
}

inline void multiply_short_panels(Decoder decode, Weight weight, int tile, const Int16Chunk* x, int rows, float* out) {
  alignas(64) float values[CHUNK * TILE];
  ShortPanel panel;
  std::memset(out, 0, rows * TILE * sizeof(float));
  for (int first = 0, chunks = chunks_of(*weight.part); first < chunks; first += SPAN) {
    const int count = min(SPAN, chunks - first);
    for (int chunk = 0; chunk < count; chunk++) {
      decode(weight, tile, first + chunk, 1, values);
      round_weights(values, panel, chunk);
    }
    int row = 0;
    for (; row + 4 <= rows; row += 4)
      multiply_shorts<4>(panel, count, x + chunk_index(rows, row, first), out + row * TILE);
    for (; row < rows; row++) multiply_shorts<1>(panel, count, x + chunk_index(rows, row, first), out + row * TILE);
  }
}

#if QX_INT8
// A trellis's values, and its inputs after their Hadamard, are so nearly Gaussian that both can be rounded to int8.
constexpr int BYTE_EXCESS = SIGNED_BYTES ? 0 : 128;

inline void multiply_byte_panels(Decoder decode, Weight weight, int tile, const Int8Rows& inputs,
                                 float* __restrict out) {
  const Int8Rows x = inputs;
  alignas(64) float values[CHUNK * TILE];
  alignas(64) StepFactors factors[2];
  std::memset(out, 0, x.rows * TILE * sizeof(float));
  for (int chunk = 0; chunk < x.chunks; chunk++) {
    decode(weight, tile, chunk, 1, values);
    for (int lane = 0; lane < TILE; lane += HELD * LANES) {
      U32 quads[HELD][8];
      UNROLL for (int v = 0, at = lane; v < HELD; v++, at += LANES) {
        const F32 scale = largest_in_columns(values + at) * (1.f / 127), inverse = inverse_or_zero(scale);
        store(factors[at / STRIP].scales + at % STRIP, scale);
        UNROLL for (int quad = 0; quad < 8; quad++) {
          quads[v][quad] = U32{} + BYTE_EXCESS * EACH_BYTE;
          UNROLL for (int j = 0; j < 4; j++) quads[v][quad] ^=
              ((U32)to_integer(load<F32>(values + (4 * quad + j) * TILE + at) * inverse) & 0xFF) << 8 * j;
        }
      }
      add_chunk<8, CHUNK, false>(quads, {factors, factors + 1}, lane, x, chunk, out);
    }
  }
}
#endif

}  // namespace
}  // namespace qx
