// Python's objects as C++ values. Tensors are read through DLPack's C exchange API, so the module needs no torch.
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "interface.h"

namespace qx {
namespace {

struct PythonError {};  // the interpreter holds the exception
struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

template <class T> T checked(T value) {
  if (PyErr_Occurred()) throw PythonError();
  return value;
}
int64_t integer(PyObject* object) { return checked(PyLong_AsLongLong(object)); }
float real(PyObject* object) { return checked(PyFloat_AsDouble(object)); }
PyObject* item(PyObject* tuple, Py_ssize_t index) { return checked(PyTuple_GetItem(tuple, index)); }

void require(bool condition, const char* problem) {
  if (condition) return;
  PyErr_SetString(PyExc_ValueError, problem);
  throw PythonError();
}

// DLPack 1.3's DLTensor and DLPackExchangeAPI.
struct Description {
  uint8_t* data;
  int32_t device_type, device_id, ndim;
  uint8_t code, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};
struct Exchange {
  uint32_t major, minor;
  void* unused[4];
  int (*describe)(void* tensor, Description* out);
};

struct {
  PyTypeObject* type;
  const Exchange* exchange;
  PyObject *contiguous, *new_empty;
} tensors;

void import_tensors() {
  const Owned torch(checked(PyImport_ImportModule("torch")));
  PyObject* const type = checked(PyObject_GetAttrString(torch.get(), "Tensor"));
  const Owned capsule(checked(PyObject_GetAttrString(type, "__dlpack_c_exchange_api__")));
  const auto* exchange = static_cast<Exchange*>(checked(PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api")));
  require(exchange->major == 1 && exchange->describe, "another version of DLPack");
  tensors = {reinterpret_cast<PyTypeObject*>(type), exchange, PyUnicode_InternFromString("contiguous"),
             PyUnicode_InternFromString("new_empty")};
}

// A tensor's memory. Anything but a tensor in the CPU's memory has the dtype UNUSABLE and no axes.
struct Tensor : Description {
  PyObject* object;
  Owned owned;
  int dtype = UNUSABLE;

  explicit Tensor(Owned made) : Tensor(made.get()) { owned = std::move(made); }
  explicit Tensor(PyObject* given) : Description(), object(given) {
    const bool described = PyObject_TypeCheck(given, tensors.type) && !tensors.exchange->describe(given, this);
    if (!described || device_type != 1 || (!data && count())) {
      PyErr_Clear();
      static_cast<Description&>(*this) = {};
      return;
    }
    data += byte_offset;
    constexpr int known[][3] = {{2, 32, FLOAT32}, {4, 16, BFLOAT16}, {2, 16, FLOAT16},
                                {1, 8, UINT8},    {0, 64, INT64},    {6, 8, BOOL}};
    for (const auto& entry : known)
      if (code == entry[0] && bits == entry[1]) dtype = entry[2];
  }

  bool is_float() const { return dtype <= FLOAT16; }
  bool is_half() const { return dtype == BFLOAT16 || dtype == FLOAT16; }
  int64_t size() const { return bits / 8; }
  int64_t width() const { return ndim ? shape[ndim - 1] : -1; }
  bool has_shape(std::initializer_list<int64_t> wanted) const {
    return std::equal(shape, shape + ndim, wanted.begin(), wanted.end());
  }
  int64_t count() const {
    int64_t product = 1;
    for (int axis = 0; axis < ndim; axis++) product *= shape[axis];
    return product;
  }
  // Whether the last `axes` axes have no gaps.
  bool is_contiguous(int axes) const {
    int64_t stride = 1;
    for (int axis = ndim - 1; axis >= std::max(0, ndim - axes); stride *= shape[axis--])
      if (shape[axis] > 1 && strides[axis] != stride) return !count();
    return true;
  }

  // A new tensor of this dtype.
  Tensor empty(const std::vector<int64_t>& sizes) const {
    const Owned tuple(checked(PyTuple_New(sizes.size())));
    for (size_t axis = 0; axis < sizes.size(); axis++)
      PyTuple_SetItem(tuple.get(), axis, checked(PyLong_FromLongLong(sizes[axis])));
    Tensor made(Owned(checked(PyObject_CallMethodObjArgs(object, tensors.new_empty, tuple.get(), nullptr))));
    require(made.dtype == dtype, "a torch mode changed the kind of a kernel's output");
    return made;
  }
  // A new tensor with as many rows, of another width.
  Tensor empty_rows(int64_t new_width) const {
    std::vector<int64_t> sizes(shape, shape + ndim);
    sizes.back() = new_width;
    return empty(sizes);
  }
  PyObject* release() { return owned.release(); }
};

// With axes of one entry in front, to make four. A tensor that is absent has no data.
View view_of(const Tensor& tensor) {
  View view{tensor.data, tensor.dtype, {1, 1, 1, 1}, {}};
  for (int axis = std::max(0, tensor.ndim - 4); axis < tensor.ndim; axis++) {
    view.shape[axis + 4 - tensor.ndim] = tensor.shape[axis];
    view.strides[axis + 4 - tensor.ndim] = tensor.strides[axis] * tensor.size();
  }
  return view;
}

Tensor contiguous(PyObject* object, int axes = INT32_MAX) {
  if (Tensor tensor(object); tensor.is_contiguous(axes)) return tensor;
  return Tensor(Owned(checked(PyObject_CallMethodObjArgs(object, tensors.contiguous, nullptr))));
}

}  // namespace
}  // namespace qx
