// The entry points, and how their work is shared among threads. Each isa_*.cpp compiles this for its instruction set.
#pragma once
#include "attention.h"
#include "elementwise.h"
#include "job.h"
#include "recurrent.h"
#include "rowwise.h"

namespace qx {
namespace {

constexpr int64_t WEIGHTS_PER_THREAD = 1 << 16, INPUTS_PER_THREAD = 1 << 13;  // less is not worth waking one for
constexpr int BATCH_JOBS = 64, MOST_SHARES = 128;
constexpr size_t BATCH_BYTES = 1 << 19;  // of prepared activations, which should stay in cache

// Calls work(index, thread) for each index. A thread takes its own share in order, which streams well from memory, and
// then helps the others, so that all finish together.
// Sharing pays from two units of the job's size on, and much sooner if the threads are already waiting.
template <class Work> void for_each(int64_t count, int64_t size, int64_t unit, const Options& options, Work work) {
  const int threads = options.threads;
  if (threads == 1 || count == 1 || size < (options.team ? unit / 4 : 2 * unit)) {
    for (int64_t index = 0; index < count; index++) work(index, 0);
    return;
  }
  struct alignas(128) Share {
    int64_t next, end;
  };
  struct {
    Work* work;
    int threads;
    Share shares[MOST_SHARES];
  } all;
  all.work = &work, all.threads = min(threads, MOST_SHARES);
  for (int i = 0; i < all.threads; i++) all.shares[i] = {count * i / all.threads, count * (i + 1) / all.threads};
  const auto run = [](void* context, int thread) {
    auto& shared = *static_cast<decltype(all)*>(context);
    for (int i = 0; i < shared.threads; i++) {
      Share& share = shared.shares[(thread + i) % shared.threads];
      // Each claim waits for the thread's earlier stores, so claims start large and shrink.
      for (int64_t left; (left = share.end - __atomic_load_n(&share.next, __ATOMIC_RELAXED)) > 0;) {
        const int64_t claimed = ceil_div(left, 6), first = __atomic_fetch_add(&share.next, claimed, __ATOMIC_RELAXED);
        for (int64_t index = first; index < min(first + claimed, share.end); index++) (*shared.work)(index, thread);
      }
    }
  };
  if (options.team) return options.team->share(options.team, run, &all);
  parallel(threads, run, &all);
}

inline bool run_batch(Job* jobs, int count, const Options& options) {
  size_t input_bytes = 0, thread_floats = 0;
  int64_t rows = 0, tasks = 0, inputs = 0, weights = 0;
  for (Job* job = jobs; job < jobs + count; job++) {
    for (const Job* other = jobs; other < job && !job->lender; other++)
      if (job->has_inputs_of(*other)) job->lender = other;
    thread_floats = max<size_t>(thread_floats, round_up(job->thread_floats(), 32));
    tasks += job->tasks;
    weights += int64_t{job->rows} * job->part().columns * job->part().rows;
    if (job->lender) continue;
    input_bytes += round_up(job->input_bytes(), 64);
    rows += job->rows;
    inputs += int64_t{job->rows} * job->part().columns;
  }
  uint8_t* memory = scratch(input_bytes + options.threads * thread_floats * sizeof(float));
  if (!memory) return false;
  for (Job* job = jobs; job < jobs + count; job++) {
    job->place_inputs(memory);
    if (!job->lender) memory += round_up(job->input_bytes(), 64);
  }
  float* const buffers = reinterpret_cast<float*>(memory);

  for_each(rows, inputs, INPUTS_PER_THREAD, options, [&](int64_t row, int thread) {
    const Job* job = jobs;
    for (; job->lender || row >= job->rows; job++) row -= job->lender ? 0 : job->rows;
    job->prepare(row, options, buffers + thread * thread_floats);
  });
  for_each(tasks, weights, WEIGHTS_PER_THREAD, options, [&](int64_t task, int thread) {
    const Job* job = jobs;
    while (task >= job->tasks) task -= job++->tasks;
    job->compute(task, options, buffers + thread * thread_floats);
  });
  return true;
}

bool multiply(const Product* products, size_t count, const Options& options) {
  Job jobs[BATCH_JOBS];
  int batched = 0;
  size_t bytes = 0;
  for (const Product* product = products; product < products + count; product++) {
    const int64_t step = round_up(ceil_div(product->rows, max<int64_t>(1, ceil_div(product->rows, JOB_ROWS))), 4);
    for (int64_t row = 0; row < product->rows; row += step) {
      jobs[batched] = Job(*product, row, min(step, product->rows - row), options);
      bytes += jobs[batched++].input_bytes();
      if (batched < BATCH_JOBS && bytes < BATCH_BYTES * max(1, options.threads / 4)) continue;
      if (!run_batch(jobs, batched, options)) return false;
      batched = bytes = 0;
    }
  }
  return !batched || run_batch(jobs, batched, options);
}

// Calls use(column, the tile's 32 values in it) for each column.
template <class Use> INLINE void visit_columns(Weight weight, int tile, int first_chunk, int end_chunk, Use use) {
  const Decoder decode = decoder_of(*weight.part, true);
  alignas(64) float panel[PANEL_CHUNKS * CHUNK * TILE];
  for (int first = first_chunk; first < end_chunk; first += PANEL_CHUNKS) {
    const int count = min(PANEL_CHUNKS, end_chunk - first);
    decode(weight, tile, first, count, panel);
    for (int i = 0; i < min(count * CHUNK, weight.part->columns - first * CHUNK); i++)
      use(first * CHUNK + i, panel + i * TILE);
  }
}

bool decode(Weight weight, int first_row, int rows, uint8_t* out, const Options& options) {
  const int tiles = ceil_div(rows, TILE), chunks = chunks_of(*weight.part);
  const int64_t weights = int64_t{rows} * weight.part->columns;
  for_each(ceil_div(chunks, PANEL_CHUNKS) * tiles, weights, WEIGHTS_PER_THREAD, options, [&](int64_t index, int) {
    const int tile = index % tiles, first = index / tiles * PANEL_CHUNKS;
    visit_columns(weight, first_row / TILE + tile, first, min(first + PANEL_CHUNKS, chunks),
                  [&](int64_t column, const float* values) {
                    UNROLL for (int lane = 0; lane < TILE; lane += LANES) store_floats(
                        out, (column * tiles + tile) * TILE + lane, options.dtype, load<F32>(values + lane));
                  });
  });
  return true;
}

bool lookup(Weight weight, const int64_t* ids, int64_t count, uint8_t* out, const Options& options) {
  const Part& part = *weight.part;
  float* const buffers = reinterpret_cast<float*>(scratch(size_t(options.threads) * part.columns * sizeof(float)));
  if (!buffers) return false;
  for_each(count, count, 2, options, [&](int64_t index, int thread) {
    const int row = ids[index] + part.out_start;
    float* const found = buffers + int64_t{thread} * part.columns;
    visit_columns(weight, row / TILE, 0, chunks_of(part),
                  [&](int column, const float* values) { found[column] = values[row % TILE]; });
    write_floats(out + index * part.in_features * size_of(options.dtype), found + part.in_start, options.dtype,
                 part.in_features);
  });
  return true;
}

bool attention(const Attention& a, const Options& options) {
  float* const buffers = reinterpret_cast<float*>(scratch(options.threads * attention_floats(a) * sizeof(float)));
  if (!buffers) return false;
  const int64_t rows = a.queries * (a.heads / a.key_heads), blocks = ceil_div(rows, 4),
                tasks = a.batches * a.key_heads * blocks;
  const auto kernel = options.dtype == BFLOAT16 ? (rows == 1 ? attend<BFLOAT16, 1> : attend<BFLOAT16, 4>)
                                                : (rows == 1 ? attend<FLOAT16, 1> : attend<FLOAT16, 4>);
  for_each(tasks, tasks * a.keys * a.width * 16, WEIGHTS_PER_THREAD, options, [&](int64_t task, int thread) {
    const int64_t head = task / blocks;
    kernel(a, head / a.key_heads, head % a.key_heads, task % blocks * 4, buffers + thread * attention_floats(a));
  });
  return true;
}

// Calls work(row, buffer) for each row, with room for four rows of `width` floats.
template <class Work>
bool for_each_row(int64_t rows, int64_t width, int64_t values, const Options& options, Work work) {
  const int64_t floats = 4 * row_floats(width) + 16;
  float* const buffers = reinterpret_cast<float*>(scratch(options.threads * floats * sizeof(float)));
  if (!buffers) return false;
  for_each(rows, values, INPUTS_PER_THREAD, options,
           [&](int64_t row, int thread) { work(row, buffers + thread * floats); });
  return true;
}

bool normalize(const Norm& norm, const Options& options) {
  return for_each_row(norm.rows, norm.width, norm.rows * norm.width, options,
                      [&](int64_t row, float* buffer) { normalize_row(norm, row, options, buffer); });
}

bool rotate(const Rotary& rotary, const Options& options) {
  const int64_t rows = rotary.batches * rotary.positions;
  return for_each_row(rows, rotary.width, rows * rotary.heads * rotary.width, options,
                      [&](int64_t row, float* buffer) { rotate_row(rotary, row, options.dtype, buffer); });
}

bool mix_rows(const Mixture& mixture, const Options& options) {
  return for_each_row(mixture.tokens, mixture.width, mixture.tokens * mixture.chosen * mixture.width, options,
                      [&](int64_t token, float* buffer) { mix_row(mixture, token, options, buffer); });
}

bool map(const Map& map, const Options& options) {
  const int64_t* shape = map.out->shape;
  const int64_t rows = shape[1] * shape[2], values = shape[0] * rows * shape[3];
  const auto map_row = row_mapper(map);
  for_each(shape[0] * shape[1], values, 16 * INPUTS_PER_THREAD, options, [&](int64_t index, int) {
    for (int64_t row = 0; row < shape[2]; row++) map_row(map, index / shape[1], index % shape[1], row);
  });
  return true;
}

bool reduce_rows(const Reduction& reduction, const Options& options) {
  const int64_t* shape = reduction.x.shape;
  const int64_t values = shape[0] * shape[1] * shape[2] * shape[3];
  for_each(shape[0] * shape[1], values, 16 * INPUTS_PER_THREAD, options, [&](int64_t index, int) {
    for (int64_t row = 0; row < shape[2]; row++) reduce_row(reduction, index / shape[1], index % shape[1], row);
  });
  return true;
}

bool convolve(const Convolution& convolution, const Options& options) {
  const int64_t* shape = convolution.x.shape;
  const int64_t blocks = ceil_div(shape[3], CHANNEL_BLOCK), taps = convolution.weight.shape[3];
  const auto kernel = taps == 4 ? convolve_block<4> : taps == 3 ? convolve_block<3> : convolve_block<0>;
  for_each(shape[1] * blocks, shape[1] * shape[2] * shape[3], INPUTS_PER_THREAD, options,
           [&](int64_t index, int) { kernel(convolution, index / blocks, index % blocks * CHANNEL_BLOCK); });
  return true;
}

bool recur(const Recurrence& recurrence, const Options& options) {
  const int64_t* shape = recurrence.next_state.shape;
  const int64_t floats = recurrence_floats(recurrence), heads = shape[0] * shape[1];
  float* const buffers = reinterpret_cast<float*>(scratch(options.threads * floats * sizeof(float)));
  if (!buffers) return false;
  const auto kernel = !recurrence.is_delta_rule     ? run_state_space
                      : shape[3] % (4 * LANES) == 0 ? run_delta_rule<4>
                                                    : run_delta_rule<16 / LANES>;
  for_each(heads, heads * shape[2] * shape[3] * recurrence.out.shape[1], WEIGHTS_PER_THREAD, options,
           [&](int64_t head, int thread) {
             kernel(recurrence, head / shape[1], head % shape[1], buffers + thread * floats);
           });
  return true;
}

constexpr Kernels KERNELS = {multiply, decode, lookup,      attention, normalize, rotate,
                             mix_rows, map,    reduce_rows, convolve,  recur};

}  // namespace
}  // namespace qx
