// Rounds weights to ggml's grids, where a value is scale * level - minimum and a group of 16 or 32 shares both.
//
// In the K types a group's scale and minimum are small integers, times two float16 numbers that a block of 256 shares.
// Each lane of a vector works on a row of its own, so no step needs a sum across lanes. Bits are packed elsewhere.

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <algorithm>
#include <cstdint>
#include <cstring>

#include "../../kernels/cpu/src/x86.h"
#include "../buffer.h"

// Everything is inlined into one function for each instruction set.
#define INLINE inline __attribute__((always_inline))

namespace {

constexpr int LARGEST_GROUP = 32;
constexpr int LARGEST_SPAN = 256;
constexpr int GRID_FIELDS = 4;  // of a group: the block's scale and minimum, and the group's multiples of them

enum Effort { GIVEN, EXTREMES, SEARCH };

struct Format {
  int group, block;
  int low, high;          // of the integer levels
  int sub_low, sub_high;  // of a group's multiples; both are 1 if a block is one group
  int has_minimum, has_power_scale;
  const float* table;  // ascending levels, if they are not the integers
  int table_size;
};

struct Task {
  Format format;
  int effort;
  Py_ssize_t rows, columns;
  float* weights;           // with feedback, each is replaced by the error that it passes on
  const float* importance;  // [columns]
  const float* feedback;    // [columns, columns] or null: the error of column i, times [i, j], is taken from column j
  uint8_t* codes;           // the number of each weight's level, from the lowest
  float* grids;             // [rows, groups, GRID_FIELDS]
};

template <class V, class Bits> class Rounder {
 public:
  static constexpr int LANES = sizeof(V) / sizeof(float);

  INLINE explicit Rounder(const Task& task) : task_(task), format_(task.format) {
    lowest_ = format_.table ? format_.table[0] : format_.low;
    highest_ = format_.table ? format_.table[format_.table_size - 1] : format_.high;
    outer_gap_ = format_.table ? format_.table[1] - lowest_ : 1;
  }

  INLINE void run() {
    const int span = task_.feedback ? task_.columns : format_.block;
    for (row_ = 0; row_ < task_.rows; row_ += LANES) {
      lanes_ = std::min<Py_ssize_t>(LANES, task_.rows - row_);
      for (column_ = 0; column_ < task_.columns; column_ += span) {
        for (int lane = 0; lane < LANES; ++lane) {
          const float* source = task_.weights + position(std::min(lane, lanes_ - 1));
          for (int i = 0; i < span; ++i) values_[i][lane] = source[i];
        }
        for (int start = 0; start < span; start += format_.block) round_block(start);
        for (int lane = 0; lane < lanes_; ++lane) {
          uint8_t* codes = task_.codes + position(lane);
          for (int i = 0; i < span; ++i) codes[i] = codes_[i][lane];
          if (!task_.feedback) continue;
          for (int i = 0; i < span; ++i) task_.weights[position(lane) + i] = values_[i][lane];
        }
      }
    }
  }

 private:
  struct Grid {
    V scale, minimum;
  };
  struct Range {
    V least, most, extreme;
  };
  struct Choice {
    Grid grid;
    V error;

    INLINE void consider(const Grid& other, const V& other_error) {
      const Bits is_better = other_error < error;
      grid = {is_better ? other.scale : grid.scale, is_better ? other.minimum : grid.minimum};
      error = is_better ? other_error : error;
    }
  };

  static INLINE V all(float x) { return x - V{}; }
  static INLINE V larger(V a, V b) { return a > b ? a : b; }
  static INLINE V smaller(V a, V b) { return a < b ? a : b; }
  static INLINE V magnitude(V x) { return (V)((Bits)x & 0x7FFFFFFF); }
  static INLINE V power_below(V x) { return (V)((Bits)x & 0x7F800000); }
  static INLINE V ratio(V a, V b) { return b != 0 ? a / b : V{}; }

  // Adding a large number pushes the unwanted bits out of a float.
  static INLINE V integer(V x, float low, float high) {
    return (smaller(larger(x, all(low)), all(high)) + 0x1.8p23f) - 0x1.8p23f;
  }
  static INLINE V as_half(V x) {
    const V large = larger(power_below(x), all(0x1p-14f)) * 0x1.8p13f;
    return (x + large) - large;
  }

  INLINE Py_ssize_t position(int lane) const { return (row_ + lane) * task_.columns + column_; }
  INLINE bool has_two_levels() const { return format_.block > format_.group; }

  INLINE V nearest_level(V x) const {
    if (!format_.table) return integer(x, lowest_, highest_);
    const float* table = format_.table;
    V level = all(lowest_);
    x += x;
    for (int i = 1; i < format_.table_size; ++i) level = x > table[i - 1] + table[i] ? all(table[i]) : level;
    return level;
  }

  INLINE Bits code_of(V level) const {
    if (!format_.table) return __builtin_convertvector(level - lowest_, Bits);
    Bits code{};
    for (int i = 1; i < format_.table_size; ++i) code -= level >= format_.table[i];
    return code;
  }

  INLINE Range range_of(int start) const {
    V least = values_[start], most = least;
    for (int i = start + 1; i < start + format_.group; ++i) {
      least = smaller(least, values_[i]);
      most = larger(most, values_[i]);
    }
    if (format_.has_minimum && has_two_levels()) least = smaller(least, V{});  // its multiples have no sign
    return {least, most, most > -least ? most : least};
  }

  // The grid that just reaches the group's extremes.
  INLINE Grid spanning(const Range& range) const {
    if (format_.has_power_scale) return {larger(power_below(range.extreme) * 0.25f, all(0x1p-126f)), V{}};
    if (format_.has_minimum) return {(range.most - range.least) / highest_, -range.least};
    return {lowest_ == -highest_ ? magnitude(range.extreme) / highest_ : range.extreme / lowest_, V{}};
  }

  INLINE int candidate_count(int density) const {
    return format_.has_power_scale ? 2 : format_.has_minimum ? density * density : 4 * density;
  }

  // Grids whose ends lie a little inside or outside the group's extremes.
  INLINE Grid candidate(const Range& range, int index, int density) const {
    if (format_.has_power_scale) return {larger(spanning(range).scale * (index ? 0.5f : 2.0f), all(0x1p-126f)), V{}};
    if (format_.has_minimum) {
      const float below = 1.3f * (index / density) / (density - 1) - 0.45f;
      const float above = 1.3f * (index % density) / (density - 1) - 0.45f;
      const V scale = (range.most - range.least) / (highest_ + below + above);
      return {scale, -range.least - below * scale};
    }
    const float most_inside = 0.6f * outer_gap_ - lowest_ / 16, most_outside = 1.3f * outer_gap_;
    const float beyond = (most_inside + most_outside) * index / (4 * density - 1) - most_inside;
    return {range.extreme / (index % 3 == 2 ? highest_ + beyond : lowest_ - beyond), V{}};
  }

  INLINE void weigh(int start) {
    const float* importance = task_.importance + column_;
    const int end = start + format_.group;
    V typical{};
    for (int i = start; i < end; ++i) typical += magnitude(values_[i]);
    typical /= float(format_.group);
    // Where nothing makes up for an error, clipping a large weight does more harm than its square suggests.
    for (int i = start; i < end; ++i) {
      counts_[i] = task_.feedback ? all(importance[i]) : importance[i] * (typical + magnitude(values_[i]));
    }
  }

  // The best of the least-squares grids for the codes of each candidate, without feedback and before any rounding.
  INLINE Grid fit(int start, const Range& range) const {
    constexpr int DENSITY = 4;
    const int end = start + format_.group;
    V total{};
    for (int i = start; i < end; ++i) total += counts_[i];
    Choice best{spanning(range), all(__builtin_inff())};
    for (int index = -1; index < candidate_count(DENSITY); ++index) {
      const Grid tried = index < 0 ? spanning(range) : candidate(range, index, DENSITY);
      const V inverse = ratio(all(1), tried.scale), shift = tried.minimum * inverse;
      // Sums of residuals, in steps, keep their precision where sums of squared weights would cancel.
      V sum_q{}, sum_qq{}, sum_r{}, sum_qr{}, sum_rr{};
      for (int i = start; i < end; ++i) {
        const V exact = values_[i] * inverse + shift, level = nearest_level(exact), rest = exact - level;
        const V counted_level = counts_[i] * level, counted_rest = counts_[i] * rest;
        sum_q += counted_level, sum_qq += counted_level * level;
        sum_r += counted_rest, sum_qr += counted_rest * level, sum_rr += counted_rest * rest;
      }
      V stretch = ratio(sum_qr, sum_qq), lift{};
      if (format_.has_minimum) {
        const V mean_q = ratio(sum_q, total), spread = sum_qq - mean_q * sum_q;
        stretch = spread > 1e-4f * sum_qq ? (sum_qr - mean_q * sum_r) / spread : V{};
        lift = ratio(sum_r, total) - stretch * mean_q;
        if (has_two_levels()) {
          stretch = lift > shift ? ratio(sum_qr - shift * sum_q, sum_qq) : stretch;
          lift = smaller(lift, shift);
        }
      }
      const V error =
          sum_rr + stretch * (stretch * sum_qq - 2 * sum_qr) + lift * (lift * total + 2 * (stretch * sum_q - sum_r));
      best.consider({tried.scale * (1 + stretch), tried.minimum - lift * tried.scale},
                    error * tried.scale * tried.scale);
    }
    return best.grid;
  }

  INLINE Grid multiples(const Grid& grid) const {
    return {integer(ratio(grid.scale, unit_.scale), format_.sub_low, format_.sub_high),
            integer(ratio(grid.minimum, unit_.minimum), 0, format_.sub_high)};
  }

  INLINE Grid storable(const Grid& grid) const {
    if (format_.has_power_scale) return grid;
    if (!has_two_levels()) return {as_half(grid.scale), as_half(grid.minimum)};
    const Grid counts = multiples(grid);
    return {counts.scale * unit_.scale, counts.minimum * unit_.minimum};
  }

  INLINE V error_of(int start, const Grid& grid) const {
    const V inverse = ratio(all(1), grid.scale);
    const int size = format_.group;
    V shifted[LARGEST_GROUP], total{};
    for (int i = 0; i < size; ++i) shifted[i] = values_[start + i] + grid.minimum;
    for (int i = 0; i < size; ++i) {
      const V error = shifted[i] - grid.scale * nearest_level(shifted[i] * inverse);
      total += counts_[start + i] * error * error;
      if (!task_.feedback) continue;
      const float* shares = task_.feedback + (start + i) * task_.columns + start;
      for (int j = i + 1; j < size; ++j) shifted[j] -= shares[j] * error;
    }
    return total;
  }

  INLINE void try_grid(Choice& best, int start, const Grid& wanted) const {
    const Grid grid = storable(wanted);
    best.consider(grid, error_of(start, grid));
  }

  // With feedback, each candidate is judged by the error that is left after the feedback within the group.
  INLINE Grid search(int start, const Grid& fitted) const {
    constexpr int DENSITY = 7;
    if (!task_.feedback && !has_two_levels() && !format_.has_power_scale) return storable(fitted);
    Choice best{storable(fitted), all(__builtin_inff())};
    try_grid(best, start, fitted);
    if (task_.feedback || format_.has_power_scale) {
      const Range range = range_of(start);
      for (int index = -1; index < candidate_count(DENSITY); ++index) {
        try_grid(best, start, index < 0 ? spanning(range) : candidate(range, index, DENSITY));
      }
    }
    if (format_.has_power_scale) return best.grid;
    const Grid centre = best.grid;
    const Grid step =
        has_two_levels() ? unit_ : Grid{centre.scale * (0.06f * outer_gap_ / highest_), centre.scale * 0.06f};
    for (int wider = -1; wider <= 1; ++wider) {
      for (int lower = -format_.has_minimum; lower <= format_.has_minimum; ++lower) {
        if (!wider && !lower) continue;
        try_grid(best, start, {centre.scale + float(wider) * step.scale, centre.minimum + float(lower) * step.minimum});
      }
    }
    return best.grid;
  }

  INLINE void round_block(int first) {
    const int groups = format_.block / format_.group;
    Grid fitted[LARGEST_SPAN / 16];
    V extreme{}, deepest{};
    for (int group = 0; group < groups && task_.effort != GIVEN; ++group) {
      const int start = first + group * format_.group;
      const Range range = range_of(start);
      if (task_.effort == SEARCH) weigh(start);
      fitted[group] = task_.effort == SEARCH && !format_.has_power_scale ? fit(start, range) : spanning(range);
      extreme = magnitude(fitted[group].scale) > magnitude(extreme) ? fitted[group].scale : extreme;
      deepest = larger(deepest, fitted[group].minimum);
    }
    const float widest = format_.sub_low < 0 ? format_.sub_low : format_.sub_high;
    unit_ = {as_half(extreme / widest), as_half(deepest / widest)};
    for (int group = 0; group < groups; ++group) {
      const int start = first + group * format_.group;
      if (task_.effort == GIVEN) {
        round_group(start, load_grid(start));
        continue;
      }
      const Grid grid = task_.effort == SEARCH ? search(start, fitted[group]) : storable(fitted[group]);
      store_grid(start, grid);
      round_group(start, grid);
    }
  }

  INLINE void round_group(int start, const Grid& grid) {
    const V inverse = ratio(all(1), grid.scale);
    for (int i = start; i < start + format_.group; ++i) {
      const V shifted = values_[i] + grid.minimum, level = nearest_level(shifted * inverse);
      codes_[i] = code_of(level);
      if (!task_.feedback) continue;
      const V error = values_[i] = shifted - grid.scale * level;
      const float* shares = task_.feedback + i * task_.columns;
      for (int j = i + 1; j < task_.columns; ++j) values_[j] -= shares[j] * error;
    }
  }

  INLINE float* grid_fields(int lane, int start) const {
    return task_.grids + (position(lane) + start) / format_.group * GRID_FIELDS;
  }

  INLINE Grid load_grid(int start) const {
    Grid grid{};
    for (int lane = 0; lane < lanes_; ++lane) {
      const float* fields = grid_fields(lane, start);
      grid.scale[lane] = fields[0] * fields[2];
      grid.minimum[lane] = fields[1] * fields[3];
    }
    return grid;
  }

  INLINE void store_grid(int start, const Grid& grid) const {
    const Grid unit = has_two_levels() ? unit_ : grid,
               counts = has_two_levels() ? multiples(grid) : Grid{all(1), all(1)};
    for (int lane = 0; lane < lanes_; ++lane) {
      const float fields[GRID_FIELDS] = {unit.scale[lane], unit.minimum[lane], counts.scale[lane],
                                         counts.minimum[lane]};
      std::memcpy(grid_fields(lane, start), fields, sizeof fields);
    }
  }

  const Task task_;
  const Format format_;
  float lowest_, highest_, outer_gap_;
  Py_ssize_t row_, column_;
  int lanes_;
  Grid unit_;
  V values_[LARGEST_SPAN], counts_[LARGEST_SPAN];
  Bits codes_[LARGEST_SPAN];
};

using Floats4 = float __attribute__((vector_size(16)));
using Bits4 = int32_t __attribute__((vector_size(16)));

void round_portably(const Task& task) { Rounder<Floats4, Bits4>(task).run(); }

#if defined(__x86_64__)
using Floats8 = float __attribute__((vector_size(32)));
using Bits8 = int32_t __attribute__((vector_size(32)));

__attribute__((target("avx2,fma"))) void round_with_avx2(const Task& task) { Rounder<Floats8, Bits8>(task).run(); }
#endif

void round_task(const Task& task, bool vectorised) {
#if defined(__x86_64__)
  if (vectorised && qx::X86.avx2) return round_with_avx2(task);
#endif
  round_portably(task);
}

PyObject* round_rows(PyObject*, PyObject* arguments) {
  Task task{};
  Format& format = task.format;
  PyObject* objects[6];
  int vectorised;
  if (!PyArg_ParseTuple(arguments, "(iiiiiipp)OiOOOOOp", &format.group, &format.block, &format.low, &format.high,
                        &format.sub_low, &format.sub_high, &format.has_minimum, &format.has_power_scale, &objects[0],
                        &task.effort, &objects[1], &objects[2], &objects[3], &objects[4], &objects[5], &vectorised)) {
    return nullptr;
  }
  Buffer table, weights, importance, feedback, codes, grids;
  if (!table.open(objects[0], "table", "f", 0) || !weights.open(objects[1], "weights", "f", PyBUF_WRITABLE) ||
      !importance.open(objects[2], "importance", "f", 0) || !feedback.open(objects[3], "feedback", "f", 0) ||
      !codes.open(objects[4], "codes", "B", PyBUF_WRITABLE) || !grids.open(objects[5], "grids", "f", PyBUF_WRITABLE)) {
    return nullptr;
  }
  const bool is_known = (format.group == 16 || format.group == LARGEST_GROUP) &&
                        (format.block == format.group || format.block == LARGEST_SPAN) && table.count() != 1 &&
                        table.count() <= 256 && task.effort >= GIVEN && task.effort <= SEARCH;
  if (!is_known) return PyErr_Format(PyExc_ValueError, "no such format or effort");
  const Py_ssize_t columns = task.columns = importance.count(), count = weights.count();
  if (!columns || columns % format.block || count % columns || codes.count() != count ||
      grids.count() != count / format.group * GRID_FIELDS ||
      (feedback.len && (columns > LARGEST_SPAN || feedback.count() != columns * columns))) {
    return PyErr_Format(PyExc_ValueError, "expected rows of whole blocks, and codes, grids and feedback that fit them");
  }
  format.table = table.floats(), format.table_size = table.count();
  task.rows = count / columns;
  task.weights = weights.floats(), task.importance = importance.floats(), task.feedback = feedback.floats();
  task.codes = static_cast<uint8_t*>(codes.buf), task.grids = grids.floats();
  Py_BEGIN_ALLOW_THREADS;
  round_task(task, vectorised);
  Py_END_ALLOW_THREADS;
  Py_RETURN_NONE;
}

PyMethodDef METHODS[] = {{"round_rows", round_rows, METH_VARARGS,
                          "round_rows(format, table, effort, weights, importance, feedback, codes, grids, vectorised)"},
                         {}};
PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, "_rounding", nullptr, 0, METHODS, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__rounding() { return PyModule_Create(&MODULE); }
