// The Python module. It takes addresses, not tensors, so that it needs no torch; its callers check the tensors.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <cstring>
#include <memory>
#include <vector>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "interface.h"

namespace {
using namespace qx;

struct Isa {
  const char* name;
  const Kernels* kernels;
};

// Those that this CPU can run, from the slowest to the fastest.
std::vector<Isa> supported_isas() {
  std::vector<Isa> found = {{"portable", &portable_kernels}};
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) found.push_back({"avx2", &avx2_kernels});
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") &&
      __builtin_cpu_supports("avx512vnni"))
    found.push_back({"avx512", &avx512_kernels});
#elif defined(__aarch64__)
#if defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP)
#endif
    found.push_back({"neon", &neon_kernels});
#endif
  return found;
}
const std::vector<Isa> ISAS = supported_isas();

struct Plan {
  std::vector<Part> parts;
  std::vector<std::vector<int32_t>> grids;
};
struct PythonError {};

template <class T> T checked(T value) {
  if (PyErr_Occurred()) throw PythonError();
  return value;
}
int64_t integer(PyObject* object) { return checked(PyLong_AsLongLong(object)); }
uint8_t* address(PyObject* object) { return static_cast<uint8_t*>(checked(PyLong_AsVoidPtr(object))); }
const Plan& plan_of(PyObject* object) { return *static_cast<Plan*>(checked(PyCapsule_GetPointer(object, "qx.plan"))); }
PyObject* item(PyObject* tuple, Py_ssize_t index) { return checked(PyTuple_GetItem(tuple, index)); }

void require(bool condition, const char* problem) {
  if (condition) return;
  PyErr_SetString(PyExc_ValueError, problem);
  throw PythonError();
}

PyObject* entry(PyObject* description, const char* name) {
  PyObject* value = PyDict_GetItemString(description, name);
  require(value, name);
  return value;
}

void copy_bytes(void* to, size_t size, PyObject* bytes) {
  require(size_t(checked(PyBytes_Size(bytes))) == size, "a table has the wrong size");
  if (size) std::memcpy(to, PyBytes_AsString(bytes), size);
}

// plan(descriptions): see plan.py
PyObject* make_plan(PyObject* const* arguments) {
  auto plan = std::make_unique<Plan>();
  for (Py_ssize_t index = 0; index < checked(PyTuple_Size(arguments[0])); index++) {
    PyObject* description = item(arguments[0], index);
    Part& part = plan->parts.emplace_back();
#define X(name) \
  if (PyObject* section = PyDict_GetItemString(description, #name)) part.name = {integer(item(section, 0)), integer(item(section, 1))};
    QX_SECTIONS(X)
#undef X
#define X(name) part.name = integer(entry(description, #name));
    QX_INTEGERS(X)
#undef X
#define X(name) part.name = checked(PyFloat_AsDouble(entry(description, #name)));
    QX_FLOATS(X)
#undef X
    copy_bytes(part.table, sizeof part.table, entry(description, "table"));
    copy_bytes(part.rounded_table, sizeof part.rounded_table, entry(description, "rounded_table"));
    auto& grid = plan->grids.emplace_back(checked(PyBytes_Size(entry(description, "grid"))) / sizeof(int32_t));
    copy_bytes(grid.data(), grid.size() * sizeof(int32_t), entry(description, "grid"));
    part.grid = grid.data();
  }
  return PyCapsule_New(plan.release(), "qx.plan", [](PyObject* capsule) { delete &plan_of(capsule); });
}

// Every kernel's first arguments are isa, threads, dtype. Runs it without the interpreter's lock.
template <class Run> PyObject* call(PyObject* const* arguments, int bias_dtype, bool exact, Run run) {
  const size_t isa = integer(arguments[0]);
  const Options options{int(integer(arguments[2])), bias_dtype, int(integer(arguments[1])), exact};
  require(isa < ISAS.size() && options.threads > 0, "no such instruction set or number of threads");
  PyThreadState* state = PyEval_SaveThread();
  const bool done = run(*ISAS[isa].kernels, options);
  PyEval_RestoreThread(state);
  return done ? Py_NewRef(Py_None) : PyErr_NoMemory();
}

// multiply(isa, threads, dtype, exact, bias_dtype, *products), each (plan, data, x, rows, bias, out, out_stride)
PyObject* multiply(PyObject* const* arguments, Py_ssize_t count) {
  std::vector<Product> products;
  for (Py_ssize_t index = 5; index < count; index++) {
    const auto field = [&](int at) { return item(arguments[index], at); };
    for (const Part& part : plan_of(field(0)).parts)
      products.push_back({{&part, address(field(1))}, address(field(2)), integer(field(3)), address(field(4)), address(field(5)), integer(field(6))});
  }
  return call(arguments, integer(arguments[4]), integer(arguments[3]), [&](const Kernels& kernels, const Options& options) {
    return kernels.multiply(products.data(), products.size(), options);
  });
}

// decode(isa, threads, dtype, plan, data, first_row, rows, out)
PyObject* decode(PyObject* const* arguments) {
  const Weight weight{&plan_of(arguments[3]).parts.at(0), address(arguments[4])};
  const int64_t first = integer(arguments[5]), rows = integer(arguments[6]);
  uint8_t* out = address(arguments[7]);
  require(first >= 0 && first % 32 == 0 && rows > 0 && first + rows <= weight.part->rows, "no such rows");
  return call(arguments, 0, true, [&](const Kernels& kernels, const Options& options) {
    return kernels.decode(weight, first, rows, out, options);
  });
}

// lookup(isa, threads, dtype, plan, data, ids, count, out)
PyObject* lookup(PyObject* const* arguments) {
  const Weight weight{&plan_of(arguments[3]).parts.at(0), address(arguments[4])};
  std::vector<int64_t> ids(integer(arguments[6]));
  if (!ids.empty()) std::memcpy(ids.data(), address(arguments[5]), ids.size() * sizeof(int64_t));
  uint8_t* out = address(arguments[7]);
  for (const long long id : ids)
    if (id < 0 || id >= weight.part->out_features)
      return PyErr_Format(PyExc_IndexError, "an embedding of %d rows got the id %lld", weight.part->out_features, id);
  return call(arguments, 0, true, [&](const Kernels& kernels, const Options& options) {
    return kernels.lookup(weight, ids.data(), ids.size(), out, options);
  });
}

// attention(isa, threads, dtype, query, key, value, mask, out, sizes, causal, scale), each tensor (address, *strides)
PyObject* attention(PyObject* const* arguments) {
  const auto heads = [&](int index, int size) {
    const auto stride = [&](int axis) { return size * integer(item(arguments[index], axis)); };
    return Heads{address(item(arguments[index], 0)), stride(1), stride(2), stride(3)};
  };
  const auto size = [&](int index) { return integer(item(arguments[8], index)); };
  const Attention attention{heads(3, 2), heads(4, 2), heads(5, 2), heads(6, 1), address(arguments[7]), size(0), size(1), size(2),
                            size(3), size(4), size(5), integer(arguments[9]) != 0, float(checked(PyFloat_AsDouble(arguments[10])))};
  return call(arguments, 0, true, [&](const Kernels& kernels, const Options& options) { return kernels.attention(attention, options); });
}

PyObject* isas(PyObject* const*) {
  PyObject* names = checked(PyTuple_New(ISAS.size()));
  for (size_t index = 0; index < ISAS.size(); index++) PyTuple_SetItem(names, index, PyUnicode_FromString(ISAS[index].name));
  return names;
}

template <auto FUNCTION, int ARGUMENTS> PyObject* guarded(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  try {
    require(count >= ARGUMENTS, "too few arguments");
    if constexpr (std::is_invocable_v<decltype(FUNCTION), PyObject* const*>) return FUNCTION(arguments);
    else return FUNCTION(arguments, count);
  } catch (const PythonError&) {
    return nullptr;
  } catch (const std::exception&) {
    return PyErr_NoMemory();
  }
}

template <auto FUNCTION, int ARGUMENTS> PyMethodDef method(const char* name) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(guarded<FUNCTION, ARGUMENTS>)), METH_FASTCALL, nullptr};
}

PyMethodDef METHODS[] = {method<isas, 0>("isas"),     method<make_plan, 1>("plan"), method<multiply, 5>("multiply"),
                         method<decode, 8>("decode"), method<lookup, 8>("lookup"), method<attention, 11>("attention"),  {}};
PyModuleDef MODULE = {PyModuleDef_HEAD_INIT, "_native", nullptr, -1, METHODS, nullptr, nullptr, nullptr, nullptr};

}  // namespace

PyMODINIT_FUNC PyInit__native() { return PyModule_Create(&MODULE); }
