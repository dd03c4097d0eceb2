// Working memory, and loops whose length the compiler knows.
#pragma once

#include <memory>

#include "simd.h"

// Memory that a thread keeps between calls. Growing it loses what it held.
class Scratch {
 public:
  Vec* reserve(size_t vectors) {
    if (vectors > size_) data_.reset(new Slot[vectors]), size_ = vectors;
    return reinterpret_cast<Vec*>(data_.get());
  }

 private:
  struct Slot { Vec v; };
  std::unique_ptr<Slot[]> data_;
  size_t size_ = 0;
};

// Calls f with `n` as a compile-time constant in 1..Max.
template <int Max, class F>
INLINE void with_constant(int n, F f) {
  if constexpr (Max > 1) {
    if (n < Max) return with_constant<Max - 1>(n, f);
  }
  f(std::integral_constant<int, Max>{});
}

// Cuts `total` things into the fewest parts of at most `most`, as evenly as it can.
struct EvenParts {
  int total, count;

  EvenParts(int total, int most) : total(total), count(ceil_div(total, most)) {}
  int first(int part) const { return part * (total / count) + std::min(part, total % count); }
  int size(int part) const { return total / count + (part < total % count); }
};
