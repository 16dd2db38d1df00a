// The Python functions on packed weights. Each checks its tensors and raises ValueError. _native.pyi has the
// signatures.
#pragma once
#include "calls.h"
#include "plan.h"

namespace qx {
namespace {

PyObject* linear(Call call) {
  const Packed weight(call[0], call[1]);
  const Tensor x = contiguous(call[2]), bias = contiguous(call[3]);
  const int64_t inputs = weight.inputs(), outputs = weight.outputs();
  require(x.is_float() && x.width() == inputs, "the input does not fit the weight");
  require(call[3] == Py_None || (bias.is_float() && bias.has_shape({outputs})), "the bias does not fit the weight");
  Tensor out = x.empty_rows(outputs);
  std::vector<Product> products;
  weight.add_to(products, {{}, x.data, inputs, x.count() / inputs, out.data, outputs, bias.data});
  call.run({x.dtype, bias.dtype, call[4] == Py_True}, [&](const Kernels& kernels, const Options& options) {
    return kernels.multiply(products.data(), products.size(), options);
  });
  return out.release();
}

// down(activation(gate(x)) * up(x)), for runs of rows that each have their own weights.
struct FeedForward {
  int64_t inputs, inner, outputs, size;
  int activation;
  std::unique_ptr<uint8_t[]> middle;  // [rows, 2 * inner]: gates, then ups
  std::vector<Product> rising, falling;

  // `weights` is a plan and its bytes for gate, up and down, or for gate and up together and then for down.
  static Packed down_of(PyObject* weights) {
    const Py_ssize_t count = checked(PyTuple_Size(weights));
    return {item(weights, count - 2), item(weights, count - 1)};
  }
  FeedForward(const Tensor& x, int64_t rows, const Packed& down, PyObject* activation_index)
      : inputs(x.width()),
        inner(down.inputs()),
        outputs(down.outputs()),
        size(x.size()),
        activation(integer(activation_index)),
        middle(new uint8_t[rows * 2 * inner * size]) {
    require(x.is_float() && inputs > 0, "the input is not rows of floats on the CPU");
  }

  void add(PyObject* weights, int64_t first, int64_t rows, const uint8_t* x, uint8_t* out) {
    const Packed down = down_of(weights);
    uint8_t* const gates = middle.get() + first * 2 * inner * size;
    const int64_t pieces = PyTuple_Size(weights) / 2 - 1;
    bool fits = pieces > 0 && down.inputs() == inner && down.outputs() == outputs;
    for (int index = 0; fits && index < pieces; index++) {
      const Packed piece(item(weights, 2 * index), item(weights, 2 * index + 1));
      fits = piece.inputs() == inputs && piece.outputs() * pieces == 2 * inner;
      piece.add_to(rising,
                   {{}, x + first * inputs * size, inputs, rows, gates + index * piece.outputs() * size, 2 * inner});
    }
    require(fits, "the gate, up and down weights do not fit the input, each other or the first expert's");
    down.add_to(
        falling,
        {{}, gates + inner * size, 2 * inner, rows, out + first * outputs * size, outputs, nullptr, gates, activation});
  }

  bool run(const Kernels& kernels, const Options& options) const {
    return kernels.multiply(rising.data(), rising.size(), options) &&
           kernels.multiply(falling.data(), falling.size(), options);
  }
};

PyObject* feed_forward(Call call) {
  const Tensor x = contiguous(call[0]);
  const int64_t rows = x.count() / std::max<int64_t>(1, x.width());
  FeedForward work(x, rows, FeedForward::down_of(call[1]), call[2]);
  Tensor out = x.empty_rows(work.outputs);
  work.add(call[1], 0, rows, x.data, out.data);
  call.run({x.dtype, 0, call[3] == Py_True},
           [&](const Kernels& kernels, const Options& options) { return work.run(kernels, options); });
  return out.release();
}

// Rows are sorted by expert, so that each expert's weights are read once.
PyObject* experts(Call call) {
  const Tensor x = contiguous(call[0]), ids = contiguous(call[1]), shares = contiguous(call[2]);
  const int64_t count = integer(call[3]), chosen = ids.width();
  const bool routed = x.ndim == 2 && ids.has_shape({x.shape[0], chosen}) && shares.has_shape({x.shape[0], chosen});
  require(routed && ids.dtype == INT64 && shares.is_float(), "the tokens, their experts and their shares disagree");
  std::vector<int64_t> expert_of(ids.count()), slots, row_of(ids.count(), -1);
  std::copy_n(ids.data, ids.count() * sizeof(int64_t), reinterpret_cast<uint8_t*>(expert_of.data()));
  for (size_t slot = 0; slot < expert_of.size(); slot++)
    if (expert_of[slot] >= 0 && expert_of[slot] < count) slots.push_back(slot);
  std::stable_sort(slots.begin(), slots.end(), [&](int64_t a, int64_t b) { return expert_of[a] < expert_of[b]; });

  std::vector<Owned> held;
  const auto weights_of = [&](long long expert) {
    return held.emplace_back(checked(PyObject_CallFunction(call[4], "L", expert))).get();
  };
  const int64_t rows = slots.size(), row_bytes = x.width() * x.size();
  FeedForward work(x, rows, FeedForward::down_of(weights_of(0)), call[5]);
  const std::unique_ptr<uint8_t[]> sorted(new uint8_t[rows * row_bytes]),
      results(new uint8_t[rows * work.outputs * x.size()]);
  for (int64_t first = 0, row = 0; first < rows; first = row) {
    for (; row < rows && expert_of[slots[row]] == expert_of[slots[first]]; row++) {
      std::copy_n(x.data + slots[row] / chosen * row_bytes, row_bytes, sorted.get() + row * row_bytes);
      row_of[slots[row]] = row;
    }
    work.add(weights_of(expert_of[slots[first]]), first, row - first, sorted.get(), results.get());
  }
  Tensor out = x.empty_rows(work.outputs);
  const Mixture mixture{results.get(), row_of.data(), shares.data, out.data, x.shape[0], chosen, work.outputs};
  call.run({x.dtype, shares.dtype, call[6] == Py_True}, [&](const Kernels& kernels, const Options& options) {
    return work.run(kernels, options) && kernels.mix_rows(mixture, options);
  });
  return out.release();
}

PyObject* decode(Call call) {
  const Weight weight = Packed(call[0], call[1]).first_part();
  const int64_t first = integer(call[2]), rows = integer(call[3]);
  const Tensor out(call[4]);
  require(first >= 0 && first % 32 == 0 && rows > 0 && first + rows <= weight.part->rows, "no such rows");
  require(out.is_float() && out.has_shape({weight.part->columns, (rows + 31) / 32 * 32}) && out.is_contiguous(2),
          "the output does not fit the rows");
  call.run({out.dtype}, [&](const Kernels& kernels, const Options& options) {
    return kernels.decode(weight, first, rows, out.data, options);
  });
  Py_RETURN_NONE;
}

PyObject* lookup(Call call) {
  const Weight weight = Packed(call[0], call[1]).first_part();
  const Tensor given = contiguous(call[2]), out(call[3]);
  const bool fits =
      out.is_float() && out.count() == given.count() * weight.part->in_features && out.is_contiguous(out.ndim);
  require(given.dtype == INT64 && fits, "the output does not fit the ids");
  std::vector<int64_t> ids(given.count());
  std::copy_n(given.data, ids.size() * sizeof(int64_t), reinterpret_cast<uint8_t*>(ids.data()));
  for (const long long id : ids)
    if (id < 0 || id >= weight.part->out_features)
      return PyErr_Format(PyExc_IndexError, "an embedding of %d rows got the id %lld", weight.part->out_features, id);
  call.run({out.dtype}, [&](const Kernels& kernels, const Options& options) {
    return kernels.lookup(weight, ids.data(), ids.size(), out.data, options);
  });
  Py_RETURN_NONE;
}

}  // namespace
}  // namespace qx
