// Reads a Linear from what npu/backends/cpu/packing.py has made, and checks all of it.
#pragma once

#include <tuple>

#include "arrays.h"
#include "linear.h"

inline Activation activation_named(const std::string& name) {
  if (name == "gelu") return Activation::kGelu;
  if (name == "swiglu") return Activation::kSwiglu;
  require(name == "none", "unknown activation");
  return Activation::kNone;
}

template <int Width>
const Format* format_of_levels(int activation_bits) {
  // Where sums of byte products have only 16 bits, 8-bit levels would saturate them.
  if constexpr (Width == 4 || kWideByteSums)
    if (activation_bits == 8) return &kFormat<IntegerWeights<Width, InBytes>>;
  if constexpr (kFastShorts)
    if (activation_bits <= 16) return &kFormat<IntegerWeights<Width, InShorts>>;
  return &kFormat<IntegerWeights<Width, InFloats>>;
}

inline const Format* integer_format(int bits, int activation_bits) {
  if (bits == 16) return &kFormat<IntegerWeights<16, InShorts>>;
  require(bits == 8 || bits == 4, "levels must have 4, 8 or 16 bits");
  return bits == 8 ? format_of_levels<8>(activation_bits) : format_of_levels<4>(activation_bits);
}

inline Table table_of(const Matrix& m, const Array& array) {
  require(array.size(1) == 1 || array.size(1) == ceil_div(m.inputs, m.group),
          "a table of the groups has the wrong shape");
  return {array.data<char>(), array.size(1), int(array.view.itemsize)};
}

// (words, outputs, bits, group, scales, zeros, order, bias, w8a8). `w8a8` is None, or the input's
// scale and offset, which are 0 where each row has a scale of its own.
inline Matrix parse_matrix(PyObject* tuple, int inputs, int activation_bits, Arrays& arrays) {
  PyObject *words_object, *scales_object, *zeros, *order, *bias, *w8a8;
  Matrix m{};
  int bits;
  parse(tuple, "OiiiOOOOO", &words_object, &m.outputs, &bits, &m.group, &scales_object, &zeros,
        &order, &bias, &w8a8);
  require(0 < m.outputs && m.outputs < INT_MAX / 4, "the weights are empty");
  const Array& words = arrays.hold("a weight", words_object, "feHi",
                                   {kPlanes, m.strips(), kAny, kAny});
  require(words.size(3) * words.view.itemsize == kStepBytes, "a weight has the wrong shape");
  const bool is_scaled = words.format() == *kInt32;
  if (is_scaled) m.format = integer_format(bits, w8a8 == Py_None ? activation_bits : 8);
  else with_type(words.format(), [&](auto t) { m.format = &kFormat<FloatWeights<decltype(t)>>; });

  m.words = words.data<char>(), m.steps = words.size(2);
  require(0 < m.steps && m.steps < INT_MAX / 1024, "a weight has the wrong shape");
  m.inputs = m.steps * kPlanes * m.format->weights_per_word;
  require(m.inputs % kLeastBlock == 0, "a weight has the wrong shape");
  require(0 < m.group && m.group <= m.inputs && m.group % kLeastBlock == 0, "a group is not whole");
  for (m.block = m.format->longest_block; m.group < m.inputs && m.group % m.block;)
    m.block -= kLeastBlock;
  if (order == Py_None) {
    require(m.inputs == ceil_div(inputs, kLeastBlock) * kLeastBlock, "x has the wrong shape");
  } else {
    m.order = arrays.hold("the order", order, kInt32, {m.inputs}).data<int32_t>();
    require(*std::max_element(m.order, m.order + m.inputs) < inputs, "an input is outside x");
  }
  if (is_scaled) {
    const Array& scales = arrays.hold("scales", scales_object, "fe", {m.strips(), kAny, kStrip});
    m.scales = table_of(m, scales);
    m.zeros = table_of(m, arrays.hold("zeros", zeros, kUint8, {m.strips(), kAny, kStrip}));
  }
  if (const float* given = arrays.optional("the input's scale", w8a8, {2})) {
    require(is_scaled && bits == 8, "W8A8 has levels of 8 bits");
    m.input_scale = given[0], m.input_offset = given[1];
    m.rounding = m.input_scale ? Rounding::kStatic : Rounding::kDynamic;
  }
  m.bias = arrays.optional("a bias", bias, {m.outputs});
  return m;
}

inline bool encode_alike(const Matrix& a, const Matrix& b) {
  const auto key = [](const Matrix& m) {
    return std::tuple(m.format, m.inputs, m.block, !m.order, m.rounding, m.input_scale,
                      m.input_offset);
  };
  return key(a) == key(b) && (!a.order || std::equal(a.order, a.order + a.inputs, b.order));
}

// (inputs, (matrix, ...), (weight, bias, centres, eps), activation, residual, activation_bits). The
// last is the fewest bits to which a weight-only matrix may round its activations.
inline Linear parse_linear(PyObject* tuple, Arrays& arrays) {
  PyObject *matrices, *norm_weight, *norm_bias;
  const char* activation;
  int centres, residual, activation_bits;
  Linear op{};
  parse(tuple, "iO!(OOpf)spi", &op.inputs, &PyTuple_Type, &matrices, &norm_weight, &norm_bias,
        &centres, &op.norm_eps, &activation, &residual, &activation_bits);
  require(0 < op.inputs && op.inputs < INT_MAX / 4 && PyTuple_GET_SIZE(matrices) > 0,
          "the weights are empty");
  op.norm_weight = arrays.optional("the norm's weight", norm_weight, {op.inputs});
  op.norm_bias = arrays.optional("the norm's bias", norm_bias, {op.inputs});
  op.norm_centres = centres, op.activation = activation_named(activation), op.residual = residual;
  for (int i = 0; i < PyTuple_GET_SIZE(matrices); i++) {
    PyObject* matrix = PyTuple_GET_ITEM(matrices, i);
    op.matrices.push_back(parse_matrix(matrix, op.inputs, activation_bits, arrays));
    op.outputs += op.matrices[i].outputs;
    int first = 0;
    while (first < i && !encode_alike(op.matrices[first], op.matrices[i])) first++;
    op.encoded_by.push_back(first);
  }
  if (op.gated()) {
    require(op.matrices.size() == 2 && op.matrices[0].outputs == op.matrices[1].outputs,
            "SwiGLU takes two weights of one shape");
    op.outputs /= 2;
  }
  return op;
}
