// Notices, in microseconds, that some dictionary, list or tensor is no longer as it was.
#pragma once
#include "python.h"

namespace qx {
namespace {

// Calls use(address) for what the object holds: a tensor's memory, or the items of a list or a dictionary.
template <class Use> bool visit_contents(PyObject* object, Use use) {
  if (PyDict_Check(object)) {
    PyObject* value;
    for (Py_ssize_t position = 0; PyDict_Next(object, &position, nullptr, &value);)
      if (!use(value)) return false;
  } else if (PyList_Check(object)) {
    for (Py_ssize_t index = 0; index < PyList_Size(object); index++)
      if (!use(PyList_GetItem(object, index))) return false;
  } else if (!use(Tensor(object).data)) {
    return false;
  }
  return use(object);  // marks the end
}

// It owns nothing, so that Python's collector sees every reference. The caller keeps the objects and their items.
struct Watch {
  std::vector<PyObject*> objects;
  std::vector<const void*> contents;
};

const Watch& watch_of(PyObject* capsule) {
  return *static_cast<Watch*>(checked(PyCapsule_GetPointer(capsule, "qx.watch")));
}

PyObject* make_watch(PyObject* const* arguments) {
  auto watch = std::make_unique<Watch>();
  for (Py_ssize_t index = 0; index < checked(PyTuple_Size(arguments[0])); index++) {
    watch->objects.push_back(item(arguments[0], index));
    visit_contents(watch->objects.back(), [&](const void* found) { return watch->contents.push_back(found), true; });
  }
  return PyCapsule_New(watch.release(), "qx.watch", [](PyObject* capsule) { delete &watch_of(capsule); });
}

PyObject* is_unchanged(PyObject* const* arguments) {
  const Watch& watch = watch_of(arguments[0]);
  auto expected = watch.contents.begin();
  const auto matches = [&](const void* found) { return expected != watch.contents.end() && *expected++ == found; };
  for (size_t index = 0; index < watch.objects.size(); index++) {
    if (index + 8 < watch.objects.size()) __builtin_prefetch(watch.objects[index + 8]);
    if (!visit_contents(watch.objects[index], matches)) Py_RETURN_FALSE;
  }
  Py_RETURN_TRUE;
}

}  // namespace
}  // namespace qx
