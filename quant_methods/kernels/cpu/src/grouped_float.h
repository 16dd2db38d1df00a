// Affine and Table weights as float32.
#pragma once
#include "codecs.h"

namespace qx {
namespace {

// The four columns of a quad. e4m3 values come out 256 times too small.
template <Meaning MEANING> INLINE void quad_values(const Part& part, U32 quad, F32* values) {
  if (MEANING == FLOAT_E4M3) {
    split_halves(e4m3_as_halves(quad << 8), values[0], values[2]);
    split_halves(e4m3_as_halves(quad), values[1], values[3]);
  } else if (MEANING == FLOAT_E5M2) {
    split_halves(quad << 8 & 0xFF00FF00, values[0], values[2]);
    split_halves(quad & 0xFF00FF00, values[1], values[3]);
  } else {
    UNROLL for (int j = 0; j < 4; j++) values[j] =
        MEANING == NIBBLE ? look_up(part.table, quad >> 8 * j) : to_float(quad >> 8 * j & 0xFF);
  }
}

INLINE float value_unit(const Part& part) { return part.codec == E4M3 ? 256 : 1; }

// Turns the values in one strip's half of a panel into weights.
inline void apply_groups(Weight weight, int strip, int first, int columns, float* panel) {
  const Part& part = *weight.part;
  const Groups groups(weight, strip);
  const auto stored_group = [&](int column) { return load<uint32_t>(weight.at(part.groups) + 4 * column); };
  const int stop = min(first + columns, part.columns);
  for (int column = first, end; column < stop; column = end) {
    int group;
    if (part.group_size) {
      group = column / part.group_size;
      end = min<int64_t>(stop, (group + 1) * int64_t{part.group_size});
    } else {
      group = min<uint32_t>(stored_group(column), part.group_count - 1);
      for (end = column + 1; end < stop && stored_group(end) == stored_group(column);) end++;
    }
    UNROLL for (int lane = 0; lane < STRIP; lane += LANES) {
      const F32 scale = groups.scale(group, lane) * value_unit(part);
      const F32 zero = groups.zero(group, lane), minimum = groups.minimum(group, lane);
      for (float* at = panel + (column - first) * TILE + lane; at < panel + (end - first) * TILE; at += TILE)
        store(at, (load<F32>(at) - zero) * scale - minimum);
    }
  }
  for (int column = stop; column < first + columns; column++)
    std::memset(panel + (column - first) * TILE, 0, STRIP * sizeof(float));
}

// A panel is [chunks * CHUNK, TILE].
template <class Codec> void decode_grouped(Weight weight, int tile, int first_chunk, int chunks, float* panel) {
  for (int half = 0; half < 2; half++) {
    const int strip = strip_of(*weight.part, tile, half);
    Codec codec(weight, strip);
    for (int chunk = 0; chunk < chunks; chunk++) {
      codec.advance(first_chunk + chunk);
      for (int lane = 0; lane < STRIP; lane += LANES) {
        U32 quads[8];
        codec.read(first_chunk + chunk, lane, quads);
        for (int quad = 0; quad < 8; quad++) {
          F32 values[4];
          quad_values<Codec::MEANING>(*weight.part, quads[quad], values);
          UNROLL for (int j = 0; j < 4; j++)
              store(panel + (chunk * CHUNK + 4 * quad + j) * TILE + half * STRIP + lane, values[j]);
        }
      }
    }
    apply_groups(weight, strip, first_chunk * CHUNK, chunks * CHUNK, panel + half * STRIP);
  }
}

// One row, for a part whose groups are multiples of 16 columns and that has no minimums.
template <class Codec> void grouped_one_row(Weight weight, int tile, const float* x, float* out) {
  const Part& part = *weight.part;
  const int chunks = chunks_of(part), runs_per_group = ceil_div(part.group_size, 16);
  for (int half = 0; half < 2; half++) {
    Codec codec(weight, strip_of(part, tile, half));
    const Groups groups(weight, strip_of(part, tile, half));
    F32 totals[STRIP_VECTORS] = {};
    for (int chunk = 0, group = 0, left = runs_per_group; chunk < chunks; chunk++) {
      int group_of[2];
      UNROLL for (int run = 0; run < 2; run++) {
        group_of[run] = min(group, part.group_count - 1);
        if (!--left) group++, left = runs_per_group;
      }
      codec.advance(chunk);
      for (int v = 0; v < STRIP_VECTORS; v++) {
        U32 quads[8];
        codec.read(chunk, v * LANES, quads);
        UNROLL for (int run = 0; run < 2; run++) {
          const F32 zero = Codec::MEANING == INTEGER ? groups.zero(group_of[run], v * LANES) : F32{};
          F32 sums[4] = {};
          UNROLL for (int quad = 4 * run; quad < 4 * run + 4; quad++) {
            F32 values[4];
            quad_values<Codec::MEANING>(part, quads[quad], values);
            UNROLL for (int j = 0; j < 4; j++) sums[j] += (values[j] - zero) * x[chunk * CHUNK + 4 * quad + j];
          }
          totals[v] += ((sums[0] + sums[1]) + (sums[2] + sums[3])) * groups.scale(group_of[run], v * LANES);
        }
      }
    }
    for (int v = 0; v < STRIP_VECTORS; v++) store(out + half * STRIP + v * LANES, totals[v] * value_unit(part));
  }
}

}  // namespace
}  // namespace qx
