// The Python module.
#include <atomic>
#include <thread>

#include "interpreter.h"
#include "layer_calls.h"
#include "repacking.h"
#include "watch.h"
#include "weight_calls.h"

namespace {
using namespace qx;

PyObject* isas(PyObject* const*) {
  PyObject* names = checked(PyTuple_New(ISAS.size()));
  for (size_t index = 0; index < ISAS.size(); index++)
    PyTuple_SetItem(names, index, PyUnicode_FromString(ISAS[index].name));
  return names;
}

// How many workers a region of `threads` gets, or 0 if they disagree on that. They meet, as only a true team can.
PyObject* count_workers(PyObject* const* arguments) {
  struct Meeting {
    std::atomic<int> arrived{0}, sum_of_sizes{0};
  } meeting;
  const auto meet = [](void* context, int) {
    Meeting& shared = *static_cast<Meeting*>(context);
    shared.sum_of_sizes += team_size();
    shared.arrived++;
    while (shared.arrived < team_size()) std::this_thread::yield();
  };
  const int64_t threads = integer(arguments[0]);
  require(threads > 0 && threads <= INT32_MAX, "no such number of threads");
  parallel(threads, meet, &meeting);
  const int workers = meeting.arrived;
  return PyLong_FromLong(meeting.sum_of_sizes == workers * workers ? workers : 0);
}

// Only OpenMP promises that the workers of a region run at the same time.
bool torch_has_openmp() {
  const Owned bindings(checked(PyImport_ImportModule("torch._C")));
  return Owned(checked(PyObject_GetAttrString(bindings.get(), "has_openmp"))).get() == Py_True;
}

template <PyObject* FUNCTION(Call)> PyObject* kernel(PyObject* const* arguments) {
  const Call call{size_t(integer(arguments[0])), int(integer(arguments[1])), arguments + 2};
  require(call.isa < ISAS.size() && call.threads > 0, "no such instruction set or number of threads");
  return FUNCTION(call);
}

template <auto FUNCTION, int ARGUMENTS> PyObject* guarded(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  try {
    require(count == ARGUMENTS, "the wrong number of arguments");
    return FUNCTION(arguments);
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::exception&) {
    return PyErr_NoMemory();
  }
}

template <auto FUNCTION, int ARGUMENTS> PyMethodDef method(const char* name) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(guarded<FUNCTION, ARGUMENTS>)),
          METH_FASTCALL, nullptr};
}

PyMethodDef METHODS[] = {
    method<isas, 0>("isas"),
    method<count_workers, 1>("count_workers"),
    method<make_plan, 2>("plan"),
    method<kernel<linear>, 7>("linear"),
    method<kernel<feed_forward>, 6>("feed_forward"),
    method<kernel<experts>, 9>("experts"),
    method<kernel<decode>, 7>("decode"),
    method<kernel<lookup>, 6>("lookup"),
    method<kernel<attention>, 10>("attention"),
    method<kernel<normalize>, 6>("normalize"),
    method<kernel<rotate>, 5>("rotate"),
    method<kernel<convolve>, 7>("convolve"),
    method<kernel<recur>, 9>("recur"),
    method<make_program, 2>("program"),
    method<bind_program, 2>("bind"),
    method<kernel<run_programs>, 3>("run"),
    method<make_watch, 2>("watch"),
    method<is_unchanged, 1>("is_unchanged"),
    method<kernel<repack>, 6>("repack"),
    {},
};
PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, "_native", nullptr, -1, METHODS, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__native() {
  try {
    import_tensors();
    const bool has_threads = torch_has_openmp() && share_torch_threads();
    const char* const warning = "qx's CPU kernels will use one thread, because torch's OpenMP threads were not found";
    if (!has_threads && PyErr_WarnEx(PyExc_RuntimeWarning, warning, 1) < 0) return nullptr;
  } catch (const PythonError&) {
    return PyErr_Format(PyExc_ImportError,
                        "torch did not offer version 1 of DLPack's exchange API, as 2.11 and later do");
  }
  return PyModule_Create(&MODULE);
}
