// A recorded run of operations, as replay/program.py describes it, and the tensors that it is bound to.
#pragma once
#include "plan.h"

namespace qx {
namespace {

// In the order of Kind in replay/steps.py.
enum class Kind {
  MAP,
  REDUCE,
  PRODUCTS,
  ROUTED,
  MIX,
  NORM,
  ROTATE,
  APPEND,
  ATTEND,
  CONVOLVE,
  RECUR,
  TOP,
  GATHER,
  SCATTER,
  COUNT
};
constexpr int FIXED = -1, SCALAR = -2;  // in place of a slot

// A view of an input, of fixed memory or of a number. An input that grows is seen whole.
struct Operand {
  int slot;
  int64_t offset;
  float scalar;
};

struct Slot;

struct Step {
  Kind kind;
  const Slot* slots;  // of its program
  std::vector<Operand> operands;
  std::vector<View> views;
  std::vector<double> numbers;
  std::vector<Packed> weights;
};

// What a tensor must be like to fill a slot. Its strides count values.
struct Slot {
  int dtype;  // UNUSABLE if the program does not touch it
  int growing_axis;
  std::vector<int64_t> shape, strides;
  View bound;

  bool bind(PyObject* object) {
    if (dtype == UNUSABLE) return true;
    const Tensor tensor(object);
    if (tensor.dtype != dtype || size_t(tensor.ndim) != shape.size()) return false;
    bound.data = tensor.data;
    if (shape.empty()) return true;
    if (growing_axis == ARENA) return tensor.shape[0] >= shape[0];
    for (int axis = 0; axis < tensor.ndim; axis++) {
      if (axis != growing_axis && tensor.shape[axis] != shape[axis]) return false;
      if (growing_axis < 0 && shape[axis] > 1 && tensor.strides[axis] != strides[axis]) return false;
    }
    if (growing_axis < 0) return true;
    bound = view_of(tensor);
    return tensor.is_contiguous(1) && tensor.shape[growing_axis] > 0;
  }
  static constexpr int ARENA = 0;  // scratch memory grows along its only axis, and may be larger than is needed
};

struct Program {
  std::vector<Slot> slots;
  std::vector<Step> steps;

  bool bind(PyObject* tensors) {
    require(size_t(checked(PyList_Size(tensors))) == slots.size(), "the wrong number of tensors");
    for (size_t index = 0; index < slots.size(); index++)
      if (!slots[index].bind(PyList_GetItem(tensors, index))) return false;
    return true;
  }
};

// Points the step's views at the bound tensors.
void resolve(Step& step) {
  for (size_t index = 0; index < step.views.size(); index++) {
    const Operand& operand = step.operands[index];
    if (operand.slot < 0) continue;
    const Slot& slot = step.slots[operand.slot];
    if (slot.growing_axis > 0)
      step.views[index] = slot.bound;
    else
      step.views[index].data = slot.bound.data + operand.offset;
  }
}

Program& program_of(PyObject* capsule) {
  return *static_cast<Program*>(checked(PyCapsule_GetPointer(capsule, "qx.program")));
}

template <class Use> void for_items(PyObject* tuple, Use use) {
  for (Py_ssize_t index = 0; index < checked(PyTuple_Size(tuple)); index++) use(item(tuple, index));
}

std::vector<int64_t> integers(PyObject* tuple) {
  std::vector<int64_t> found;
  for_items(tuple, [&](PyObject* value) { found.push_back(integer(value)); });
  return found;
}

// A float, or (slot, offset or address, dtype, shape, strides).
void add_operand(Step& step, PyObject* description, size_t slots) {
  View& view = step.views.emplace_back();
  if (PyFloat_Check(description)) return step.operands.push_back({SCALAR, 0, real(description)});
  const Operand operand{int(integer(item(description, 0))), integer(item(description, 1)), 0};
  require(operand.slot == FIXED || size_t(operand.slot) < slots, "no such slot");
  step.operands.push_back(operand);
  view.data = reinterpret_cast<uint8_t*>(operand.offset);
  view.dtype = integer(item(description, 2));
  for (int axis = 0; axis < 4; axis++) {
    view.shape[axis] = integer(item(item(description, 3), axis));
    view.strides[axis] = integer(item(item(description, 4), axis));
  }
}

// The caller answers for the views lying inside their tensors, and keeps the plans and the fixed memory.
PyObject* make_program(PyObject* const* arguments) {
  auto program = std::make_unique<Program>();
  for_items(arguments[0], [&](PyObject* slot) {
    program->slots.push_back({int(integer(item(slot, 0))),
                              int(integer(item(slot, 1))),
                              integers(item(slot, 2)),
                              integers(item(slot, 3)),
                              {}});
  });
  for_items(arguments[1], [&](PyObject* description) {
    Step& step = program->steps.emplace_back();
    step.slots = program->slots.data();
    step.kind = Kind(integer(item(description, 0)));
    for_items(item(description, 1), [&](PyObject* operand) { add_operand(step, operand, program->slots.size()); });
    for_items(item(description, 2),
              [&](PyObject* number) { step.numbers.push_back(checked(PyFloat_AsDouble(number))); });
    for_items(item(description, 3), [&](PyObject* pair) { step.weights.emplace_back(item(pair, 0), item(pair, 1)); });
  });
  for (Step& step : program->steps)
    for (size_t index = 0; index < step.views.size(); index++)
      if (Operand& operand = step.operands[index]; operand.slot == SCALAR)
        step.views[index].data = reinterpret_cast<uint8_t*>(&operand.scalar);
  return PyCapsule_New(program.release(), "qx.program", [](PyObject* capsule) { delete &program_of(capsule); });
}

PyObject* bind_program(PyObject* const* arguments) {
  return PyBool_FromLong(program_of(arguments[0]).bind(arguments[1]));
}

}  // namespace
}  // namespace qx
