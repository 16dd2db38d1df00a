// Notices, in microseconds, that some dictionary, list or tensor is no longer as it was.
#pragma once
#include "python.h"

namespace qx {
namespace {

// It owns nothing, so that Python's collector sees every reference. The caller keeps the objects and their items.
class Watch {
  enum Kind { DICTIONARY, LIST, TENSOR };
  struct Object {
    PyObject* object;
    Kind kind;
    intptr_t state;  // its length, or a tensor's address
    size_t end;      // of its items
  };
  struct Item {
    Py_ssize_t position;
    PyObject* value;
  };
  std::vector<Object> objects;
  std::vector<Item> items;

  static intptr_t state_of(PyObject* object, Kind kind) {
    if (kind == TENSOR) return reinterpret_cast<intptr_t>(Tensor(object).data);
    return kind == LIST ? PyList_Size(object) : PyDict_Size(object);
  }

  static PyObject* value_at(const Object& holder, Py_ssize_t position) {
    if (holder.kind == LIST) return PyList_GetItem(holder.object, position);
    PyObject* value = nullptr;
    PyDict_Next(holder.object, &position, nullptr, &value);
    return value;
  }

 public:
  // The values of a dictionary's `ignored` keys are not looked at.
  void add(PyObject* object, PyObject* ignored) {
    const Kind kind = PyDict_Check(object) ? DICTIONARY : PyList_Check(object) ? LIST : TENSOR;
    if (kind == LIST)
      for (Py_ssize_t index = 0; index < PyList_Size(object); index++)
        items.push_back({index, PyList_GetItem(object, index)});
    PyObject *key, *value;
    for (Py_ssize_t at = 0, next = 0; kind == DICTIONARY && PyDict_Next(object, &next, &key, &value); at = next)
      if (!checked(PySet_Contains(ignored, key))) items.push_back({at, value});
    objects.push_back({object, kind, state_of(object, kind), items.size()});
  }

  bool is_unchanged() const {
    size_t next = 0;
    for (size_t index = 0; index < objects.size(); index++) {
      if (index + 8 < objects.size()) __builtin_prefetch(objects[index + 8].object);
      const Object& holder = objects[index];
      if (state_of(holder.object, holder.kind) != holder.state) return false;
      for (; next < holder.end; next++)
        if (value_at(holder, items[next].position) != items[next].value) return false;
    }
    return true;
  }
};

const Watch& watch_of(PyObject* capsule) {
  return *static_cast<Watch*>(checked(PyCapsule_GetPointer(capsule, "qx.watch")));
}

PyObject* make_watch(PyObject* const* arguments) {
  auto watch = std::make_unique<Watch>();
  for (Py_ssize_t index = 0; index < checked(PyTuple_Size(arguments[0])); index++)
    watch->add(item(arguments[0], index), arguments[1]);
  return PyCapsule_New(watch.release(), "qx.watch", [](PyObject* capsule) { delete &watch_of(capsule); });
}

PyObject* is_unchanged(PyObject* const* arguments) { return PyBool_FromLong(watch_of(arguments[0]).is_unchanged()); }

}  // namespace
}  // namespace qx
