// Affine and Table weights times int8 activations. For each step of 16 or 32 columns,
//
//   out += scale * x.scale * dot(bytes, x.values) - offset * x.scale * sum(x.values)
//
// Where the offset is just the scale times a constant, the constant is folded into the activations' sums.
#pragma once
#include "codecs.h"
#include "rounding.h"

#if QX_INT8
namespace qx {
namespace {

INLINE bool has_offsets(const Part& part) { return part.zero_bits || part.minimums.present(); }
INLINE bool is_table(const Part& part) { return part.codec >= TABLE; }
INLINE bool fits_int8(const Part& part) { return part.step && part.codec < E4M3 && !(is_table(part) && has_offsets(part)); }

// The bytes given to Dot exceed the codes, or the table's entries, by this.
INLINE int byte_excess(const Part& part) {
  if (is_table(part)) return SIGNED_BYTES ? 0 : 128;
  return SIGNED_BYTES && part.codec == PLANES_8 ? -128 : 0;
}
INLINE float sum_factor(const Part& part) { return has_offsets(part) ? -1 : -(part.zero + byte_excess(part)); }

template <class Codec> struct ByteReader {
  const Codec codec;
  U32 table;
  ByteReader(Weight weight, int strip) : codec(weight, strip) {
    UNROLL for (int lane = 0; lane < LANES; lane++) table[lane] = load<uint32_t>(weight.part->rounded_table + lane % 4 * 4);
    if (!SIGNED_BYTES) table ^= 0x80808080;
  }
  INLINE void read(int chunk, int lane, U32* quads) const {
    codec.read(chunk, lane, quads);
    UNROLL for (int quad = 0; quad < 8; quad++) {
      if (Codec::MEANING == NIBBLE) quads[quad] = look_up_bytes(table, quads[quad]);
      else if (Codec::BITS == 8 && SIGNED_BYTES) quads[quad] ^= 0x80808080;
    }
  }
};

struct StepFactors {
  float scales[TILE], offsets[TILE];
};

// Fills one strip's half of `steps`. The template's arguments are the part's own, or -1 to read them at run time.
template <int DTYPE, int SUBSCALE_BITS, int ZEROS, int MINIMUMS>
void expand_groups(Weight weight, int strip, int first_step, int count, StepFactors* __restrict steps, int half) {
  const Part& part = *weight.part;
  const Groups groups(weight, strip);
  const int dtype = DTYPE < 0 ? part.dtype : DTYPE, bits = SUBSCALE_BITS < 0 ? part.subscale_bits : SUBSCALE_BITS;
  const bool zeros = ZEROS < 0 ? part.zero_bits > 0 : ZEROS > 0;
  const bool minimums = MINIMUMS < 0 ? part.minimums.present() : MINIMUMS > 0;
  const unsigned steps_per_group = (part.group_size + part.step - 1u) / unsigned(part.step);
  const int span_shift = part.span_shift, zero_bits = part.zero_bits, last = part.group_count - 1;
  const float excess = byte_excess(part), constant_zero = part.zero + excess;
  const float unit = part.table_unit, subscale_step = part.subscale_step, subscale_base = part.subscale_base;

  int group = first_step / steps_per_group, left = steps_per_group - first_step % steps_per_group, loaded = -1;
  F32 outer[STRIP_VECTORS] = {}, outer_minimum[STRIP_VECTORS] = {};
  for (StepFactors* const end = steps + count; steps < end; group = min(group + 1, last), left = steps_per_group) {
    if (!bits || loaded != group >> span_shift) {
      loaded = group >> span_shift;
      const int ahead = (loaded + (bits ? 4 : 32)) * STRIP * size_of(dtype);
      __builtin_prefetch(groups.scales + ahead);
      if (minimums) __builtin_prefetch(groups.minimums + ahead);
      UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
        outer[v] = load_floats(groups.scales, loaded * STRIP + v * LANES, dtype) * unit;
        if (minimums) outer_minimum[v] = load_floats(groups.minimums, loaded * STRIP + v * LANES, dtype);
      }
    }
    if (bits) __builtin_prefetch(groups.subscales + (group + 32) * bits * 2);
    if (bits && minimums) __builtin_prefetch(groups.subminimums + (group + 32) * bits * 2);
    if (zeros) __builtin_prefetch(groups.zeros + (group + 32) * zero_bits * 2);
    F32 scale[STRIP_VECTORS], offset[STRIP_VECTORS];
    UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
      const int lane = v * LANES;
      scale[v] = outer[v], offset[v] = outer_minimum[v];
      if (bits) scale[v] *= Groups::narrow(groups.subscales, bits, group, lane) * subscale_step + subscale_base;
      if (bits && minimums) offset[v] *= Groups::narrow(groups.subminimums, bits, group, lane);
      offset[v] += scale[v] * (zeros ? Groups::narrow(groups.zeros, zero_bits, group, lane) + excess : splat(constant_zero));
    }
    do {
      UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
        store(steps->scales + half * STRIP + v * LANES, scale[v]);
        if (zeros || minimums) store(steps->offsets + half * STRIP + v * LANES, offset[v]);
      }
    } while (++steps < end && --left);
  }
}

inline auto group_expander(const Part& part) {
  const bool minimums = part.minimums.present();
  if (part.dtype != FLOAT16 || (part.zero_bits && (minimums || part.subscale_bits))) return expand_groups<-1, -1, -1, -1>;
  if (part.zero_bits) return expand_groups<FLOAT16, 0, 1, 0>;
  if (part.subscale_bits == 8) return minimums ? expand_groups<FLOAT16, 8, 0, 1> : expand_groups<FLOAT16, 8, 0, 0>;
  if (part.subscale_bits == 4) return minimums ? expand_groups<FLOAT16, 4, 0, 1> : expand_groups<FLOAT16, 4, 0, 0>;
  return minimums ? expand_groups<FLOAT16, 0, 0, 1> : expand_groups<FLOAT16, 0, 0, 0>;
}

template <bool OFFSETS>
INLINE F32 add_step(F32 total, U32 dot, const StepFactors& factors, int lane, const Int8Chunk& x, int step) {
  const F32 scale = load<F32>(factors.scales + lane);
  if (!OFFSETS) return total + (to_float(dot) * x.scale + x.sums[step]) * scale;
  return total + to_float(dot) * (scale * x.scale) + load<F32>(factors.offsets + lane) * x.sums[step];
}

// One row: the codes go from memory to the dot product without being stored.
template <class Codec, int STEP, bool OFFSETS> void int8_one_row(Weight weight, int tile, const Int8Chunk* x, float* out) {
  constexpr int STEPS = CHUNK / STEP, QUADS = STEP / 4;
  const int chunks = chunks_of(*weight.part);
  const auto expand = group_expander(*weight.part);
  alignas(64) StepFactors factors[SPAN * STEPS];
  for (int half = 0; half < 2; half++) {
    const int strip = strip_of(*weight.part, tile, half);
    const ByteReader<Codec> reader(weight, strip);
    F32 totals[STRIP_VECTORS] = {};
    for (int first = 0; first < chunks; first += SPAN) {
      const int count = min(SPAN, chunks - first);
      expand(weight, strip, first * STEPS, count * STEPS, factors, 0);
      for (int i = 0; i < count; i++) {
        const Int8Chunk& inputs = x[first + i];
        reader.codec.prefetch_ahead(first + i);
        UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
          U32 quads[8];
          reader.read(first + i, v * LANES, quads);
          UNROLL for (int step = 0; step < STEPS; step++) {
            Dot<Codec::BITS> dot;
            UNROLL for (int quad = 0; quad < QUADS; quad++)
              dot.add(quad, QUADS, quads[step * QUADS + quad], splat_word(inputs.values + step * STEP + 4 * quad));
            totals[v] = add_step<OFFSETS>(totals[v], dot.total, factors[i * STEPS + step], v * LANES, inputs, step);
          }
        }
      }
    }
    UNROLL for (int v = 0; v < STRIP_VECTORS; v++) store(out + half * STRIP + v * LANES, totals[v]);
  }
}

// A span of a tile, unpacked once for all rows.
struct alignas(64) BytePanel {
  uint32_t quads[SPAN * 8][TILE];
  StepFactors factors[SPAN * 2];
};

template <class Codec> void unpack_bytes(Weight weight, int tile, int first, int count, BytePanel& panel) {
  const int steps = CHUNK / weight.part->step;
  for (int half = 0; half < 2; half++) {
    const int strip = strip_of(*weight.part, tile, half);
    const ByteReader<Codec> reader(weight, strip);
    group_expander(*weight.part)(weight, strip, first * steps, count * steps, panel.factors, half);
    for (int i = 0; i < count; i++) {
      reader.codec.prefetch_ahead(first + i);
      UNROLL for (int lane = 0; lane < STRIP; lane += LANES) {
        U32 quads[8];
        reader.read(first + i, lane, quads);
        UNROLL for (int quad = 0; quad < 8; quad++) store(&panel.quads[8 * i + quad][half * STRIP + lane], quads[quad]);
      }
    }
  }
}

// ROWS rows times two vectors of outputs at a time. x is [ROWS, SPAN] and starts at the panel's chunk `first`.
template <int BITS, int STEP, bool OFFSETS, int ROWS>
INLINE void multiply_rows(const BytePanel& panel, int first, int count, const Int8Chunk* x, float* out) {
  constexpr int STEPS = CHUNK / STEP, QUADS = STEP / 4;
  for (int lane = 0; lane < TILE; lane += 2 * LANES)
    for (int i = 0; i < count; i++) UNROLL for (int step = 0; step < STEPS; step++) {
      Dot<BITS> dots[ROWS][2];
      UNROLL for (int quad = 0; quad < QUADS; quad++) {
        const uint32_t* words = panel.quads[8 * (first + i) + step * QUADS + quad] + lane;
        U32 weights[2] = {load<U32>(words), load<U32>(words + LANES)};
        pin(weights[0]), pin(weights[1]);
        UNROLL for (int row = 0; row < ROWS; row++) {
          const U32 inputs = splat_word(x[row * SPAN + i].values + step * STEP + 4 * quad);
          UNROLL for (int v = 0; v < 2; v++) dots[row][v].add(quad, QUADS, weights[v], inputs);
        }
      }
      const StepFactors& factors = panel.factors[(first + i) * STEPS + step];
      UNROLL for (int row = 0; row < ROWS; row++) UNROLL for (int v = 0; v < 2; v++) {
        F32& total = *reinterpret_cast<F32*>(out + row * TILE + lane + v * LANES);
        total = add_step<OFFSETS>(total, dots[row][v].total, factors, lane + v * LANES, x[row * SPAN + i], step);
      }
    }
}

template <int BITS, int STEP, bool OFFSETS>
void multiply_panel(const BytePanel& __restrict panel, int first, int count, const Int8Chunk* __restrict x, int rows,
                    float* __restrict out) {
  // Sums that AVX2 holds at two widths take twice the registers.
  constexpr int ROWS = LANES == 8 && (BITS == 6 || (BITS == 5 && STEP == 32)) ? 2 : 4;
  int row = 0;
  for (; row + ROWS <= rows; row += ROWS)
    multiply_rows<BITS, STEP, OFFSETS, ROWS>(panel, first, count, x + row * SPAN, out + row * TILE);
  for (; row < rows; row++) multiply_rows<BITS, STEP, OFFSETS, 1>(panel, first, count, x + row * SPAN, out + row * TILE);
}

struct Int8Kernel {
  void (*one_row)(Weight, int, const Int8Chunk*, float*);
  void (*unpack)(Weight, int, int, int, BytePanel&);
  void (*multiply)(const BytePanel&, int, int, const Int8Chunk*, int, float*);
};

template <class Codec, int STEP, bool OFFSETS> constexpr Int8Kernel int8_kernel_of() {
  constexpr int BITS = LANES == 8 ? max(Codec::BITS, 4) : 8;  // only AVX2 tells widths apart
  return {int8_one_row<Codec, STEP, OFFSETS>, unpack_bytes<Codec>, multiply_panel<BITS, STEP, OFFSETS>};
}

inline Int8Kernel int8_kernel(const Part& part) {
  return with_codec(part, [&](auto tag) {
    using Codec = typename decltype(tag)::Type;
    if constexpr (Codec::MEANING == INTEGER)
      if (has_offsets(part)) return part.step == 16 ? int8_kernel_of<Codec, 16, true>() : int8_kernel_of<Codec, 32, true>();
    if constexpr (Codec::MEANING <= NIBBLE)
      return part.step == 16 ? int8_kernel_of<Codec, 16, false>() : int8_kernel_of<Codec, 32, false>();
    else return Int8Kernel{};
  });
}

// `residues` holds residue_capacity entries for each row, and `out` is [rows, TILE].
inline void multiply_int8(const Int8Kernel& kernel, Weight weight, int tile, const Int8Chunk* x, const Residue* residues,
                          int rows, float* out) {
  const int chunks = chunks_of(*weight.part);
  BytePanel panel;
  if (rows == 1) {
    kernel.one_row(weight, tile, x, out);
    for (; residues->chunk >= 0; residues++) {
      kernel.unpack(weight, tile, residues->chunk, 1, panel);
      kernel.multiply(panel, 0, 1, &residues->rounded, 1, out);
    }
    return;
  }
  std::memset(out, 0, rows * TILE * sizeof(float));
  for (int first = 0; first < chunks; first += SPAN) {
    const int count = min(SPAN, chunks - first);
    kernel.unpack(weight, tile, first, count, panel);
    kernel.multiply(panel, 0, count, x + chunk_index(rows, 0, first), rows, out);
    for (int row = 0; row < rows; row++)
      for (const Residue* residue = residues + row * residue_capacity(chunks); residue->chunk >= 0; residue++)
        if (residue->chunk >= first && residue->chunk < first + count)
          kernel.multiply(panel, residue->chunk - first, 1, &residue->rounded, 1, out + row * TILE);
  }
}

}  // namespace
}  // namespace qx
#endif
