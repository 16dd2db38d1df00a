// What the Python module and the kernels of each instruction set share. weights/packing.py describes the bytes.
#pragma once
#include <cstddef>
#include <cstdint>

namespace qx {

// Each enum follows the order of the names in plan.py.
enum Dtype { FLOAT32, BFLOAT16, FLOAT16, FLOAT8_E4M3, FLOAT8_E8M0 };
enum OtherDtype { UINT8 = 16, INT64, BOOL, UNUSABLE };
enum Activation { SILU, GELU, GELU_TANH };
enum Codec {
  PLANES_1,
  PLANES_2,
  PLANES_3,
  PLANES_4,
  PLANES_5,
  PLANES_6,
  PLANES_7,
  PLANES_8,
  TERNARY,
  TABLE,
  IQ1_S,
  IQ2_XXS,
  IQ2_XS,
  IQ2_S,
  IQ3_XXS,
  IQ3_S,
  E4M3,
  E5M2,
  TRELLIS_3INST,
  TRELLIS_MCG,
  TRELLIS_MUL1,
  DENSE,
};

#define QX_SECTIONS(X)                                                                                             \
  X(codes)                                                                                                         \
  X(high_codes)                                                                                                    \
  X(signs)                                                                                                         \
  X(scales) X(subscales) X(zeros) X(minimums) X(subminimums) X(groups) X(tiles) X(values) X(input_scales) X(pairs) \
      X(angles) X(mix) X(order) X(output_scales)
#define QX_INTEGERS(X)                                                                                          \
  X(codec)                                                                                                      \
  X(rows)                                                                                                       \
  X(columns)                                                                                                    \
  X(in_start) X(in_features) X(out_start) X(out_features) X(first_output) X(dtype) X(group_size) X(group_count) \
      X(span_shift) X(subscale_bits) X(zero_bits) X(half_bits) X(step) X(input_scale_dtype) X(rotation_rounds)  \
          X(rotation_span) X(angle_dtype) X(input_hadamard) X(mix_order) X(output_hadamard) X(output_scale_dtype)
#define QX_FLOATS(X) X(zero) X(subscale_step) X(subscale_base) X(table_unit) X(table_error)

struct Section {
  int64_t offset = -1;  // from the start of the whole weight
  int64_t stride = 0;   // bytes a strip
  bool present() const { return offset >= 0; }
};

// One part of a layout. `step` is the columns, 32 or 16, that always lie in one group; 0 if not even 16 do.
struct Part {
#define X(name) Section name;
  QX_SECTIONS(X)
#undef X
#define X(name) int name;
  QX_INTEGERS(X)
#undef X
#define X(name) float name;
  QX_FLOATS(X)
#undef X
  float table[16];
  int8_t rounded_table[16];  // times table_unit
  const int32_t* grid;
  const uint16_t* short_grid;  // the same entries, each with its upper half moved into the gaps of its lower
};

struct Weight {
  const Part* part;
  const uint8_t* data;
  const uint8_t* at(const Section& section, int64_t strip = 0) const {
    return data + section.offset + strip * section.stride;
  }
};

// out[:, first_output : first_output + out_features] = (x * activation(gates)) @ weight.T * scale + bias.
// Strides count values.
struct Product {
  Weight weight;
  const uint8_t* x;
  int64_t x_stride, rows;
  uint8_t* out;
  int64_t out_stride;
  const uint8_t* bias = nullptr;   // of the whole layer
  const uint8_t* gates = nullptr;  // laid out like x
  int activation = SILU;
  float scale = 1;
  int out_dtype = -1, bias_dtype = -1;  // if they are not those of the options
};

// A tensor of [batch, head, position, contiguous], with strides in bytes.
struct Heads {
  const uint8_t* data;
  int64_t batch, head, position;
  const uint8_t* at(int64_t b, int64_t h, int64_t p) const { return data + b * batch + h * head + p * position; }
};

// out[batch, position, head] = softmax(query @ key.T * scale) @ value. The width is a multiple of 16.
struct Attention {
  Heads query, key, value, mask;  // the mask may have no data
  uint8_t* out;
  int64_t batches, heads, key_heads, queries, keys, width;
  bool causal;  // query i sees keys 0 to i
  float scale;
  bool adds_mask = false;        // it has the queries' dtype and is added to the scores; otherwise it is of booleans
  float soft_cap = 0;            // if set, a score becomes soft_cap * tanh(score / soft_cap)
  const float* sinks = nullptr;  // for each head, the score of one more key, whose value is zero
};

// Each row divided by its root mean square, times offset + weight. The weight's dtype is the options' other one.
struct Norm {
  const uint8_t *x, *weight;
  uint8_t* out;
  int64_t rows, width;
  float epsilon, offset;
};

// Rotary position embedding, which turns value i of a head with value i + width / 2. `out` is contiguous.
struct Rotary {
  Heads x, cosines, sines;
  uint8_t* out;
  int64_t batches, heads, positions, width;
};

// out[token] is the sum over its slots of shares[slot] * rows[row_of[slot]]. A slot whose row is -1 is skipped.
struct Mixture {
  const uint8_t* rows;
  const int64_t* row_of;
  const uint8_t* shares;
  uint8_t* out;
  int64_t tokens, chosen, width;
};

// A tensor of four axes, with strides in bytes. A stride of 0 repeats a value.
struct View {
  uint8_t* data;
  int dtype;
  int64_t shape[4], strides[4];
  uint8_t* at(int64_t i, int64_t j = 0, int64_t k = 0, int64_t l = 0) const {
    return data + i * strides[0] + j * strides[1] + k * strides[2] + l * strides[3];
  }
};

// In the order of FUNCTIONS in replay/steps.py.
#define QX_FUNCTIONS(X)                                                                                             \
  X(COPY)                                                                                                           \
  X(ADD)                                                                                                            \
  X(SUBTRACT) X(MULTIPLY) X(DIVIDE) X(MAXIMUM) X(MINIMUM) X(EQUAL) X(LESS) X(WHERE) X(POWER) X(EXP) X(LOG) X(LOG1P) \
      X(SQRT) X(RSQRT) X(ABS) X(FLOOR) X(TANH) X(SIGMOID) X(SOFTPLUS) X(SILU) X(GELU) X(GELU_TANH)
enum class Function {
#define X(name) name,
  QX_FUNCTIONS(X)
#undef X
};

// out = function(inputs), value by value, in float32. All have one shape.
struct Map {
  Function function;
  const View *out, *inputs;
  int count;
};

// out[i, j, k] = factor times the sum, or the maximum, of x[i, j, k, :].
struct Reduction {
  const View &out, &x;
  bool takes_maximum;
  float factor;
};

// A causal convolution of each channel with its own taps. x and out are [1, batch, position, channel], and the weight
// is [1, 1, channel, tap]. The state, [1, batch, channel, tap], holds the latest inputs and is updated. Without it,
// zeros come before the first position. The bias, [1, 1, 1, channel], is optional too.
struct Convolution {
  const View &out, &x, &weight, &bias, &state;
  bool applies_silu;
};
constexpr int MOST_TAPS = 8;

// A recurrence over positions. The states are contiguous float32 of [batch, head, rows, width] and may be one tensor.
// The width is a multiple of 16. The others are [batch, position, head, contiguous], and keys and queries may have
// fewer heads. For each position:
//
//   delta rule:  S = exp(decay) * S;  S += outer(key, rate * (value - key @ S));  out = query @ S / sqrt(rows)
//                with the key and the query scaled to length 1
//   state space: S = exp(decay) * S + outer(rate * value, key);  out = S @ query
struct Recurrence {
  const View &out, &next_state, &state, &query, &key, &value, &decay, &rate;
  bool is_delta_rule;
};

// Threads that wait inside one parallel region. `share` calls work(context, thread) on the caller and on those of them
// that come in time, and returns when all of these are done.
struct Team {
  void (*share)(Team* team, void (*work)(void*, int), void* context);
};

struct Options {
  int dtype = 0, other_dtype = 0;  // of the activations, and of a bias or shares
  bool exact = false;
  int threads = 1;
  Team* team = nullptr;
};

// Each returns false if it ran out of memory.
struct Kernels {
  bool (*multiply)(const Product* products, size_t count, const Options& options);
  // Rows of the bare matrix from a multiple of 32, transposed: out is [columns, rows rounded up to 32].
  bool (*decode)(Weight weight, int first_row, int rows, uint8_t* out, const Options& options);
  // The ids are in range, and the part has no transform.
  bool (*lookup)(Weight weight, const int64_t* ids, int64_t count, uint8_t* out, const Options& options);
  bool (*attention)(const Attention& attention, const Options& options);
  bool (*normalize)(const Norm& norm, const Options& options);
  bool (*rotate)(const Rotary& rotary, const Options& options);
  bool (*mix_rows)(const Mixture& mixture, const Options& options);
  bool (*map)(const Map& map, const Options& options);
  bool (*reduce_rows)(const Reduction& reduction, const Options& options);
  bool (*convolve)(const Convolution& convolution, const Options& options);
  bool (*recur)(const Recurrence& recurrence, const Options& options);
};
extern const Kernels portable_kernels, avx2_kernels, avx512_kernels, neon_kernels;

// Finds the threads of a torch that is loaded and built with OpenMP. Without them, `parallel` uses the caller's alone.
bool share_torch_threads();
// Calls work(context, thread) on up to `threads` of torch's threads. They all run at the same time, so they may wait
// for one another.
void parallel(int threads, void (*work)(void*, int), void* context);
// Inside `work`: how many threads run it, numbered from 0. It can be fewer than were asked for.
int team_size();
// Aligned memory that belongs to the calling thread until it next asks; null if there is none.
uint8_t* scratch(size_t bytes);
// Whether streamed weights arrive faster when they are prefetched into the level-1 cache.
extern const bool prefers_level_1;

}  // namespace qx
