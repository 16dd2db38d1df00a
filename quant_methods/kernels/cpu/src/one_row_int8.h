// One row times the commonest kinds of weight, which is most of decoding. The sums stay in registers and each scale is
// read where it is used, which halves the instructions of the kernel for any number of rows.
#pragma once
#include "grouped_int8.h"

#if QX_INT8
namespace qx {
namespace {

// What a part stores beside one float16 scale for each span of groups.
enum Extras { NOTHING, ZEROS, SUBSCALES, SUBSCALES_AND_MINIMUMS };

// The sums of one strip's rows.
template <class Codec, int STEP, Extras EXTRAS> struct StripSums {
  ByteReader<Codec> reader;
  const uint8_t *subscales, *others;                              // the second are zeros or sub-minimums
  F32 products[STRIP_VECTORS] = {}, offsets[STRIP_VECTORS] = {};  // of the span so far, without its scale

  StripSums(Weight weight, int strip)
      : reader(weight, strip),
        subscales(weight.at(weight.part->subscales, strip)),
        others(weight.at(EXTRAS == ZEROS ? weight.part->zeros : weight.part->subminimums, strip)) {}

  template <bool IS_FIRST> INLINE void add(int chunk, const Int8Chunk& x, F32 subscale_step, F32 subscale_base) {
    constexpr int STEPS = CHUNK / STEP, QUADS = STEP / 4;
    UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
      U32 quads[8];
      reader.read(chunk, v * LANES, quads);
      UNROLL for (int step = 0; step < STEPS; step++) {
        Dot<Codec::BITS> dot;
        UNROLL for (int quad = 0; quad < QUADS; quad++)
            dot.add(quad, QUADS, quads[step * QUADS + quad], splat_word(x.values + step * STEP + 4 * quad));
        const int at = (chunk * STEPS + step) * STRIP + v * LANES;
        if (EXTRAS == NOTHING) {
          const F32 product = to_float(dot.total) * x.scale + x.sums[step];
          products[v] = IS_FIRST ? product : products[v] + product;
        } else if (EXTRAS == ZEROS) {
          products[v] += to_float(dot.total) * x.scale;
          offsets[v] += x.sums[step];
        } else if (EXTRAS == SUBSCALES) {
          const F32 subscale = to_float(load_bytes(subscales + at)) * subscale_step + subscale_base;
          products[v] += (to_float(dot.total) * x.scale + x.sums[step]) * subscale;
        } else {
          products[v] += to_float(dot.total) * (to_float(load_bytes(subscales + at)) * x.scale);
          offsets[v] += to_float(load_bytes(others + at)) * x.sums[step];
        }
      }
    }
  }
};

// A span has SPAN_CHUNKS chunks, or if that is 0, the part says how many.
template <class Codec, int STEP, Extras EXTRAS, int SPAN_CHUNKS>
void multiply_int8_row(Weight weight, int tile, const Int8Rows& inputs, float* __restrict out) {
  const Part& part = *weight.part;
  const Int8Rows x = inputs;
  const int span_chunks = SPAN_CHUNKS ? SPAN_CHUNKS : (part.group_size << part.span_shift) / CHUNK;
  const int zero_bits = part.zero_bits;
  const F32 subscale_step = splat(part.subscale_step), subscale_base = splat(part.subscale_base);
  const int strips[2] = {strip_of(part, tile, 0), strip_of(part, tile, 1)};
  const uint8_t* const scales[2] = {weight.at(part.scales, strips[0]), weight.at(part.scales, strips[1])};
  const uint8_t* const minimums[2] = {weight.at(part.minimums, strips[0]), weight.at(part.minimums, strips[1])};
  const int64_t next_scales = 2 * part.scales.stride, next_subscales = 2 * part.subscales.stride;  // in the next tile
  const int64_t next_zeros = 2 * part.zeros.stride;
  StripSums<Codec, STEP, EXTRAS> sums[2] = {{weight, strips[0]}, {weight, strips[1]}};
  F32 totals[2][STRIP_VECTORS] = {};

  for (int span = 0, first = 0; first < x.chunks; span++, first += span_chunks) {
    const int end = SPAN_CHUNKS == 1 ? first + 1 : min(first + span_chunks, x.chunks);
    for (int chunk = first; chunk < end; chunk++) {
      UNROLL for (auto& strip : sums) {
        strip.reader.codec.advance(chunk);
        if (EXTRAS >= SUBSCALES) prefetch(strip.subscales + chunk * (CHUNK / STEP) * STRIP + next_subscales);
        if (EXTRAS == SUBSCALES_AND_MINIMUMS) prefetch(strip.others + chunk * STRIP + next_subscales);
      }
      UNROLL for (auto& strip : sums)
          strip.template add<SPAN_CHUNKS == 1>(chunk, x.values[chunk], subscale_step, subscale_base);
      // With one row, a chunk has at most one residue.
      if (__builtin_expect(x.lists[chunk] == nullptr, 1)) continue;
      asm volatile("" ::: "memory");  // or the compiler spills every chunk's codes, to have them here
      UNROLL for (auto& strip : sums)
          strip.template add<false>(chunk, x.lists[chunk]->rounded, subscale_step, subscale_base);
    }
    UNROLL for (int half = 0; half < 2; half++) {
      prefetch(scales[half] + 2 * span * STRIP + next_scales);
      if (EXTRAS == SUBSCALES_AND_MINIMUMS) prefetch(minimums[half] + 2 * span * STRIP + next_scales);
      if (EXTRAS == ZEROS) prefetch(sums[half].others + span * zero_bits * 2 + next_zeros);
      UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
        F32 &products = sums[half].products[v], &offsets = sums[half].offsets[v];
        const int at = 2 * (span * STRIP + v * LANES);
        if (EXTRAS == ZEROS) products += offsets * Groups::narrow(sums[half].others, zero_bits, span, v * LANES);
        totals[half][v] += products * load_halves(scales[half] + at);
        if (EXTRAS == SUBSCALES_AND_MINIMUMS) totals[half][v] += offsets * load_halves(minimums[half] + at);
        products = offsets = F32{};
      }
    }
  }
  UNROLL for (int v = 0; v < TILE_VECTORS; v++)
      store(out + v * LANES, totals[v / STRIP_VECTORS][v % STRIP_VECTORS] * part.table_unit);
}

// Null for the rarer kinds.
inline Int8Kernel int8_row_kernel(const Part& part) {
  const bool has_minimums = part.minimums.present();
  if (part.dtype != FLOAT16 || (part.group_size << part.span_shift) % CHUNK) return nullptr;
  if (!part.subscale_bits && !has_minimums && !part.span_shift) {
    if (part.zero_bits) return part.codec == PLANES_4 ? multiply_int8_row<Planes<4>, 32, ZEROS, 0> : nullptr;
    if (part.group_size > CHUNK) return part.codec == PLANES_4 ? multiply_int8_row<Planes<4>, 32, NOTHING, 0> : nullptr;
    if (part.codec == PLANES_4) return multiply_int8_row<Planes<4>, 32, NOTHING, 1>;
    if (part.codec == PLANES_5) return multiply_int8_row<Planes<5>, 32, NOTHING, 1>;
    if (part.codec == PLANES_8) return multiply_int8_row<Planes<8>, 32, NOTHING, 1>;
  }
  if (part.subscale_bits != 8 || part.zero_bits || part.group_size != part.step) return nullptr;
  if (has_minimums && part.step == 32 && part.zero == 0 && part.subscale_step == 1 && part.subscale_base == 0) {
    if (part.codec == PLANES_4) return multiply_int8_row<Planes<4>, 32, SUBSCALES_AND_MINIMUMS, 0>;
    if (part.codec == PLANES_5) return multiply_int8_row<Planes<5>, 32, SUBSCALES_AND_MINIMUMS, 0>;
  }
  if (!has_minimums && part.step == 16 && part.codec == PLANES_6) return multiply_int8_row<Planes<6>, 16, SUBSCALES, 0>;
  return nullptr;
}

}  // namespace
}  // namespace qx
#endif
