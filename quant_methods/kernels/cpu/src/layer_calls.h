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
    if (mask.dtype != BOOL || mask.ndim != 4) Py_RETURN_NONE;
    if (!mask.has_shape({mask.shape[0] == 1 ? 1 : batches, mask.shape[1] == 1 ? 1 : heads, queries, keys}))
      Py_RETURN_NONE;
  }
  Tensor out = query.empty({batches, queries, heads, width});
  const Attention work{heads_of(query), heads_of(key), heads_of(value), mask.ndim ? heads_of(mask) : Heads{},
                       out.data,        batches,       heads,           key_heads,
                       queries,         keys,          width,           call[4] == Py_True,
                       real(call[5])};
  call.run({query.dtype},
           [&](const Kernels& kernels, const Options& options) { return kernels.attention(work, options); });
  return out.release();
}

PyObject* normalize(Call call) {
  const Tensor x = contiguous(call[0]), weight = contiguous(call[1]);
  if (!x.is_half() || weight.dtype != x.dtype || x.width() < 1 || !weight.has_shape({x.width()})) Py_RETURN_NONE;
  Tensor out = x.empty_rows(x.width());
  const Norm work{x.data, weight.data, out.data, x.count() / x.width(), x.width(), real(call[2])};
  call.run({x.dtype}, [&](const Kernels& kernels, const Options& options) { return kernels.normalize(work, options); });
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

}  // namespace
}  // namespace qx
