// A layout, as plan.py describes it.
#pragma once
#include <cstring>

#include "python.h"

namespace qx {
namespace {

struct Plan {
  std::vector<Part> parts;
  int64_t bytes;
};

const Plan& plan_of(PyObject* capsule) {
  return *static_cast<Plan*>(checked(PyCapsule_GetPointer(capsule, "qx.plan")));
}

PyObject* entry(PyObject* description, const char* name) {
  PyObject* value = PyDict_GetItemString(description, name);
  require(value, name);
  return value;
}

void copy_bytes(void* to, size_t size, PyObject* bytes) {
  require(size_t(checked(PyBytes_Size(bytes))) == size, "a table has the wrong size");
  std::memcpy(to, PyBytes_AsString(bytes), size);
}

PyObject* make_plan(PyObject* const* arguments) {
  auto plan = std::make_unique<Plan>();
  plan->bytes = integer(arguments[1]);
  for (Py_ssize_t index = 0; index < checked(PyTuple_Size(arguments[0])); index++) {
    PyObject* description = item(arguments[0], index);
    Part& part = plan->parts.emplace_back();
#define X(name)                                                     \
  if (PyObject* section = PyDict_GetItemString(description, #name)) \
    part.name = {integer(item(section, 0)), integer(item(section, 1))};
    QX_SECTIONS(X)
#undef X
#define X(name) part.name = integer(entry(description, #name));
    QX_INTEGERS(X)
#undef X
#define X(name) part.name = real(entry(description, #name));
    QX_FLOATS(X)
#undef X
    copy_bytes(part.table, sizeof part.table, entry(description, "table"));
    copy_bytes(part.rounded_table, sizeof part.rounded_table, entry(description, "rounded_table"));
    part.grid = reinterpret_cast<int32_t*>(integer(entry(description, "grid")));
    part.short_grid = reinterpret_cast<uint16_t*>(integer(entry(description, "short_grid")));
  }
  require(!plan->parts.empty(), "a plan needs a part");
  return PyCapsule_New(plan.release(), "qx.plan", [](PyObject* capsule) { delete &plan_of(capsule); });
}

// A plan, and bytes that fit it.
struct Packed {
  const Plan& plan;
  const uint8_t* data;

  Packed(PyObject* capsule, PyObject* bytes) : plan(plan_of(capsule)) {
    const Tensor tensor(bytes);
    require(tensor.dtype == UINT8 && tensor.has_shape({plan.bytes}) && tensor.is_contiguous(1),
            "the packed bytes do not fit their layout");
    data = tensor.data;
  }
  int64_t inputs() const { return plan.parts[0].in_features; }
  int64_t outputs() const { return plan.parts.back().first_output + plan.parts.back().out_features; }
  Weight first_part() const { return {&plan.parts[0], data}; }
  // Adds `product` once for each part.
  void add_to(std::vector<Product>& products, Product product) const {
    for (const Part& part : plan.parts) product.weight = {&part, data}, products.push_back(product);
  }
};

}  // namespace
}  // namespace qx
