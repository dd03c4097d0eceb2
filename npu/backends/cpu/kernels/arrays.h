// Python buffers, checked before a kernel sees their memory.
#pragma once

#include <Python.h>

#include <climits>
#include <deque>
#include <initializer_list>
#include <stdexcept>
#include <string>

#include "simd.h"

// Thrown where Python's own exception is already set.
struct PythonError {};

inline void require(bool holds, const char* complaint) {
  if (!holds) throw std::invalid_argument(complaint);
}

template <class... Targets>
void parse(PyObject* tuple, const char* format, Targets*... targets) {
  require(PyTuple_Check(tuple), "a tuple is missing");
  if (!PyArg_ParseTuple(tuple, format, targets...)) throw PythonError{};
}

constexpr int kAny = -1;

// The struct module's codes. It has none for bfloat16, which arrives as uint16.
constexpr const char *kFloat32 = "f", *kInt32 = "i", *kUint8 = "B", *kAnyFloat = "feH";

struct Array {
  Py_buffer view{};

  Array() = default;
  Array(const Array&) = delete;
  ~Array() { PyBuffer_Release(&view); }

  int size(int axis) const { return view.shape[axis]; }
  char format() const { return view.format[0]; }
  template <class T> T* data() const { return static_cast<T*>(view.buf); }
};

// Keeps the arrays of one operation alive. To be used, and destroyed, with the GIL held.
class Arrays {
 public:
  const Array& hold(const char* name, PyObject* object, const char* formats,
                    std::initializer_list<int> shape, int flags = PyBUF_SIMPLE) {
    Py_buffer& view = held_.emplace_back().view;
    if (PyObject_GetBuffer(object, &view, flags | PyBUF_C_CONTIGUOUS | PyBUF_FORMAT) < 0)
      throw PythonError{};
    if (std::strlen(view.format) != 1 || !std::strchr(formats, view.format[0]))
      throw std::invalid_argument(std::string(name) + " has the wrong dtype");
    bool fits = view.ndim == int(shape.size());
    for (int axis = 0; fits && axis < view.ndim; axis++) {
      const int wanted = shape.begin()[axis];
      fits = wanted == kAny ? view.shape[axis] < INT_MAX / 4 : view.shape[axis] == wanted;
    }
    if (!fits) throw std::invalid_argument(std::string(name) + " has the wrong shape");
    return held_.back();
  }

  template <class T>
  T* output(const char* name, PyObject* object, std::initializer_list<int> shape) {
    const char* format = std::is_same_v<T, float> ? kFloat32 : kInt32;
    return hold(name, object, format, shape, PyBUF_WRITABLE).template data<T>();
  }

  // Null for None.
  const float* optional(const char* name, PyObject* object, std::initializer_list<int> shape) {
    return object == Py_None ? nullptr : hold(name, object, kFloat32, shape).data<float>();
  }

 private:
  std::deque<Array> held_;
};

// Calls f with a value of the type that one of kAnyFloat's codes names.
template <class F>
void with_type(char format, F f) {
  if (format == 'H') f(BFloat16{});
  else if (format == 'e') f(Float16{});
  else f(float{});
}
