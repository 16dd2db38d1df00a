// Codecs read one chunk of one vector of a strip's rows as eight quads, with a code in each byte. Chunks are
// read in order, each after a call of `advance`.
#pragma once
#include "floats.h"

namespace qx {
namespace {

enum Meaning { INTEGER, NIBBLE, FLOAT_E4M3, FLOAT_E5M2 };  // of a code; a nibble selects from the part's table
constexpr uint32_t EACH_BYTE = 0x01010101;

template <int WIDTH, Meaning M = INTEGER> struct Planes {
  static constexpr Meaning MEANING = M;
  static constexpr int BITS = M == INTEGER ? WIDTH : 8, CHUNK_BYTES = WIDTH * WORD_ROW;
  const uint8_t* codes;
  int64_t stride;
  Planes(Weight weight, int strip) : codes(weight.at(weight.part->codes, strip)), stride(weight.part->codes.stride) {}

  INLINE void advance(int chunk) const { prefetch_ahead(codes, stride, chunk * CHUNK_BYTES, CHUNK_BYTES); }
  INLINE void read(int chunk, int lane, U32* quads) const {
    const uint8_t* words = codes + chunk * CHUNK_BYTES + 4 * lane;
    UNROLL for (int quad = 0; quad < 8; quad++) {
      quads[quad] = U32{};
      UNROLL for (int plane = 0; plane < 4; plane++) {  // GCC does not always unroll a loop that halves
        const int width = 8 >> plane;
        if (!(WIDTH & width)) continue;
        const int low = WIDTH & -2 * width, shift = quad / width * width - low;
        const U32 word = load<U32>(words + (low + quad % width) * WORD_ROW);
        quads[quad] |= (shift >= 0 ? word >> shift : word << -shift) & EACH_BYTE * ((1 << width) - 1) << low;
      }
    }
  }
};

struct Ternary {
  static constexpr Meaning MEANING = INTEGER;
  static constexpr int BITS = 2;
  const uint8_t* codes;
  int64_t stride;
  Ternary(Weight weight, int strip) : codes(weight.at(weight.part->codes, strip)), stride(weight.part->codes.stride) {}

  INLINE void advance(int chunk) const { prefetch_ahead(codes, stride, chunk * 8 / 5 * WORD_ROW, 128); }
  INLINE void read(int chunk, int lane, U32* quads) const {
    static constexpr uint16_t powers[] = {1, 3, 9, 27, 81};
    UNROLL for (unsigned quad = 0; quad < 8; quad++) {
      const unsigned index = 8 * chunk + quad;
      const U16 word = load<U16>(codes + index / 5 * WORD_ROW + 4 * lane);
      const U16 even = (word * powers[index % 5] & 0xFF) * 3, odd = ((word >> 8) * powers[index % 5] & 0xFF) * 3;
      quads[quad] = (U32)(even >> 8 | (odd & 0xFF00));
    }
  }
};

// An entry of the grid holds WIDTH nibbles, and its index has HIGH bits beyond the low byte.
template <int WIDTH, int HIGH, bool SIGNED = true> struct Grid {
  static constexpr Meaning MEANING = NIBBLE;
  static constexpr int BITS = 8, ENTRIES = CHUNK / WIDTH;
  static constexpr bool PERMUTED = QX_PERMUTED_GRIDS && SIGNED;
  const uint8_t *codes, *high_codes, *signs;
  const int32_t* grid;
  const uint16_t* short_grid;
  int chunks, indexed = -1;
  // Worked out a chunk ahead: a lane that is loaded just after its vector was stored keeps the core waiting.
  alignas(64) uint32_t indices[2][ENTRIES][STRIP];
  Grid(Weight weight, int strip)
      : codes(weight.at(weight.part->codes, strip)),
        high_codes(weight.at(weight.part->high_codes, strip)),
        signs(weight.at(weight.part->signs, strip)),
        grid(weight.part->grid),
        short_grid(weight.part->short_grid),
        chunks(chunks_of(*weight.part)) {}

  INLINE U32 high_bits(int chunk, int lane) const {
    const unsigned bit = chunk * ENTRIES * HIGH;
    U32 high = HIGH ? load_bytes(high_codes + bit / 8 * STRIP + lane) >> bit % 8 : U32{};
    if (ENTRIES * HIGH > 8) high |= load_bytes(high_codes + (bit / 8 + 1) * STRIP + lane) << 8;
    return high;
  }
  INLINE U32 low_bytes(int chunk, int lane, int entry) const {
    return load<U32>(codes + (chunk * ENTRIES + entry / 4 * 4) * STRIP + 4 * lane) >> entry % 4 * 8;
  }

  INLINE void advance(int chunk) {
    const int next_tile = chunk + 2 * chunks;
    prefetch(codes + next_tile * ENTRIES * STRIP, ENTRIES * STRIP);
    if (SIGNED) prefetch(signs + next_tile * WORD_ROW, WORD_ROW);
    if (HIGH) prefetch(high_codes + next_tile * ENTRIES * HIGH * 2, 1);
    if (PERMUTED) return;
    for (indexed = max(indexed, chunk); indexed < min(chunk + 2, chunks); indexed++)
      UNROLL for (int lane = 0; lane < STRIP; lane += LANES) {
        const U32 high = high_bits(indexed, lane);
        UNROLL for (int entry = 0; entry < ENTRIES; entry++) {
          const U32 index = (low_bytes(indexed, lane, entry) & 0xFF) | (high >> entry * HIGH & ((1 << HIGH) - 1)) << 8;
          store(indices[indexed % 2][entry] + lane, index);
        }
      }
  }

  INLINE void find(int chunk, int lane, U32* entries) const {
#if QX_PERMUTED_GRIDS
    if constexpr (PERMUTED) {
      constexpr int FOLD = 16 / WIDTH;
      U32 high = high_bits(chunk, lane);
      high |= high << 16;
      // A lane's two shorts are the entries `first` and `first + 2`.
      UNROLL for (int first = 0; first < ENTRIES; first += first % 2 ? 3 : 1) {
        const U32 low = low_bytes(chunk, lane, first);
        uint32_t masks[2 + HIGH] = {shorts_with(low, 0x00400040), shorts_with(low, 0x00800080)};
        UNROLL for (int bit = 0; bit < HIGH; bit++) masks[2 + bit] =
            shorts_with(high, (1 | 0x10000 << 2 * HIGH) << (first * HIGH + bit));
        const U32 both = look_up_shorts<2 + HIGH>(short_grid, low, masks);
        entries[first] = (both & 0xFFFF) | both << 16 >> FOLD;
        entries[first + 2] = both >> 16 | (both & 0xFFFF0000) >> FOLD;
      }
      return;
    }
#endif
    UNROLL for (int entry = 0; entry < ENTRIES; entry++) entries[entry] =
        gather(grid, indices[chunk % 2][entry] + lane);
  }

  INLINE void read(int chunk, int lane, U32* quads) const {
    constexpr uint32_t MASK = EACH_BYTE * (!SIGNED ? 15 : WIDTH == 4 ? 7 : 3);
    U32 entries[ENTRIES];
    find(chunk, lane, entries);
    UNROLL for (int quad = 0; quad < 8; quad++) quads[quad] =
        WIDTH == 4 ? entries[quad] : entries[quad / 2] >> quad % 2 * 4;
    UNROLL for (int quad = 0; quad < 8; quad++) if (WIDTH == 8 || PERMUTED) quads[quad] &= MASK;
    if (!SIGNED) return;
    const U32 word = load<U32>(signs + chunk * WORD_ROW + 4 * lane);
    UNROLL for (int quad = 0; quad < 8; quad++) quads[quad] |=
        (quad < 3 ? word << (3 - quad) : word >> (quad - 3)) & 8 * EACH_BYTE;
  }
};

template <class T> struct Tag {
  using Type = T;
};

// Calls use(Tag<the part's codec>).
template <class Use> INLINE auto with_codec(const Part& part, Use use) {
  switch (part.codec) {
    case PLANES_1: return use(Tag<Planes<1>>());
    case PLANES_2: return use(Tag<Planes<2>>());
    case PLANES_3: return use(Tag<Planes<3>>());
    case PLANES_4: return use(Tag<Planes<4>>());
    case PLANES_5: return use(Tag<Planes<5>>());
    case PLANES_6: return use(Tag<Planes<6>>());
    case PLANES_7: return use(Tag<Planes<7>>());
    case PLANES_8: return use(Tag<Planes<8>>());
    case TERNARY: return use(Tag<Ternary>());
    case TABLE: return use(Tag<Planes<4, NIBBLE>>());
    case IQ1_S: return use(Tag<Grid<8, 4, false>>());
    case IQ2_XXS: return use(Tag<Grid<8, 0>>());
    case IQ2_XS: return use(Tag<Grid<8, 1>>());
    case IQ2_S: return use(Tag<Grid<8, 2>>());
    case IQ3_XXS: return use(Tag<Grid<4, 0>>());
    case IQ3_S: return use(Tag<Grid<4, 1>>());
    case E4M3: return use(Tag<Planes<8, FLOAT_E4M3>>());
    default: return use(Tag<Planes<8, FLOAT_E5M2>>());
  }
}

// The scales, zeros and minimums of one strip.
struct Groups {
  const Part& part;
  const uint8_t *scales, *subscales, *zeros, *minimums, *subminimums;
  Groups(Weight weight, int strip)
      : part(*weight.part),
        scales(weight.at(part.scales, strip)),
        subscales(weight.at(part.subscales, strip)),
        zeros(weight.at(part.zeros, strip)),
        minimums(weight.at(part.minimums, strip)),
        subminimums(weight.at(part.subminimums, strip)) {}

  static INLINE F32 narrow(const uint8_t* values, int bits, unsigned group, int lane) {
    if (bits == 8) return to_float(load_bytes(values + group * STRIP + lane));
    return to_float(load_bytes(values + group * bits / 8 * STRIP + lane) >> group * bits % 8 & ((1 << bits) - 1));
  }
  INLINE F32 outer(const uint8_t* values, int group, int lane) const {
    return load_floats(values, (group >> part.span_shift) * STRIP + lane, part.dtype);
  }
  INLINE F32 scale(int group, int lane) const {
    const F32 whole = outer(scales, group, lane);
    if (!part.subscale_bits) return whole;
    return whole * (narrow(subscales, part.subscale_bits, group, lane) * part.subscale_step + part.subscale_base);
  }
  INLINE F32 zero(int group, int lane) const {
    return part.zero_bits ? narrow(zeros, part.zero_bits, group, lane) : splat(part.zero);
  }
  INLINE F32 minimum(int group, int lane) const {
    if (!part.minimums.present()) return F32{};
    const F32 whole = outer(minimums, group, lane);
    return part.subscale_bits ? whole * narrow(subminimums, part.subscale_bits, group, lane) : whole;
  }
};

}  // namespace
}  // namespace qx
