// Runs bound programs, one after another, in a single parallel region. replay/steps.py says what each kind of step
// takes.
#pragma once
#include <numeric>
#include <stdexcept>

#include "calls.h"
#include "program.h"
#include "team.h"

namespace qx {
namespace {

int64_t bytes_of(int dtype) { return dtype == INT64 ? 8 : dtype == FLOAT32 ? 4 : dtype <= FLOAT16 ? 2 : 1; }

int64_t read_integer(const uint8_t* from) {
  int64_t value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

Heads heads_of(const View& view) {
  const auto stride = [&](int axis) { return view.shape[axis] > 1 ? view.strides[axis] : 0; };
  return {view.data, stride(0), stride(1), stride(2)};
}

// Calls use(i, j, k) for each row.
template <class Use> void for_rows(const View& view, Use use) {
  for (int64_t i = 0; i < view.shape[0]; i++)
    for (int64_t j = 0; j < view.shape[1]; j++)
      for (int64_t k = 0; k < view.shape[2]; k++) use(i, j, k);
}

// Starts to read what a thread's share of a step's products will begin with.
template <class Stop> void prefetch_share(const Step& step, int thread, int threads, Stop stop) {
  constexpr int64_t MOST_BYTES = 1 << 18, PIECE = 1024;  // half of the smallest level-2 cache
  int64_t row = 0, bytes = 0;
  for (const Packed& weight : step.weights) row += weight.outputs();
  row = row * thread / threads;
  for (const Packed& weight : step.weights)
    for (const Part& part : weight.plan.parts) {
      const int64_t rows_a_strip = part.codec == DENSE ? 1 : 16;
      for (; row < part.rows && bytes < MOST_BYTES; row += rows_a_strip)
        for (const Section* section : {&part.scales, &part.subscales, &part.subminimums, &part.codes, &part.values})
          for (int64_t at = 0; at < section->stride; at += 64, bytes += 64) {
            if (at % PIECE == 0 && stop()) return;
            __builtin_prefetch(Weight{&part, weight.data}.at(*section, row / rows_a_strip) + at, 0, 2);
          }
      if (bytes >= MOST_BYTES) return;
      row -= part.rows;
    }
}

class Interpreter {
  const Kernels& kernels;
  const Options& common;
  std::vector<Product> products;
  std::vector<int64_t> order;
  std::vector<uint8_t> sorted;

  Options options(int dtype, int other_dtype = 0, bool exact = false) const {
    return {dtype, other_dtype, exact, common.threads, common.team};
  }

  static void expect(bool condition, const char* problem) {
    if (!condition) throw std::out_of_range(problem);
  }

  bool multiply(const Step& step) {
    products.clear();
    for (size_t index = 0; index < step.weights.size(); index++) {
      const View *views = &step.views[4 * index], &out = views[0], &x = views[1], &bias = views[2], &gates = views[3];
      step.weights[index].add_to(products, {{},
                                            x.data,
                                            x.strides[2] / bytes_of(x.dtype),
                                            x.shape[2],
                                            out.data,
                                            out.strides[2] / bytes_of(out.dtype),
                                            bias.data,
                                            gates.data,
                                            int(step.numbers[1 + 2 * index]),
                                            float(step.numbers[2 + 2 * index]),
                                            out.dtype,
                                            bias.dtype});
    }
    return kernels.multiply(products.data(), products.size(), options(step.views[1].dtype, 0, step.numbers[0]));
  }

  // The rows of an expert that has several are brought together, so that its weights are read once.
  bool multiply_routed(const Step& step) {
    const View &out = step.views[0], &x = step.views[1], &ids = step.views[2];
    const int64_t pieces = step.numbers[2], experts = step.weights.size() / pieces, slots = out.shape[2];
    const int64_t size = bytes_of(x.dtype), in_bytes = x.shape[3] * size, out_bytes = out.shape[3] * size;
    const int activation = step.numbers[1];
    const auto expert_of = [&](int64_t slot) { return read_integer(ids.at(0, 0, 0, slot)); };
    const auto input_of = [&](int64_t slot) { return x.at(0, 0, slot / (slots / x.shape[2])); };
    order.resize(slots);
    std::iota(order.begin(), order.end(), 0);
    std::sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return expert_of(a) < expert_of(b); });
    sorted.resize(std::max<size_t>(sorted.size(), slots * (in_bytes + out_bytes)));
    uint8_t *const inputs = sorted.data(), *const outputs = inputs + slots * in_bytes;
    products.clear();
    for (int64_t first = 0, end = 0; first < slots; first = end) {
      const int64_t expert = expert_of(order[first]);
      while (end < slots && expert_of(order[end]) == expert) end++;
      if (expert < 0 || expert >= experts) {  // as in a call of all the experts, it is skipped
        std::memset(outputs + first * out_bytes, 0, (end - first) * out_bytes);
        continue;
      }
      const uint8_t* from = end - first > 1 ? inputs + first * in_bytes : input_of(order[first]);
      for (int64_t row = first; row < end && end - first > 1; row++)
        std::memcpy(inputs + row * in_bytes, input_of(order[row]), in_bytes);
      const uint8_t* const gates = activation < 0 ? nullptr : from;
      if (gates) from += in_bytes / 2;
      uint8_t* to = outputs + first * out_bytes;
      for (int64_t piece = 0; piece < pieces; piece++) {
        const Packed& weight = step.weights[expert * pieces + piece];
        weight.add_to(products, {{}, from, x.shape[3], end - first, to, out.shape[3], nullptr, gates, activation});
        to += weight.outputs() * size;
      }
    }
    if (!kernels.multiply(products.data(), products.size(), options(x.dtype, 0, step.numbers[0]))) return false;
    for (int64_t row = 0; row < slots; row++)
      std::memcpy(out.at(0, 0, order[row]), outputs + row * out_bytes, out_bytes);
    return true;
  }

  bool mix(const View& out, const View& rows, const View& shares) {
    order.resize(rows.shape[2]);
    std::iota(order.begin(), order.end(), 0);
    const Mixture mixture{rows.data, order.data(), shares.data, out.data, out.shape[2], shares.shape[3], out.shape[3]};
    return kernels.mix_rows(mixture, options(out.dtype, shares.dtype));
  }

  static bool append(const View& cache, const View& x) {
    for_rows(x, [&](int64_t batch, int64_t head, int64_t position) {
      std::memcpy(cache.at(batch, head, cache.shape[2] - x.shape[2] + position), x.at(batch, head, position),
                  x.shape[3] * bytes_of(x.dtype));
    });
    return true;
  }

  bool attend(const Step& step) {
    const View *views = step.views.data(), &query = views[1], &key = views[2], &value = views[3], &mask = views[4];
    const int64_t keys = key.shape[2];
    expect(value.shape[2] == keys && (!mask.data || mask.shape[3] == keys), "the mask does not fit the cache");
    const Attention work{heads_of(query),        heads_of(key),
                         heads_of(value),        heads_of(mask),
                         views[0].data,          query.shape[0],
                         query.shape[1],         key.shape[1],
                         query.shape[2],         keys,
                         query.shape[3],         false,
                         float(step.numbers[0]), mask.dtype != BOOL,
                         float(step.numbers[1]), reinterpret_cast<const float*>(views[5].data)};
    return kernels.attention(work, options(query.dtype));
  }

  // By the algorithms that torch uses, so that equal scores choose the same experts.
  static bool take_top(const View& out, const View& x, bool sorts) {
    using Entry = std::pair<float, int64_t>;
    const auto is_before = [](const Entry& a, const Entry& b) {
      return (a.first != a.first && b.first == b.first) || a.first > b.first;
    };
    const int64_t count = out.shape[3];
    std::vector<Entry> entries(x.shape[3]);
    for_rows(x, [&](int64_t i, int64_t j, int64_t k) {
      for (int64_t l = 0; l < x.shape[3]; l++) entries[l] = {*reinterpret_cast<float*>(x.at(i, j, k, l)), l};
      if (count * 64 <= x.shape[3]) {
        std::partial_sort(entries.begin(), entries.begin() + count, entries.end(), is_before);
      } else {
        std::nth_element(entries.begin(), entries.begin() + count - 1, entries.end(), is_before);
        if (sorts) std::sort(entries.begin(), entries.begin() + count - 1, is_before);
      }
      for (int64_t l = 0; l < count; l++) std::memcpy(out.at(i, j, k, l), &entries[l].second, sizeof(int64_t));
    });
    return true;
  }

  // Between each value of `plain` and the one of `indexed` that lies its index times `stride` further on.
  static bool move_indexed(const Step& step, const View& plain, const View& indexed, bool gathers) {
    const View& indices = step.views[2];
    const int64_t stride = step.numbers[0], limit = step.numbers[1], size = bytes_of(plain.dtype);
    for_rows(indices, [&](int64_t i, int64_t j, int64_t k) {
      for (int64_t l = 0; l < indices.shape[3]; l++) {
        const int64_t index = read_integer(indices.at(i, j, k, l));
        expect(index >= -limit && index < limit, "an index is out of range");
        uint8_t *const near = plain.at(i, j, k, l), *const far = indexed.at(i, j, k, l) +
                                                                 (index < 0 ? index + limit : index) * stride;
        std::memcpy(gathers ? near : far, gathers ? far : near, size);
      }
    });
    return true;
  }

  bool run(const Step& step) {
    const View* v = step.views.data();
    const double* n = step.numbers.data();
    switch (step.kind) {
      case Kind::MAP: return kernels.map({Function(n[0]), v, v + 1, int(step.views.size()) - 1}, common);
      case Kind::REDUCE: return kernels.reduce_rows({v[0], v[1], n[0] != 0, float(n[1])}, common);
      case Kind::PRODUCTS: return multiply(step);
      case Kind::ROUTED: return multiply_routed(step);
      case Kind::MIX: return mix(v[0], v[1], v[2]);
      case Kind::NORM:
        return kernels.normalize(
            {v[1].data, v[2].data, v[0].data, v[1].shape[2], v[1].shape[3], float(n[0]), float(n[1])},
            options(v[0].dtype, v[2].dtype));
      case Kind::ROTATE:
        return kernels.rotate({heads_of(v[1]), heads_of(v[2]), heads_of(v[3]), v[0].data, v[1].shape[0], v[1].shape[1],
                               v[1].shape[2], v[1].shape[3]},
                              options(v[0].dtype));
      case Kind::APPEND: return append(v[0], v[1]);
      case Kind::ATTEND: return attend(step);
      case Kind::CONVOLVE: return kernels.convolve({v[0], v[2], v[3], v[4], v[1], n[0] != 0}, common);
      case Kind::RECUR: return kernels.recur({v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7], n[0] != 0}, common);
      case Kind::TOP: return take_top(v[0], v[1], n[0] != 0);
      case Kind::GATHER: return move_indexed(step, v[0], v[1], true);
      case Kind::SCATTER: return move_indexed(step, v[1], v[0], false);
      case Kind::COUNT: *reinterpret_cast<int64_t*>(v[0].data) += int64_t(n[0]); return true;
    }
    return true;
  }

 public:
  Interpreter(const Kernels& kernels, const Options& common) : kernels(kernels), common(common) {}

  void run(const std::vector<Step*>& steps, std::atomic<const Step*>& next_products) {
    const auto is_products = [](const Step* step) {
      return step->kind == Kind::PRODUCTS || step->kind == Kind::ROUTED;
    };
    for (auto step = steps.begin(); step != steps.end(); step++) {
      if (is_products(*step)) {
        const auto next = std::find_if(step + 1, steps.end(), is_products);
        next_products = next != steps.end() && (*next)->kind == Kind::PRODUCTS ? *next : nullptr;
      }
      resolve(**step);
      if (!run(**step)) throw std::bad_alloc();
    }
  }
};

PyObject* run_programs(Call call) {
  std::vector<Step*> steps;
  for (Py_ssize_t index = 0; index < checked(PyList_Size(call[0])); index++)
    for (Step& step : program_of(PyList_GetItem(call[0], index)).steps) steps.push_back(&step);
  std::exception_ptr failure;
  call.run({}, [&](const Kernels& kernels, Options options) {
    SpinningTeam team;
    std::atomic<const Step*> next_products{};
    options.team = &team;
    const auto lead = [&] {
      try {
        Interpreter(kernels, options).run(steps, next_products);
      } catch (...) {
        failure = std::current_exception();
      }
    };
    team.run(options.threads, lead, [&](int thread, auto is_called) {
      if (const Step* step = next_products) prefetch_share(*step, thread, options.threads, is_called);
    });
    return true;
  });
  try {
    if (failure) std::rethrow_exception(failure);
  } catch (const std::out_of_range& error) {
    return PyErr_Format(PyExc_IndexError, "%s", error.what());
  }
  Py_RETURN_NONE;
}

}  // namespace
}  // namespace qx
