// The shape of the work, and conversions between the stored float types and float32.
#pragma once
#include "simd.h"

namespace qx {
namespace {

constexpr int STRIP = 16, CHUNK = 32, WORD_ROW = 4 * STRIP;  // WORD_ROW: bytes of one word of each of a strip's rows
constexpr int TILE = 32;                                     // outputs that one call of a kernel computes
constexpr int STRIP_VECTORS = STRIP / LANES, TILE_VECTORS = TILE / LANES;
constexpr int PREFETCH_BYTES = 4096;

INLINE int chunks_of(const Part& part) { return ceil_div(part.columns, CHUNK); }
// A matrix with an odd number of strips repeats its last one to fill the tile.
INLINE int strip_of(const Part& part, int tile, int half) { return min(2 * tile + half, (part.rows - 1) / STRIP); }
INLINE int size_of(int dtype) { return dtype == FLOAT32 ? 4 : dtype <= FLOAT16 ? 2 : 1; }

// Into the level-2 cache, which can wait for many more lines at once than the level-1 cache can.
INLINE void prefetch(const uint8_t* from, int bytes = 1) {
  UNROLL for (int line = 0; line < bytes; line += 64) __builtin_prefetch(from + line, 0, 2);
}

// A tile's two strips are read side by side, so what follows the end of one is the start of the strip after next.
INLINE void prefetch_ahead(const uint8_t* strip, int64_t stride, int64_t offset, int bytes) {
  const auto ahead = [&](int by) INLINED { return strip + offset + by + (offset + by < stride ? 0 : stride); };
#if QX_AVX512
  if (prefers_level_1) {
    UNROLL for (int line = 0; line < bytes; line += 64) __builtin_prefetch(ahead(PREFETCH_BYTES / 2) + line, 0, 3);
    return;
  }
#endif
  prefetch(ahead(LANES == 8 ? PREFETCH_BYTES / 4 : PREFETCH_BYTES), bytes);  // Zen 3 does best at 1 KB
}

// Moves the e4m3 value in the top byte of each 16 bits to where it reads as a float16 256 times too small.
INLINE U32 e4m3_as_halves(U32 pairs) { return (U32)((I16)pairs >> 1) & 0xBF80BF80; }

INLINE F32 load_floats(const uint8_t* from, int64_t index, int dtype) {
  if (dtype == FLOAT16) return load_halves(from + 2 * index);
  if (dtype == BFLOAT16) return (F32)(load_shorts(from + 2 * index) << 16);
  if (dtype == FLOAT32) return load<F32>(from + 4 * index);
  const U32 bytes = load_bytes(from + index);
  if (dtype == FLOAT8_E8M0) return (F32)(bytes == 0 ? U32{} + 0x00400000 : bytes << 23);
  F32 low, high;
  split_halves(e4m3_as_halves(bytes << 8), low, high);
  return low * 256;
}

INLINE void store_floats(uint8_t* to, int64_t index, int dtype, F32 values) {
  if (dtype == FLOAT32) return store(to + 4 * index, values);
  if (dtype == FLOAT16) return store_halves(to + 2 * index, values);
  const U32 bits = (U32)values;
  store_shorts(to + 2 * index, values == values ? (bits + 0x7FFF + (bits >> 16 & 1)) >> 16 : U32{} + 0x7FC0);
}

// Neither of these touches a byte beyond `count` values.
inline void read_floats(float* to, const uint8_t* from, int dtype, int count) {
  int index = 0;
  if (dtype == FLOAT32) return void(std::memcpy(to, from, count * sizeof(float)));
  if (dtype == BFLOAT16)
    for (; index + LANES <= count; index += LANES) store(to + index, load_floats(from, index, BFLOAT16));
  for (; index + LANES <= count; index += LANES) store(to + index, load_floats(from, index, dtype));
  if (index == count) return;
  uint8_t rest[sizeof(F32)] = {};
  std::memcpy(rest, from + index * size_of(dtype), (count - index) * size_of(dtype));
  const F32 values = load_floats(rest, 0, dtype);
  std::memcpy(to + index, &values, (count - index) * sizeof(float));
}

inline void write_floats(uint8_t* to, const float* from, int dtype, int count) {
  int index = 0;
  if (dtype == FLOAT32) return void(std::memcpy(to, from, count * sizeof(float)));
  for (; index + LANES <= count; index += LANES) store_floats(to, index, dtype, load<F32>(from + index));
  if (index == count) return;
  F32 values{};
  uint8_t rest[sizeof(F32)];
  std::memcpy(&values, from + index, (count - index) * sizeof(float));
  store_floats(rest, 0, dtype, values);
  std::memcpy(to + index * size_of(dtype), rest, (count - index) * size_of(dtype));
}

}  // namespace
}  // namespace qx
