// As much of Python's C API as the kernels' module uses. driver.cpp implements it.
#pragma once

#include <string>
#include <vector>

struct PyObject {
  char kind = 0;  // as proxy.py sends it
  double number = 0;
  std::string text;  // a string, an array's format, or a capsule's name
  std::vector<PyObject*> items;
  std::vector<long> shape;
  std::vector<char> bytes;
  long itemsize = 0;
  bool is_written = false;
  void* pointer = nullptr;
};

struct Py_buffer {
  void* buf;
  long itemsize, *shape;
  int ndim;
  const char* format;
};
enum { PyBUF_SIMPLE = 0, PyBUF_WRITABLE = 1, PyBUF_FORMAT = 2, PyBUF_C_CONTIGUOUS = 4 };

struct PyMethodDef {
  const char* name;
  PyObject* (*function)(PyObject*, PyObject*);
  enum Flags { kArguments, kNone } flags;
  const char* doc;
};
struct PyModuleDef {
  int head;
  const char *name, *doc;
  int size;
  PyMethodDef* methods;
};
struct PyThreadState;

#define METH_VARARGS PyMethodDef::kArguments
#define METH_NOARGS PyMethodDef::kNone
#define PyModuleDef_HEAD_INIT 0
#define PyMODINIT_FUNC PyObject*
#define Py_STRINGIFY(name) #name

inline PyObject none, *const Py_None = &none, PyTuple_Type;
inline const std::string PyExc_ValueError = "ValueError", PyExc_RuntimeError = "RuntimeError";

inline bool PyTuple_Check(PyObject* object) { return object->kind == 't'; }
inline long PyTuple_GET_SIZE(PyObject* tuple) { return tuple->items.size(); }
inline PyObject* PyTuple_GET_ITEM(PyObject* tuple, long i) { return tuple->items[i]; }
inline void* PyCapsule_GetPointer(PyObject* capsule, const char*) { return capsule->pointer; }
inline void PyBuffer_Release(Py_buffer*) {}
inline PyThreadState* PyEval_SaveThread() { return nullptr; }
inline void PyEval_RestoreThread(PyThreadState*) {}
inline PyObject* PyModule_Create(PyModuleDef*) { return Py_None; }

int PyArg_ParseTuple(PyObject* tuple, const char* format, ...);
int PyObject_GetBuffer(PyObject* array, Py_buffer* view, int flags);
PyObject* PyCapsule_New(void* pointer, const char* name, void (*destroy)(PyObject*));
PyObject* PyLong_FromLong(long number);
void PyErr_SetString(const std::string& type, const char* message);
inline void PyErr_NoMemory() { PyErr_SetString("MemoryError", ""); }
