// Queues a launch that Python has checked and packed, as function.py does, but as one built-in
// function: it converts no objects, and needs no prepared memory because it uses the stack.
//
// It declares the few parts of Python's stable ABI and of the driver that it uses. So it builds with
// no headers of theirs, and one binary serves every Python and torch.
#include <alloca.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

extern "C" {
struct PyObject;
struct PyMethodDef {
  const char* name;
  PyObject* (*call)(PyObject* self, PyObject* argument);
  int flags;
  const char* doc;
};
extern PyObject* PyExc_ValueError;
PyObject* PyCFunction_NewEx(PyMethodDef*, PyObject* self, PyObject* module);
int PyBytes_AsStringAndSize(PyObject*, char** bytes, ptrdiff_t* size);
PyObject* PyLong_FromLong(long);
void PyErr_SetString(PyObject* type, const char* message);
void* PyEval_SaveThread();
void PyEval_RestoreThread(void*);
}

namespace {

constexpr int kTakesOneObject = 8;  // METH_O

// A CUlaunchConfig. A packed launch ends with the fields before `attributes`.
struct Config {
  uint32_t shape[7];
  void* stream;
  const void* attributes;
  uint32_t attribute_count;
};
constexpr size_t kPackedConfig = offsetof(Config, attributes);

// What is the same for all launches of a function, as native.py packs it. It is followed by a
// uint64_t offset for each argument, and then by the attributes.
struct Plan {
  int (*launch)(const Config*, void* function, void** arguments, void** extra);
  int (*get_context)(void**);
  int (*push_context)(void*);
  int (*pop_context)(void**);
  void* context;
  void* function;
  uint64_t argument_bytes;
  uint32_t argument_count;
  uint32_t attribute_count;
};

int launch_in_context(const Plan& plan, const Config& config, void** arguments) {
  void* current = nullptr;
  plan.get_context(&current);
  if (current == plan.context) return plan.launch(&config, plan.function, arguments, nullptr);
  if (const int status = plan.push_context(plan.context)) return status;
  const int status = plan.launch(&config, plan.function, arguments, nullptr);
  plan.pop_context(&current);
  return status;
}

PyObject* submit(PyObject* packed_plan, PyObject* packed_launch) {
  char *fixed, *packed;
  ptrdiff_t size;
  if (PyBytes_AsStringAndSize(packed_plan, &fixed, &size) ||
      PyBytes_AsStringAndSize(packed_launch, &packed, &size)) {
    return nullptr;
  }
  const Plan& plan = *reinterpret_cast<const Plan*>(fixed);
  if (static_cast<size_t>(size) != plan.argument_bytes + kPackedConfig) {
    PyErr_SetString(PyExc_ValueError, "this launch was packed for another kernel");
    return nullptr;
  }
  const uint64_t* offsets = reinterpret_cast<const uint64_t*>(&plan + 1);
  void** arguments = static_cast<void**>(alloca(plan.argument_count * sizeof(void*)));
  for (uint32_t i = 0; i < plan.argument_count; ++i) arguments[i] = packed + offsets[i];
  Config config;
  memcpy(&config, packed + plan.argument_bytes, kPackedConfig);
  config.attributes = plan.attribute_count ? offsets + plan.argument_count : nullptr;
  config.attribute_count = plan.attribute_count;

  void* thread = PyEval_SaveThread();  // the driver blocks while its queue is full
  const int status = launch_in_context(plan, config, plan.argument_count ? arguments : nullptr);
  PyEval_RestoreThread(thread);
  return PyLong_FromLong(status);
}

PyMethodDef submit_method = {"submit", submit, kTakesOneObject, nullptr};

}  // namespace

// Returns a Python function that takes a packed launch, and returns the driver's status.
extern "C" __attribute__((visibility("default"))) PyObject* bind_submit(PyObject* packed_plan) {
  return PyCFunction_NewEx(&submit_method, packed_plan, nullptr);
}
