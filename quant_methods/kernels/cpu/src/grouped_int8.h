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
INLINE bool fits_int8(const Part& part) {
  return part.step && part.codec < E4M3 && !(is_table(part) && has_offsets(part));
}

// The bytes given to Dot exceed the codes, or the table's entries, by this.
INLINE int byte_excess(const Part& part) {
  if (is_table(part)) return SIGNED_BYTES ? 0 : 128;
  return SIGNED_BYTES && part.codec == PLANES_8 ? -128 : 0;
}
inline Int8Form int8_form(const Part& part) {
  const float sum_factor = has_offsets(part) ? -1 : -(part.zero + byte_excess(part));
  return {part.step, sum_factor, PAIRS_SATURATE && (is_table(part) || part.codec == PLANES_8), part.table_error};
}

template <class Codec> struct ByteReader {
  Codec codec;
  U32 table;
  ByteReader(Weight weight, int strip) : codec(weight, strip) {
    UNROLL for (int lane = 0; lane < LANES; lane++) table[lane] =
        load<uint32_t>(weight.part->rounded_table + lane % 4 * 4);
    if (!SIGNED_BYTES) table ^= 0x80808080;
  }
  INLINE void read(int chunk, int lane, U32* quads) const {
    codec.read(chunk, lane, quads);
    UNROLL for (int quad = 0; quad < 8; quad++) {
      if (Codec::MEANING == NIBBLE)
        quads[quad] = look_up_bytes(table, quads[quad]);
      else if (Codec::BITS == 8 && SIGNED_BYTES)
        quads[quad] ^= 0x80808080;
    }
  }
};

struct StepFactors {
  float scales[STRIP], offsets[STRIP];
};

// The template's arguments are the part's own, or -1 to read them at run time.
template <int DTYPE, int SUBSCALE_BITS, int ZEROS, int MINIMUMS>
void expand_groups(Weight weight, int strip, int first_step, int count, StepFactors* __restrict steps) {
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
      const int64_t ahead = loaded * STRIP * size_of(dtype) + 2 * part.scales.stride;  // in the next tile
      prefetch(groups.scales + ahead);
      if (minimums) prefetch(groups.minimums + ahead);
      UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
        outer[v] = load_floats(groups.scales, loaded * STRIP + v * LANES, dtype) * unit;
        if (minimums) outer_minimum[v] = load_floats(groups.minimums, loaded * STRIP + v * LANES, dtype);
      }
    }
    if (bits) prefetch(groups.subscales + group * bits * 2 + 2 * part.subscales.stride);
    if (bits && minimums) prefetch(groups.subminimums + group * bits * 2 + 2 * part.subscales.stride);
    if (zeros) prefetch(groups.zeros + group * zero_bits * 2 + 2 * part.zeros.stride);
    F32 scale[STRIP_VECTORS], offset[STRIP_VECTORS];
    UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
      const int lane = v * LANES;
      scale[v] = outer[v], offset[v] = outer_minimum[v];
      if (bits) scale[v] *= Groups::narrow(groups.subscales, bits, group, lane) * subscale_step + subscale_base;
      if (bits && minimums) offset[v] *= Groups::narrow(groups.subminimums, bits, group, lane);
      offset[v] +=
          scale[v] * (zeros ? Groups::narrow(groups.zeros, zero_bits, group, lane) + excess : splat(constant_zero));
    }
    do {
      UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
        store(steps->scales + v * LANES, scale[v]);
        if (zeros || minimums) store(steps->offsets + v * LANES, offset[v]);
      }
    } while (++steps < end && --left);
  }
}

inline auto group_expander(const Part& part) {
  const bool minimums = part.minimums.present();
  if (part.dtype != FLOAT16 || (part.zero_bits && (minimums || part.subscale_bits)))
    return expand_groups<-1, -1, -1, -1>;
  if (part.zero_bits) return expand_groups<FLOAT16, 0, 1, 0>;
  if (part.subscale_bits == 8) return minimums ? expand_groups<FLOAT16, 8, 0, 1> : expand_groups<FLOAT16, 8, 0, 0>;
  if (part.subscale_bits == 4) return minimums ? expand_groups<FLOAT16, 4, 0, 1> : expand_groups<FLOAT16, 4, 0, 0>;
  return minimums ? expand_groups<FLOAT16, 0, 0, 1> : expand_groups<FLOAT16, 0, 0, 0>;
}

// Vectors of outputs whose weights for a chunk are held, and share each load of the activations. They overflow AVX2's
// registers, but reloading them still costs less.
constexpr int HELD = 2;

// Rows whose dot products are interleaved, so that none waits for its own last result.
constexpr int INTERLEAVED = LANES == 8 ? 3 : 2;

// Adds one chunk's products to `sums`, which is [ROWS, TILE], at HELD vectors from `first_lane` on.
template <int BITS, int STEP, bool OFFSETS, int ROWS>
INLINE void add_rows(const U32 (&quads)[HELD][8], const StepFactors* const (&factors)[2], int first_lane,
                     const Int8Chunk* x, float* sums) {
  constexpr int QUADS = STEP / 4;
  F32 totals[ROWS][HELD];
  UNROLL for (int step = 0; step < CHUNK / STEP; step++) {
    Dot<BITS> dots[ROWS][HELD];
    UNROLL for (int quad = 0; quad < QUADS; quad++) UNROLL for (int row = 0; row < ROWS; row++) {
      const U32 inputs = splat_word(x[row].values + step * STEP + 4 * quad);
      UNROLL for (int v = 0; v < HELD; v++) dots[row][v].add(quad, QUADS, quads[v][step * QUADS + quad], inputs);
    }
    UNROLL for (int row = 0; row < ROWS; row++) UNROLL for (int v = 0; v < HELD; v++) {
      const int lane = first_lane + v * LANES;
      const StepFactors& factor = factors[lane / STRIP][step];
      const F32 scale = load<F32>(factor.scales + lane % STRIP), products = to_float(dots[row][v].total);
      F32& total = totals[row][v];
      if (step == 0) total = load<F32>(sums + row * TILE + lane);
      if (OFFSETS) {
        total += load<F32>(factor.offsets + lane % STRIP) * x[row].sums[step];
        total += products * (scale * x[row].scale);
      } else {
        total += (products * x[row].scale + x[row].sums[step]) * scale;
      }
      if ((step + 1) * STEP == CHUNK) *reinterpret_cast<F32*>(sums + row * TILE + lane) = total;
    }
  }
}

// The weights stay in registers while all rows pass, so one loop suits any number of rows.
template <int BITS, int STEP, bool OFFSETS>
INLINE void add_chunk(const U32 (&quads)[HELD][8], const StepFactors* const (&factors)[2], int first_lane,
                      const Int8Rows& x, int chunk, float* out) {
  constexpr int ROWS = STEP == CHUNK ? INTERLEAVED : (INTERLEAVED + 1) / 2;
  const Int8Chunk *inputs = x.values + chunk * x.rows, *const end = inputs + x.rows;
  float* sums = out;
  if (ROWS > 1)
    for (; inputs + ROWS <= end; inputs += ROWS, sums += ROWS * TILE)
      add_rows<BITS, STEP, OFFSETS, ROWS>(quads, factors, first_lane, inputs, sums);
  for (; inputs < end; inputs++, sums += TILE)
    add_rows<BITS, STEP, OFFSETS, 1>(quads, factors, first_lane, inputs, sums);
  for (const Residue* residue = x.lists[chunk]; __builtin_expect(residue != nullptr, 0); residue = residue->next)
    add_rows<BITS, STEP, OFFSETS, 1>(quads, factors, first_lane, &residue->rounded, out + residue->row * TILE);
}

template <class Codec, int STEP, bool OFFSETS>
void multiply_int8(Weight weight, int tile, const Int8Rows& inputs, float* __restrict out) {
  constexpr int STEPS = CHUNK / STEP, SPAN_CHUNKS = 2 * SPAN / STEPS;
  const Int8Rows x = inputs;
  const auto expand = group_expander(*weight.part);
  const int strips[2] = {strip_of(*weight.part, tile, 0), strip_of(*weight.part, tile, 1)};
  ByteReader<Codec> readers[2] = {{weight, strips[0]}, {weight, strips[1]}};
  alignas(64) StepFactors factors[2][SPAN_CHUNKS * STEPS];
  std::memset(out, 0, x.rows * TILE * sizeof(float));
  for (int first = 0; first < x.chunks; first += SPAN_CHUNKS) {
    const int count = min(SPAN_CHUNKS, x.chunks - first);
    for (int half = 0; half < 2; half++) expand(weight, strips[half], first * STEPS, count * STEPS, factors[half]);
    for (int i = 0; i < count; i++) {
      UNROLL for (int half = 0; half < 2; half++) readers[half].codec.advance(first + i);
      UNROLL for (int lane = 0; lane < TILE; lane += HELD * LANES) {
        U32 quads[HELD][8];
        UNROLL for (int v = 0, at = lane; v < HELD; v++, at += LANES) readers[at / STRIP].read(first + i, at % STRIP,
                                                                                               quads[v]);
        add_chunk<Codec::BITS, STEP, OFFSETS>(quads, {factors[0] + i * STEPS, factors[1] + i * STEPS}, lane, x,
                                              first + i, out);
      }
    }
  }
}

using Int8Kernel = void (*)(Weight, int tile, const Int8Rows& x, float* out);

inline Int8Kernel int8_kernel(const Part& part) {
  return with_codec(part, [&](auto tag) -> Int8Kernel {
    using Codec = typename decltype(tag)::Type;
    if constexpr (Codec::MEANING == INTEGER)
      if (has_offsets(part)) return part.step == 16 ? multiply_int8<Codec, 16, true> : multiply_int8<Codec, 32, true>;
    if constexpr (Codec::MEANING <= NIBBLE)
      return part.step == 16 ? multiply_int8<Codec, 16, false> : multiply_int8<Codec, 32, false>;
    return nullptr;
  });
}

}  // namespace
}  // namespace qx
#endif
