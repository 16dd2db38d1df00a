// An array that Python lends to a quantizer, checked for its item type and given back at the end of the scope.
#pragma once

#include <Python.h>

#include <cstdint>
#include <cstring>

struct Buffer : Py_buffer {
  Buffer() : Py_buffer{} {}
  ~Buffer() { PyBuffer_Release(this); }

  bool open(PyObject* source, const char* name, const char* wanted_format, int flags) {
    if (PyObject_GetBuffer(source, this, flags | PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0) return false;
    if (std::strcmp(format, wanted_format) == 0 && reinterpret_cast<uintptr_t>(buf) % itemsize == 0) return true;
    PyErr_Format(PyExc_ValueError, "%s must be aligned items of the format '%s'", name, wanted_format);
    return false;
  }

  Py_ssize_t count() const { return len / itemsize; }
  float* floats() const { return len ? static_cast<float*>(buf) : nullptr; }
};
