// EXL3's trellis. A lane holds two rows of a tile, so a vector of lanes gives two vectors of outputs.
#pragma once
#include "rounding.h"

namespace qx {
namespace {

constexpr float MUL1_STEP = 0.00676727294921875f, MUL1_OFFSET = 1024 * MUL1_STEP - 10.3828125f;
constexpr uint32_t MUL1_MULTIPLIER = 0x83DCD12D;

// ROUNDED gives the float16 that the format defines; without it a value is off by up to 2^-11 of itself.
template <int CODEC, bool ROUNDED> INLINE F32 codebook_value(U32 state) {
  F32 value;
  if (CODEC == TRELLIS_MUL1) {
    value = to_float(add_byte_sums(U32{}, state * MUL1_MULTIPLIER, U32{} + 0x00010001)) * MUL1_STEP + MUL1_OFFSET;
  } else {
    // Both halves have exponents of 12 to 15, so moving their bits is all that widening them takes.
    const U32 mixed = CODEC == TRELLIS_MCG ? state * 0xCBAC1FED : state * 89226354 + 64248484;
    const auto widen = [](U32 top) { return (F32)(((U32)((I32)top >> 3) & 0x81FFE000) ^ 0x3F6C0000); };
    value = widen(mixed) + widen(mixed << 16);
  }
  return ROUNDED ? (F32)(((U32)value + 0xFFF + ((U32)value >> 13 & 1)) & ~0x1FFF) : value;
}

// Calls use(column, h, state) for the 16 columns of one half of a chunk. In lane 8t + s, the state is that of output
// 16t + 8h + s. HALF_BITS is the part's own, or 0 to read that at run time.
template <int HALF_BITS, class Use>
INLINE void visit_states(const uint8_t* words, int stored_half_bits, int half, int lane, Use use) {
  const int half_bits = HALF_BITS ? HALF_BITS : stored_half_bits, first = half * half_bits,
            last = first + half_bits - 1;
  const auto word = [&](int index) INLINED { return load<U32>(words + index * WORD_ROW + 4 * lane); };
  const U32 before = (lane_numbers() + lane - 1) % 8 + (lane_numbers() + lane) / 8 * 8;
  U32 history = LANES >= 8 ? permute(word(last / 2), before)
                           : gather(words + last / 2 * WORD_ROW, reinterpret_cast<const uint32_t*>(&before));
  history = last % 2 ? history << 16 : history & 0xFFFF0000;

  // Window i is the 32 bits that end with the lane's i-th run of 16.
  U32 windows[16];
  windows[0] = history | (first % 2 ? word(first / 2) & 0xFFFF : word(first / 2) >> 16);
  UNROLL for (int i = 1; i < half_bits; i++) {
    const int run = first + i;
    windows[i] = run % 2 ? word(run / 2) : word(run / 2 - 1) << 16 | word(run / 2) >> 16;
  }
  UNROLL for (int position = 0; position < 32; position++) {
    const unsigned end = (position + 1) * half_bits / 2;
    const int column = 16 * half + position / 8 * 2 + position % 2 + (position & 2) * 4;
    use(column, position / 4 % 2, windows[(end - 1) / 16] >> (-end % 16) & 0xFFFF);
  }
}

INLINE void store_outputs(float* outputs, int lane, int h, F32 values) {
  constexpr int RUN = min(LANES, 8);
  UNROLL for (int i = 0; i < LANES; i += RUN) std::memcpy(outputs + (lane + i) / 8 * 16 + 8 * h + lane % 8,
                                                          reinterpret_cast<const float*>(&values) + i, 4 * RUN);
}

// Calls use(Rate<twice the bits>) for the usual rates, whose shifts are then constants.
template <int N> struct Rate { static constexpr int HALF_BITS = N; };
template <class Use> INLINE auto with_rate(const Part& part, Use use) {
  if constexpr (QX_INT8) {
    if (part.half_bits == 4) return use(Rate<4>());
    if (part.half_bits == 6) return use(Rate<6>());
    if (part.half_bits == 8) return use(Rate<8>());
    if (part.half_bits == 10) return use(Rate<10>());
    if (part.half_bits == 12) return use(Rate<12>());
  }
  return use(Rate<0>());
}

// Calls use(words) for each of some chunks of a tile.
template <class Use> INLINE void visit_chunks(Weight weight, int tile, int first, int count, Use use) {
  const int bytes = weight.part->half_bits * WORD_ROW;
  for (int chunk = 0; chunk < count; chunk++) {
    const uint8_t* words = weight.at(weight.part->tiles, tile) + (first + chunk) * bytes;
    for (int line = 0; line < bytes; line += 64) prefetch(words + PREFETCH_BYTES + line);
    use(chunk, words);
  }
}

template <int CODEC, bool ROUNDED, int HALF_BITS>
void decode_trellis(Weight weight, int tile, int first_chunk, int chunks, float* panel) {
  visit_chunks(weight, tile, first_chunk, chunks, [&](int chunk, const uint8_t* words) INLINED {
    for (int lane = 0; lane < STRIP; lane += LANES)
      UNROLL for (int half = 0; half < 2; half++)
          visit_states<HALF_BITS>(words, weight.part->half_bits, half, lane, [&](int column, int h, U32 state) INLINED {
            store_outputs(panel + (chunk * CHUNK + column) * TILE, lane, h, codebook_value<CODEC, ROUNDED>(state));
          });
  });
}

template <int CODEC, int HALF_BITS> void trellis_one_row(Weight weight, int tile, const float* x, float* out) {
  F32 totals[STRIP_VECTORS][2] = {};
  visit_chunks(weight, tile, 0, chunks_of(*weight.part), [&](int chunk, const uint8_t* words) INLINED {
    for (int v = 0; v < STRIP_VECTORS; v++) {
      F32 sums[2] = {totals[v][0], totals[v][1]};
      UNROLL for (int half = 0; half < 2; half++) visit_states<HALF_BITS>(
          words, weight.part->half_bits, half, v * LANES, [&](int column, int h, U32 state) INLINED {
            sums[h] += codebook_value<CODEC, false>(state) * x[chunk * CHUNK + column];
            pin(sums[h]);
          });
      totals[v][0] = sums[0], totals[v][1] = sums[1];
    }
  });
  for (int v = 0; v < STRIP_VECTORS; v++)
    UNROLL for (int h = 0; h < 2; h++) store_outputs(out, v * LANES, h, totals[v][h]);
}

// mul1 is linear in a sum of bytes, so an integer product both decodes and multiplies.
template <int HALF_BITS> void mul1_one_row(Weight weight, int tile, const Int16Chunk* x, float* out) {
  F32 totals[STRIP_VECTORS][2] = {};
  visit_chunks(weight, tile, 0, chunks_of(*weight.part), [&](int chunk, const uint8_t* words) INLINED {
    alignas(64) uint32_t doubled[CHUNK];
    UNROLL for (int i = 0; i < CHUNK; i += LANES) store(doubled + i, load_shorts(x[chunk].values + i) * 0x00010001);
    asm("" : : "r"(doubled) : "memory");  // broadcasts from memory are free, and those from registers are not
    for (int v = 0; v < STRIP_VECTORS; v++) {
      U32 sums[2][2] = {};
      UNROLL for (int half = 0; half < 2; half++) visit_states<HALF_BITS>(
          words, weight.part->half_bits, half, v * LANES, [&](int column, int h, U32 state) INLINED {
            U32& total = sums[h][column % 2];
            total = add_byte_sums(total, state * MUL1_MULTIPLIER, splat_word(doubled + column));
            pin(total);
          });
      UNROLL for (int h = 0; h < 2; h++) totals[v][h] +=
          to_float(sums[h][0] + sums[h][1]) * (x[chunk].scale * MUL1_STEP) + x[chunk].sum * MUL1_OFFSET;
    }
  });
  for (int v = 0; v < STRIP_VECTORS; v++)
    UNROLL for (int h = 0; h < 2; h++) store_outputs(out, v * LANES, h, totals[v][h]);
}

}  // namespace
}  // namespace qx
