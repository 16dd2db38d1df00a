// A block of rows times one part: the choice of kernel, and its two phases.
#pragma once
#include "dense.h"
#include "grouped_int8.h"
#include "one_row_int8.h"
#include "panels.h"
#include "transforms.h"

namespace qx {
namespace {

constexpr int JOB_ROWS = 128;  // whose sums for one tile fill half of a level-1 cache
constexpr int PANEL_ROWS = 8;  // from here on, rounding a panel to integers pays

using OneRow = void (*)(Weight, int tile, const float* x, float* out);
using Mul1OneRow = void (*)(Weight, int tile, const Int16Chunk* x, float* out);

template <int CODEC> OneRow trellis_one_row_of(const Part& part) {
  return with_rate(part, [](auto rate) -> OneRow { return trellis_one_row<CODEC, decltype(rate)::HALF_BITS>; });
}

// Null if the part has to go through a panel.
inline OneRow one_row_of(const Part& part, bool exact) {
  if (part.codec == TRELLIS_3INST && !exact) return trellis_one_row_of<TRELLIS_3INST>(part);
  if (part.codec == TRELLIS_MCG && !exact) return trellis_one_row_of<TRELLIS_MCG>(part);
  if (!part.step || part.minimums.present()) return nullptr;
  return with_codec(part, [](auto tag) -> OneRow { return grouped_one_row<typename decltype(tag)::Type>; });
}

struct Job {
  enum Form { FLOATS, INT16, INT8 };  // of the activations
  const Product* product;
  int64_t first_row;
  int rows, chunks, width, tasks;  // `width` outputs make one task
  Form form;
  bool exact;
  uint8_t* inputs;
  Int8Rows bytes;     // the inputs, if they are int8
  const Job* lender;  // an earlier job whose prepared inputs serve this one too
#if QX_INT8
  Int8Kernel kernel;
#endif

  Job() = default;
  Job(const Product& whole, int64_t first, int count, const Options& options)
      : product(&whole),
        first_row(first),
        rows(count),
        chunks(chunks_of(part())),
        width(max(is_short_and_dense() ? DENSE_OUTPUTS : TILE, part().output_hadamard)),
        tasks(ceil_div(part().rows, width)),
        form(FLOATS),
        exact(options.exact || options.dtype == FLOAT32),
        inputs(),
        bytes{rows, chunks, {}, {}, {}},
        lender() {
#if QX_INT8
    if (exact || part().codec == DENSE) return;
    if (fits_int8(part()) || (is_trellis() && rows >= PANEL_ROWS && !PAIRS_SATURATE))
      form = INT8;
    else if (rows >= PANEL_ROWS || (rows == 1 && part().codec == TRELLIS_MUL1))
      form = INT16;
    if (form != INT8 || is_trellis()) return;
    kernel = rows == 1 ? int8_row_kernel(part()) : nullptr;
    if (!kernel) kernel = int8_kernel(part());
#endif
  }

  const Part& part() const { return *product->weight.part; }
  bool is_trellis() const { return part().codec >= TRELLIS_3INST && part().codec <= TRELLIS_MUL1; }
  // A router or an adapter's first matrix has too few tiles to share out.
  bool is_short_and_dense() const {
    return part().codec == DENSE && part().rows <= 4 * TILE && !part().output_hadamard;
  }
  int64_t stride() const { return chunks * CHUNK + 16; }  // rows a power of two apart would share cache sets
  size_t input_bytes() const {
    if (form == INT8) return bytes.bytes();
    return rows * (form == INT16 ? round_up(chunks, SPAN) * sizeof(Int16Chunk) : stride() * sizeof(float));
  }
  void place_inputs(uint8_t* memory) {
    inputs = lender ? lender->inputs : memory;
    if (lender) bytes = lender->bytes;
    if (!lender && form == INT8) bytes.place(memory);
  }
  size_t thread_floats() const { return max<size_t>(2 * stride(), size_t(rows + 2) * max(width, TILE)); }

#if QX_INT8
  Int8Form rounding() const { return is_trellis() ? Int8Form{CHUNK, -BYTE_EXCESS, false} : int8_form(part()); }
#endif
  bool has_inputs_of(const Job& other) const {
    const Product &mine = *product, &theirs = *other.product;
    const bool same_rows = mine.x == theirs.x && mine.x_stride == theirs.x_stride && first_row == other.first_row &&
                           rows == other.rows && !mine.gates && !theirs.gates;
    if (!same_rows || form != other.form || part().columns != other.part().columns) return false;
    if (changes_input(part()) || changes_input(other.part())) return false;
#if QX_INT8
    if (form == INT8) return rounding() == other.rounding();
#endif
    return true;
  }

  void prepare(int row, const Options& options, float* buffer) const {
    float* const x = transform_input(*product, first_row + row, options.dtype, buffer, buffer + stride());
    if (form == FLOATS) std::memcpy(inputs + row * stride() * sizeof(float), x, chunks * CHUNK * sizeof(float));
    if (form == INT16) round_to_int16(x, chunks, rows, row, reinterpret_cast<Int16Chunk*>(inputs));
#if QX_INT8
    if (form != INT8) return;
    round_to_int8(x, row, rounding(), bytes, x == buffer ? buffer + stride() : buffer);
#endif
  }

  void multiply_tile(int tile, float* out) const {
    const Weight weight = product->weight;
#if QX_INT8
    if (form == INT8 && is_trellis()) return multiply_byte_panels(decoder_of(part(), exact), weight, tile, bytes, out);
    if (form == INT8) return kernel(weight, tile, bytes, out);
    if (const auto* x = reinterpret_cast<Int16Chunk*>(inputs); form == INT16) {
      if (rows > 1) return multiply_short_panels(decoder_of(part(), exact), weight, tile, x, rows, out);
      return with_rate(part(), [](auto rate) -> Mul1OneRow { return mul1_one_row<decltype(rate)::HALF_BITS>; })(
          weight, tile, x, out);
    }
#endif
    const auto* x = reinterpret_cast<float*>(inputs);
    if (part().codec == DENSE) return multiply_dense(weight, tile * TILE, TILE, x, stride(), rows, out);
    if (const OneRow one_row = rows == 1 ? one_row_of(part(), exact) : nullptr) return one_row(weight, tile, x, out);
    multiply_float_panels(decoder_of(part(), exact), weight, tile, x, stride(), rows, out);
  }

  void compute(int task, const Options& options, float* buffer) const {
    const int first = task * width, count = min(width, part().rows - first), tiles = ceil_div(count, TILE);
    float *const y = buffer + rows * max(width, TILE), *const spare = y + max(width, TILE);
    if (width < TILE)
      multiply_dense(product->weight, first, width, reinterpret_cast<float*>(inputs), stride(), rows, buffer);
    else
      for (int i = 0; i < tiles; i++) multiply_tile(first / TILE + i, buffer + i * rows * TILE);
    for (int row = 0; row < rows; row++) {
      for (int i = 0; i < tiles; i++) std::memcpy(y + i * TILE, buffer + (i * rows + row) * TILE, TILE * sizeof(float));
      finish_output(*product, options, first_row + row, first, count, y, spare);
    }
  }
};

}  // namespace
}  // namespace qx
