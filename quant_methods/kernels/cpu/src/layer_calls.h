// The Python functions on 16-bit activations alone. Each gives None for tensors that it cannot take, and torch then
// does the work. _native.pyi has the signatures.
#pragma once
#include "calls.h"

namespace qx {
namespace {

// An axis of one entry is repeated.
Heads heads_of(const Tensor& tensor) {
  const auto stride = [&](int axis) { return tensor.shape[axis] > 1 ? tensor.strides[axis] * tensor.size() : 0; };
  return {tensor.data, stride(0), stride(1), stride(tensor.ndim - 2)};
}

PyObject* attention(Call call) {
  const Tensor query = contiguous(call[0], 1), key = contiguous(call[1], 1), value = contiguous(call[2], 1),
               mask = contiguous(call[3], 1);
  if (!query.is_half() || key.dtype != query.dtype || value.dtype != query.dtype || query.ndim != 4 || key.ndim != 4)
    Py_RETURN_NONE;
  const int64_t batches = query.shape[0], heads = query.shape[1], queries = query.shape[2], width = query.shape[3];
  const int64_t key_heads = key.shape[1], keys = key.shape[2];
  const auto like_keys = {batches, key_heads, keys, width};
  if (!key.has_shape(like_keys) || !value.has_shape(like_keys) || width % 16 || !key_heads || heads % key_heads)
    Py_RETURN_NONE;
  if (call[3] != Py_None) {
    if ((mask.dtype != BOOL && mask.dtype != query.dtype) || mask.ndim != 4) Py_RETURN_NONE;
    if (!mask.has_shape({mask.shape[0] == 1 ? 1 : batches, mask.shape[1] == 1 ? 1 : heads, queries, keys}))
      Py_RETURN_NONE;
  }
  const Tensor sinks = contiguous(call[7]);
  if (call[7] != Py_None && (sinks.dtype != FLOAT32 || !sinks.has_shape({heads}))) Py_RETURN_NONE;
  Tensor out = query.empty({batches, queries, heads, width});
  const Attention work{heads_of(query), heads_of(key),
                       heads_of(value), mask.ndim ? heads_of(mask) : Heads{},
                       out.data,        batches,
                       heads,           key_heads,
                       queries,         keys,
                       width,           call[4] == Py_True,
                       real(call[5]),   mask.dtype != BOOL,
                       real(call[6]),   reinterpret_cast<const float*>(sinks.data)};
  call.run({query.dtype},
           [&](const Kernels& kernels, const Options& options) { return kernels.attention(work, options); });
  return out.release();
}

PyObject* normalize(Call call) {
  const Tensor x = contiguous(call[0]), weight = contiguous(call[1]);
  if (!x.is_half() || !weight.is_float() || x.width() < 1 || !weight.has_shape({x.width()})) Py_RETURN_NONE;
  Tensor out = x.empty_rows(x.width());
  const Norm work{x.data, weight.data, out.data, x.count() / x.width(), x.width(), real(call[2]), real(call[3])};
  call.run({x.dtype, weight.dtype},
           [&](const Kernels& kernels, const Options& options) { return kernels.normalize(work, options); });
  return out.release();
}

PyObject* rotate(Call call) {
  const Tensor x = contiguous(call[0], 1), cosines = contiguous(call[1], 1), sines = contiguous(call[2], 1);
  if (!x.is_half() || x.ndim != 4 || x.width() % 2) Py_RETURN_NONE;
  const int64_t batches = x.shape[0], heads = x.shape[1], positions = x.shape[2], width = x.shape[3];
  for (const Tensor* table : {&cosines, &sines})
    if (table->dtype != x.dtype ||
        !(table->has_shape({batches, positions, width}) || table->has_shape({1, positions, width})))
      Py_RETURN_NONE;
  Tensor out = x.empty_rows(width);
  const Rotary work{heads_of(x), heads_of(cosines), heads_of(sines), out.data, batches, heads, positions, width};
  call.run({x.dtype}, [&](const Kernels& kernels, const Options& options) { return kernels.rotate(work, options); });
  return out.release();
}

PyObject* convolve(Call call) {
  const Tensor x = contiguous(call[0], 1), weight = contiguous(call[1]), bias = contiguous(call[2]), state(call[3]);
  if (!x.is_half() || x.ndim != 3 || !weight.is_float() || weight.ndim != 2) Py_RETURN_NONE;
  const int64_t batches = x.shape[0], channels = x.shape[2], taps = weight.shape[1];
  if (weight.shape[0] != channels || taps < 2 || taps > MOST_TAPS) Py_RETURN_NONE;
  if (call[2] != Py_None && !(bias.is_float() && bias.has_shape({channels}))) Py_RETURN_NONE;
  if (call[3] != Py_None && !(state.is_float() && state.has_shape({batches, channels, taps}) && state.is_contiguous(2)))
    Py_RETURN_NONE;
  Tensor out = x.empty_rows(channels);
  const View views[] = {view_of(out), view_of(x), view_of(weight), view_of(bias), view_of(state)};
  const Convolution work{views[0], views[1], views[2], views[3], views[4], call[4] == Py_True};
  call.run({}, [&](const Kernels& kernels, const Options& options) { return kernels.convolve(work, options); });
  return out.release();
}

// The caller has checked the shapes, so this raises.
PyObject* recur(Call call) {
  const Tensor state = contiguous(call[0]), query = contiguous(call[1], 1), key = contiguous(call[2], 1),
               value = contiguous(call[3], 1), decay(call[4]), rate(call[5]);
  const bool is_delta_rule = call[6] == Py_True;
  require(state.dtype == FLOAT32 && state.ndim == 4 && key.ndim == 4, "the state is not four axes of float32");
  const int64_t batches = state.shape[0], heads = state.shape[1], rows = state.shape[2], width = state.shape[3];
  const int64_t positions = key.shape[1], key_heads = key.shape[2];
  const auto like_keys = {batches, positions, key_heads, is_delta_rule ? rows : width};
  bool fits = key.has_shape(like_keys) && query.has_shape(like_keys) && key_heads > 0 && heads % key_heads == 0;
  fits = fits && value.has_shape({batches, positions, heads, is_delta_rule ? width : rows});
  fits = fits && decay.has_shape({batches, positions, heads, 1}) && rate.has_shape({batches, positions, heads, 1});
  for (const Tensor* tensor : {&query, &key, &value, &decay, &rate}) fits = fits && tensor->is_float();
  require(fits && positions > 0 && width % 16 == 0 && rows % 4 == 0, "the inputs do not fit the state");
  const Tensor out = value.empty_rows(value.width()), next_state = state.empty_rows(width);
  const View views[] = {view_of(out), view_of(next_state), view_of(state), view_of(query),
                        view_of(key), view_of(value),      view_of(decay), view_of(rate)};
  const Recurrence work{views[0], views[1], views[2], views[3], views[4], views[5], views[6], views[7], is_delta_rule};
  call.run({}, [&](const Kernels& kernels, const Options& options) { return kernels.recur(work, options); });
  return PyTuple_Pack(2, out.object, next_state.object);
}

}  // namespace
}  // namespace qx
