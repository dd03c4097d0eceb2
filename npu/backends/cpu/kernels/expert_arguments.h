// Reads and checks the arguments that npu/backends/cpu/experts.py gives the kernels of experts.h.
#pragma once

#include <functional>

#include "experts.h"
#include "linear_arguments.h"

using Work = std::function<void(Pool&)>;

// A layer has hundreds of matrices, so they are checked once, and each operation shares them.
struct HeldLayer {
  Arrays arrays;
  ExpertLayer layer;
};
using SharedLayer = std::shared_ptr<HeldLayer>;
constexpr const char* kLayerCapsule = "npu.backends.cpu.kernels.ExpertLayer";

// expert_layer(((up, down), ...)), each as in linear_arguments.h
inline PyObject* expert_layer(PyObject* args) {
  PyObject* experts;
  parse(args, "O!", &PyTuple_Type, &experts);
  require(PyTuple_GET_SIZE(experts) > 0, "there is no expert");
  auto held = std::make_unique<SharedLayer>(std::make_shared<HeldLayer>());
  ExpertLayer& layer = (*held)->layer;
  for (int i = 0; i < PyTuple_GET_SIZE(experts); i++) {
    PyObject* objects[2];
    parse(PyTuple_GET_ITEM(experts, i), "OO", &objects[0], &objects[1]);
    const Linear& up = layer.ups.emplace_back(parse_linear(objects[0], (*held)->arrays));
    const Linear& down = layer.downs.emplace_back(parse_linear(objects[1], (*held)->arrays));
    if (!i) layer.hidden = up.inputs, layer.width = up.outputs;
    require(up.inputs == layer.hidden && down.outputs == layer.hidden &&
                up.outputs == layer.width && down.inputs == layer.width,
            "the experts differ in shape");
  }
  PyObject* capsule = PyCapsule_New(held.get(), kLayerCapsule, [](PyObject* self) {
    delete static_cast<SharedLayer*>(PyCapsule_GetPointer(self, kLayerCapsule));
  });
  if (capsule) held.release();
  return capsule;
}

// (rows, experts, weights)
inline SortedPairs parse_pairs(PyObject* tuple, Arrays& arrays) {
  PyObject* objects[3];
  parse(tuple, "OOO", &objects[0], &objects[1], &objects[2]);
  const Array& rows = arrays.hold("the pairs' rows", objects[0], kInt32, {kAny}, PyBUF_WRITABLE);
  const int size = rows.size(0);
  return {rows.data<int32_t>(), arrays.output<int32_t>("the pairs' experts", objects[1], {size}),
          arrays.output<float>("the pairs' weights", objects[2], {size}), size};
}

// route(logits, shared, out, pairs, experts, top_k, first, end, renormalize, residual)
inline Work route_work(PyObject* args, Arrays& arrays) {
  PyObject* objects[4];
  Router op{};
  int renormalize, residual;
  parse(args, "OOOOiiiipp", &objects[0], &objects[1], &objects[2], &objects[3], &op.experts,
        &op.top_k, &op.first, &op.end, &renormalize, &residual);
  require(0 < op.top_k && op.top_k <= op.experts && op.experts < INT_MAX / 4, "top_k is too large");
  require(0 <= op.first && op.first < op.end && op.end <= op.experts, "there are no such experts");
  const Array& out = arrays.hold("out", objects[2], kFloat32, {kAny, kAny}, PyBUF_WRITABLE);
  op.out = out.data<float>(), op.rows = out.size(0), op.hidden = out.size(1);
  op.shared = arrays.optional("the shared expert's output", objects[1], {op.rows, op.hidden});
  const int columns = op.experts + (objects[1] != Py_None);
  op.logits = arrays.hold("logits", objects[0], kFloat32, {op.rows, columns}).data<float>();
  op.renormalize = renormalize, op.residual = residual;
  const SortedPairs pairs = parse_pairs(objects[3], arrays);
  require(pairs.size == int64_t(op.rows) * op.top_k, "the pairs have the wrong shape");
  return [op, pairs](Pool& pool) { op.run(pool, pairs); };
}

// add_experts(layer, x, out, pairs, from, to)
inline Work add_experts_work(PyObject* args, Arrays& arrays) {
  PyObject* objects[4];
  int from, to;
  parse(args, "OOOOii", &objects[0], &objects[1], &objects[2], &objects[3], &from, &to);
  const auto* held = static_cast<SharedLayer*>(PyCapsule_GetPointer(objects[0], kLayerCapsule));
  if (!held) throw PythonError{};
  const int hidden = (*held)->layer.hidden;
  const Array& x = arrays.hold("x", objects[1], kFloat32, {kAny, hidden});
  float* out = arrays.output<float>("out", objects[2], {x.size(0), hidden});
  const SortedPairs pairs = parse_pairs(objects[3], arrays);
  require(0 <= from && from < to && to <= pairs.size, "there are no such pairs");
  return [=, held = *held, rows = x.size(0), x = x.data<float>()](Pool& pool) {
    add_experts(pool, held->layer, pairs, from, to, x, out, rows);
  };
}

// normalize(x, out, weight, bias, eps)
inline Work normalize_work(PyObject* args, Arrays& arrays) {
  PyObject* objects[4];
  Linear op{};
  parse(args, "OOOOf", &objects[0], &objects[1], &objects[2], &objects[3], &op.norm_eps);
  const Array& x = arrays.hold("x", objects[0], kFloat32, {kAny, kAny});
  const int rows = x.size(0), n = op.inputs = x.size(1);
  float* out = arrays.output<float>("out", objects[1], {rows, n});
  op.norm_weight = arrays.hold("the norm's weight", objects[2], kFloat32, {n}).data<float>();
  op.norm_bias = arrays.optional("the norm's bias", objects[3], {n});
  return [=, x = x.data<float>()](Pool& pool) {
    pool.for_each(rows, [&](size_t r) {
      static thread_local Scratch scratch;
      Vec* row = scratch.reserve(ceil_div(n, kLanes));
      normalize(op, x + r * n, row, ceil_div(n, kLanes));
      std::copy_n(reinterpret_cast<float*>(row), n, out + r * n);
    });
  };
}
