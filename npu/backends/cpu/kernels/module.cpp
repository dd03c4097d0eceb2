// The Python module. setup.py compiles it once for each instruction set, under the name in MODULE.
//
// A kernel's function checks its arguments and returns an operation bound to them. `run` does a
// list of operations with the GIL released, as often as it is asked to.
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <functional>
#include <mutex>

#include "arrays.h"
#include "attention.h"
#include "delta_net.h"
#include "expert_arguments.h"
#include "greedy.h"
#include "heads.h"
#include "linear_arguments.h"

namespace {

struct Operation {
  Arrays arrays;
  std::function<void(Pool&)> run;
};

constexpr const char* kCapsule = "npu.backends.cpu.kernels.Operation";

// linear(x, out, linear), with the last as in linear_arguments.h
void bind_linear(PyObject* args, Operation& operation) {
  PyObject* objects[3];
  parse(args, "OOO", &objects[0], &objects[1], &objects[2]);
  Arrays& arrays = operation.arrays;
  const Linear op = parse_linear(objects[2], arrays);
  const Array& x = arrays.hold("x", objects[0], kFloat32, {kAny, op.inputs});
  float* out = arrays.output<float>("out", objects[1], {x.size(0), op.outputs});
  operation.run = [op, out, rows = x.size(0), x = x.data<float>()](Pool& pool) {
    multiply(pool, {{&op, x, out, rows}});
  };
}

// to_fixed_point(weight, levels, scales)
void bind_to_fixed_point(PyObject* args, Operation& operation) {
  PyObject* objects[3];
  parse(args, "OOO", &objects[0], &objects[1], &objects[2]);
  Arrays& arrays = operation.arrays;
  const Array& weight = arrays.hold("a weight", objects[0], "H", {kAny, kAny});
  const int outputs = weight.size(0), inputs = weight.size(1);
  const Array& levels = arrays.hold("levels", objects[1], "h", {outputs, inputs}, PyBUF_WRITABLE);
  float* scales = arrays.output<float>("scales", objects[2], {outputs});
  operation.run = [=, from = weight.data<BFloat16>(), to = levels.data<int16_t>()](Pool& pool) {
    pool.for_each(outputs, [&](size_t r) {
      scales[r] = to_fixed_point(from + r * inputs, inputs, to + r * inputs);
    });
  };
}

// normalize_heads(qkv, weights, eps)
void bind_normalize_heads(PyObject* args, Operation& operation) {
  PyObject* objects[2];
  float eps;
  parse(args, "OOf", &objects[0], &objects[1], &eps);
  const Array& qkv =
      operation.arrays.hold("qkv", objects[0], kFloat32, {kAny, kAny}, PyBUF_WRITABLE);
  const Array& weights = operation.arrays.hold("weights", objects[1], kFloat32, {kAny, kAny});
  const int heads = weights.size(0), dim = weights.size(1);
  require(int64_t(heads) * dim <= qkv.size(1), "qkv has fewer heads than the weights");
  const HeadNorm op{qkv.data<float>(), weights.data<float>(), qkv.size(0), qkv.size(1),
                    heads, dim, eps};
  operation.run = [op](Pool& pool) { op.run(pool); };
}

// The arguments (qkv, pages, rows, tables, other) that the two attention operations share.
struct PagedArguments {
  Paged kv;
  float* qkv;
  char format;
  PyObject* other;

  PagedArguments(PyObject* args, Arrays& arrays) {
    PyObject* objects[4];
    parse(args, "OOOOO", &objects[0], &objects[1], &objects[2], &objects[3], &other);
    const Array& heads = arrays.hold("qkv", objects[0], kFloat32, {kAny, kAny}, PyBUF_WRITABLE);
    const Array& pages = arrays.hold("pages", objects[1], kAnyFloat,
                                     {kAny, kAny, 2, kBlockSize, kAny}, PyBUF_WRITABLE);
    const Array& rows = arrays.hold("rows", objects[2], kInt32, {heads.size(0), 3});
    const Array& tables = arrays.hold("tables", objects[3], kInt32, {kAny});
    const int kv_heads = pages.size(1), dim = pages.size(4);
    require(0 < dim && dim <= kMaxHeadDim && dim % 2 == 0, "head_dim must be even and at most 256");
    const int queries = heads.size(1) / dim - 2 * kv_heads;
    require(heads.size(1) % dim == 0 && kv_heads > 0 && queries > 0 && queries % kv_heads == 0,
            "qkv does not hold whole groups of the cache's heads");
    kv = {pages.view.buf,   pages.size(0), queries,                kv_heads,      dim,
          rows.data<Row>(), rows.size(0),  tables.data<int32_t>(), tables.size(0)};
    qkv = heads.data<float>(), format = pages.format();
  }
};

// store_kv(qkv, pages, rows, tables, rotary)
void bind_store_kv(PyObject* args, Operation& operation) {
  const PagedArguments a(args, operation.arrays);
  const int rows = a.kv.row_count;
  const float* rotary = nullptr;
  int turned = 0;
  if (a.other != Py_None) {
    const Array& table = operation.arrays.hold("rotary", a.other, kFloat32, {rows, kAny});
    rotary = table.data<float>(), turned = table.size(1);
    require(turned <= a.kv.head_dim && turned % 2 == 0, "rotary has the wrong shape");
  }
  with_type(a.format, [&](auto element) {
    using T = decltype(element);
    operation.run = [=](Pool& pool) { store_kv<T>(pool, a.kv, a.qkv, rotary, turned); };
  });
}

// attend(qkv, pages, rows, tables, out)
void bind_attend(PyObject* args, Operation& operation) {
  const PagedArguments a(args, operation.arrays);
  const int rows = a.kv.row_count, width = a.kv.heads * a.kv.head_dim;
  float* out = operation.arrays.output<float>("out", a.other, {rows, width});
  with_type(a.format, [&](auto element) {
    using T = decltype(element);
    operation.run = [a, out](Pool& pool) {
      AttentionKernel<Fastest<T>, T>(a.kv, a.qkv, out).run(pool);
    };
  });
}

// delta_net(x, out, states, table, convolution, rates, biases, norm, key_dim, eps)
void bind_delta_net(PyObject* args, Operation& operation) {
  PyObject* objects[8];
  DeltaNet op{};
  parse(args, "OOOOOOOOif", &objects[0], &objects[1], &objects[2], &objects[3], &objects[4],
        &objects[5], &objects[6], &objects[7], &op.key_dim, &op.eps);
  op.bind(objects, operation.arrays);
  operation.run = [op](Pool& pool) { op.run(pool); };
}

// gate_attention(attended, gates)
void bind_gate_attention(PyObject* args, Operation& operation) {
  PyObject* objects[2];
  parse(args, "OO", &objects[0], &objects[1]);
  const Array& gates = operation.arrays.hold("gates", objects[1], kFloat32, {kAny, kAny});
  const int rows = gates.size(0), width = gates.size(1);
  float* attended = operation.arrays.output<float>("attended", objects[0], {rows, width});
  operation.run = [=, first = gates.data<float>()](Pool& pool) {
    gate_attention(pool, attended, first, rows, width);
  };
}

// greedy(logits, tokens, logprobs)
void bind_greedy(PyObject* args, Operation& operation) {
  PyObject* objects[3];
  parse(args, "OOO", &objects[0], &objects[1], &objects[2]);
  Arrays& arrays = operation.arrays;
  const Array& logits = arrays.hold("logits", objects[0], kFloat32, {kAny, kAny});
  const int rows = logits.size(0), vocab = logits.size(1);
  require(vocab > 0, "the vocabulary is empty");
  auto* tokens = arrays.output<int32_t>("tokens", objects[1], {rows});
  auto* logprobs = arrays.output<float>("logprobs", objects[2], {rows});
  operation.run = [=, first = logits.data<float>()](Pool& pool) {
    pool.for_each(rows, [&](int r) {
      greedy(first + size_t(r) * vocab, vocab, tokens + r, logprobs + r);
    });
  };
}

// For a function that returns the operation's work.
template <Work (*Make)(PyObject*, Arrays&)>
void bind_work(PyObject* args, Operation& operation) {
  operation.run = Make(args, operation.arrays);
}

template <void (*Bind)(PyObject*, Operation&)>
PyObject* bind(PyObject* args) {
  auto operation = std::make_unique<Operation>();
  Bind(args, *operation);
  PyObject* capsule = PyCapsule_New(operation.get(), kCapsule, [](PyObject* self) {
    delete static_cast<Operation*>(PyCapsule_GetPointer(self, kCapsule));
  });
  if (capsule) operation.release();
  return capsule;
}

struct Team {
  explicit Team(int threads) : pool(threads) {}
  Pool pool;
  std::mutex turn;
};

// The thread team. The first run starts it, at the size it asks for. A forked child starts its own.
Team* team = nullptr;

// run((operation, ...), first, threads) stops after about 10 ms, and returns where to go on from.
PyObject* run(PyObject* args) {
  PyObject* capsules;
  int next, threads;
  parse(args, "O!ii", &PyTuple_Type, &capsules, &next, &threads);
  require(threads > 0, "there must be a thread");
  require(next >= 0, "there is no such operation");
  std::vector<Operation*> operations(PyTuple_GET_SIZE(capsules));
  for (size_t i = 0; i < operations.size(); i++) {
    PyObject* capsule = PyTuple_GET_ITEM(capsules, i);
    operations[i] = static_cast<Operation*>(PyCapsule_GetPointer(capsule, kCapsule));
    if (!operations[i]) throw PythonError{};
  }
  if (!team) team = new Team(threads);
  // No RAII here: at exit, retaking the GIL ends a daemon thread by unwinding its stack.
  std::exception_ptr failure;
  PyThreadState* python = PyEval_SaveThread();
  try {
    const std::lock_guard lock(team->turn);
    const auto end = std::chrono::steady_clock::now() + std::chrono::milliseconds(10);
    while (size_t(next) < operations.size()) {
      operations[next++]->run(team->pool);
      if (std::chrono::steady_clock::now() > end) break;
    }
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  PyEval_RestoreThread(python);
  if (failure) std::rethrow_exception(failure);
  return PyLong_FromLong(next);
}

// How many outputs a strip has in this build.
PyObject* strip_width(PyObject*, PyObject*) { return PyLong_FromLong(kStrip); }

// Whether bfloat16 weights are best kept in fixed point.
PyObject* has_fast_shorts(PyObject*, PyObject*) { return PyLong_FromLong(kFastShorts); }

template <PyObject* (*Function)(PyObject*)>
PyObject* exported(PyObject*, PyObject* args) {
  try {
    return Function(args);
  } catch (const PythonError&) {
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

PyMethodDef methods[] = {
    {"linear", exported<bind<bind_linear>>, METH_VARARGS, nullptr},
    {"to_fixed_point", exported<bind<bind_to_fixed_point>>, METH_VARARGS, nullptr},
    {"normalize_heads", exported<bind<bind_normalize_heads>>, METH_VARARGS, nullptr},
    {"store_kv", exported<bind<bind_store_kv>>, METH_VARARGS, nullptr},
    {"attend", exported<bind<bind_attend>>, METH_VARARGS, nullptr},
    {"delta_net", exported<bind<bind_delta_net>>, METH_VARARGS, nullptr},
    {"gate_attention", exported<bind<bind_gate_attention>>, METH_VARARGS, nullptr},
    {"greedy", exported<bind<bind_greedy>>, METH_VARARGS, nullptr},
    {"normalize", exported<bind<bind_work<normalize_work>>>, METH_VARARGS, nullptr},
    {"route", exported<bind<bind_work<route_work>>>, METH_VARARGS, nullptr},
    {"add_experts", exported<bind<bind_work<add_experts_work>>>, METH_VARARGS, nullptr},
    {"expert_layer", exported<expert_layer>, METH_VARARGS, nullptr},
    {"run", exported<run>, METH_VARARGS, nullptr},
    {"strip_width", strip_width, METH_NOARGS, nullptr},
    {"has_fast_shorts", has_fast_shorts, METH_NOARGS, nullptr},
    {},
};

}  // namespace

#define PASTE(a, b) a##b
#define INIT(name) PASTE(PyInit_, name)

PyMODINIT_FUNC INIT(MODULE)() {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, Py_STRINGIFY(MODULE), nullptr, -1,
                                   methods};
  pthread_atfork(nullptr, nullptr, [] { team = nullptr; });
  return PyModule_Create(&definition);
}
