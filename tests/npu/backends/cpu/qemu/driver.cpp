// The kernels' module as a program. It reads calls from proxy.py, and answers each with an error or
// a number, and with the arrays that a kernel could write.
#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <deque>

#include "module.cpp"

static std::deque<PyObject> objects;  // of the current call
static std::string error;

void PyErr_SetString(const std::string& type, const char* message) { error = type + ":" + message; }

PyObject* PyLong_FromLong(long number) { return &objects.emplace_back(PyObject{'n', 1. * number}); }

PyObject* PyCapsule_New(void* pointer, const char*, void (*)(PyObject*)) {
  objects.emplace_back().pointer = pointer;
  return &objects.back();
}

int PyObject_GetBuffer(PyObject* array, Py_buffer* view, int flags) {
  if (array->kind != 'a') return PyErr_SetString("TypeError", "not an array"), -1;
  array->is_written |= flags & PyBUF_WRITABLE;
  *view = {array->bytes.data(), array->itemsize, array->shape.data(), int(array->shape.size()),
           array->text.c_str()};
  return 0;
}

static void unpack(PyObject* tuple, const char*& format, va_list& targets) {
  for (PyObject* item : tuple->items) switch (*format++) {
      case '(': unpack(item, format, targets), format++; break;
      case 'i': case 'p': *va_arg(targets, int*) = item->number; break;
      case 'f': *va_arg(targets, float*) = item->number; break;
      case 's': *va_arg(targets, const char**) = item->text.c_str(); break;
      case 'O':
        if (*format == '!') format++, va_arg(targets, PyObject*);
        *va_arg(targets, PyObject**) = item;
        break;
      default: std::abort();
    }
}

int PyArg_ParseTuple(PyObject* tuple, const char* format, ...) {
  va_list targets;
  va_start(targets, format);
  unpack(tuple, format, targets);
  va_end(targets);
  return !*format;
}

static void receive(void* to, size_t bytes) {
  if (std::fread(to, 1, bytes, stdin) != bytes) std::_Exit(0);
}

static long receive_size() {
  long size;
  return receive(&size, sizeof size), size;
}

template <class Sized>
static void receive(Sized& to) {
  const long bytes = receive_size();
  to.resize(bytes / sizeof to[0]);
  receive(to.data(), bytes);
}

static void send(const void* data, long bytes) {
  std::fwrite(&bytes, sizeof bytes, 1, stdout), std::fwrite(data, 1, bytes, stdout);
}

// Reads a value, and makes the calls that are in it.
static PyObject* evaluate() {
  PyObject& object = objects.emplace_back();
  receive(&object.kind, 1);
  switch (object.kind) {
    case 'N': return Py_None;
    case 'n': receive(&object.number, sizeof object.number); break;
    case 's': receive(object.text); break;
    case 't':
      for (long left = receive_size(); left; left--) object.items.push_back(evaluate());
      break;
    case 'a':
      object.itemsize = receive_size();
      receive(object.text), receive(object.shape), receive(object.bytes);
      break;
    case 'c':
      receive(object.text);
      PyObject* arguments = evaluate();
      if (!error.empty()) return nullptr;
      for (PyMethodDef* method = methods; method->name; method++)
        if (method->name == object.text) return method->function(nullptr, arguments);
      std::abort();
  }
  return &object;
}

int main() {
  for (;; objects.clear(), error.clear()) {
    const PyObject* result = evaluate();
    const std::string answer = result ? std::to_string(long(result->number)) : "!" + error;
    send(answer.data(), answer.size());
    for (const PyObject& each : objects)
      if (each.kind == 'a') send(each.bytes.data(), each.is_written ? each.bytes.size() : 0);
    std::fflush(stdout);
  }
}
