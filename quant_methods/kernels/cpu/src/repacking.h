// Rows of fixed-size blocks, rearranged bit by bit into strips. formats/repacking.py works out the moves.
#pragma once
#include <cstring>

#include "calls.h"

namespace qx {
namespace {

// The block's 32 bits from the byte `offset`, rotated right and masked, are XORed into an item.
struct Move {
  int64_t offset, rotation, mask;
};

struct Repacking {
  const uint8_t* source;  // [rows, blocks, block_bytes]
  uint8_t* out;           // [strips, blocks, items, 16, item_bytes]
  int64_t rows, blocks, block_bytes, item_bytes;
  std::vector<std::vector<Move>> moves;  // of each item
  std::vector<uint32_t> constants;
  int64_t next_strip = 0;

  template <class Item> void fill(int64_t strip) const {
    const int64_t count = std::min<int64_t>(16, rows - 16 * strip), stride = blocks * block_bytes;
    uint8_t* to = out + strip * blocks * moves.size() * 16 * sizeof(Item);
    for (int64_t block = 0; block < blocks; block++)
      for (size_t item = 0; item < moves.size(); item++, to += 16 * sizeof(Item)) {
        uint32_t words[16] = {}, loaded[16] = {};
        for (const Move& move : moves[item]) {
          const uint8_t* from = source + 16 * strip * stride + block * block_bytes + move.offset;
          if (count == 16) {
            _Pragma("GCC unroll 16") for (int row = 0; row < 16; row++)
                std::memcpy(loaded + row, from + row * stride, 4);
          } else {
            for (int row = 0; row < count; row++) std::memcpy(loaded + row, from + row * stride, 4);
          }
          const uint32_t right = move.rotation, left = -right % 32, mask = move.mask;
          for (int row = 0; row < 16; row++) words[row] ^= (loaded[row] >> right | loaded[row] << left) & mask;
        }
        Item items[16];
        const uint32_t constant = constants[item];
        for (int row = 0; row < 16; row++) items[row] = row < int(count) ? words[row] ^ constant : 0;
        std::memcpy(to, items, sizeof items);
      }
  }

  static void work(void* context, int) {
    Repacking& all = *static_cast<Repacking*>(context);
    for (int64_t strip; 16 * (strip = __atomic_fetch_add(&all.next_strip, 1, __ATOMIC_RELAXED)) < all.rows;)
      all.item_bytes == 4   ? all.fill<uint32_t>(strip)
      : all.item_bytes == 2 ? all.fill<uint16_t>(strip)
                            : all.fill<uint8_t>(strip);
  }
};

PyObject* repack(Call call) {
  const Tensor source = contiguous(call[0]), out(call[1]);
  const int64_t items = checked(PyTuple_Size(call[2])), item_bytes = integer(call[3]);
  require(source.dtype == UINT8 && source.ndim == 3 && (item_bytes == 1 || item_bytes == 2 || item_bytes == 4),
          "the source is not blocks of bytes");
  Repacking all{source.data, out.data, source.shape[0], source.shape[1], source.shape[2], item_bytes, {}, {}};
  const int64_t wanted = (all.rows + 15) / 16 * all.blocks * items * 16 * item_bytes;
  require(out.dtype == UINT8 && out.has_shape({wanted}) && out.is_contiguous(1), "the output does not fit the blocks");
  for (int64_t index = 0; index < items; index++) {
    PyObject* const described = item(call[2], index);
    all.constants.push_back(integer(item(described, 0)));
    auto& moves = all.moves.emplace_back();
    for (Py_ssize_t at = 1; at < PyTuple_Size(described); at++) {
      PyObject* const given = item(described, at);
      const Move& move =
          moves.emplace_back(Move{integer(item(given, 0)), integer(item(given, 1)) & 31, integer(item(given, 2))});
      require(move.offset >= 0 && move.offset <= all.block_bytes - 4, "a move starts outside its block");
    }
  }
  call.run({}, [&](const Kernels&, const Options& options) {
    return parallel(options.threads, Repacking::work, &all), true;
  });
  Py_RETURN_NONE;
}

}  // namespace
}  // namespace qx
