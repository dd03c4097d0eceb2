// Which kernel runs a Linear.
#pragma once

#include <functional>

#include "fixed_int8.h"
#include "fixed_linear.h"
#include "int8.h"
#include "linear.h"
#include "stream.h"

// Whether fixed point is faster. Where the CPU multiplies bfloat16 itself, it needs no conversion.
constexpr bool kFixedBeatsBFloat16 = kFixedBeatsFloats && Pairs::kPerWord == 1;

// From this many tokens on, 16 lanes in fixed point cost less than a stream of floats.
constexpr int kFixedPointRows = 11;

using Run = std::function<void(Pool&)>;

template <class Kernel>
Run running(const Linear& op) {
  return [op](Pool& pool) { Kernel(op).run(pool); };
}

// `rounding` is the model's dtype, as in arrays.h. A kernel may round operands to its precision.
inline Run packed_kernel(const Linear& op, char rounding) {
  const bool faster = rounding == 'H' ? kFixedBeatsBFloat16 : kFixedBeatsFloats;
  // With few tokens the cost is in widening the weights, which is quickest to integers.
  if (rounding != 'f' && (faster || op.rows <= 8) && FixedInt8Kernel::suits(op))
    return [kernel = FixedInt8Kernel(op)](Pool& pool) { kernel.run(pool); };
  return rounding == 'H' ? running<Int8Kernel<Pairs>>(op) : running<Int8Kernel<Floats>>(op);
}

template <class A, class T>
Run float_kernel(const Linear& op) {
  // A token costs 1.5 times as much in the stream kernel as in a panel's lane, but a panel pays for
  // its empty lanes too. One column of 512-bit floats waits on its broadcasts, and takes most of
  // the time of two.
  const bool starved = kLanes == 16 && A::kPerWord == 1 && op.rows <= kLanes;
  if (starved || 3 * op.rows < 2 * kLanes * ceil_div(op.rows, kLanes))
    return running<StreamKernel<A, T>>(op);
  return running<LinearKernel<A, T>>(op);
}

template <class T>
Run float_kernel(const Linear& op, char rounding) {
  const auto has_units = [](const Projection& p) { return p.scales; };
  if constexpr (kFixedBeatsBFloat16 && std::is_same_v<T, BFloat16>) {
    if (std::all_of(op.projections.begin(), op.projections.end(), has_units))
      return op.rows < kFixedPointRows ? running<StreamKernel<Floats, T>>(op)
                                       : running<FixedKernel>(op);
  }
  if (rounding == 'H' && op.inputs % Fastest<T>::kPerWord == 0)
    return float_kernel<Fastest<T>, T>(op);
  return float_kernel<Floats, T>(op);
}
