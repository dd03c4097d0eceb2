// The likeliest token of a row of logits, and its log-probability.
#pragma once

#include <cmath>

#include "simd.h"

inline void greedy(const float* logits, int vocab, int32_t* token, float* logprob) {
  constexpr int kStretch = 32 * kLanes;
  float best = -INFINITY;
  int best_stretch = 0;
  for (int first = 0; first < vocab; first += kStretch) {
    Vec top = splat(-INFINITY);
    for (int i = first; i < std::min(first + kStretch, vocab); i += kLanes)
      top = vmax(keep_first(vocab - i, load(logits + i, vocab - i), -INFINITY), top);
    if (const float value = max_lanes(top); value > best) best = value, best_stretch = first;
  }
  *token = (std::find(logits + best_stretch, logits + vocab, best) - logits) % vocab;

  Vec total{}, poison{};
  for (int first = 0; first < vocab; first += kStretch) {
    Vec part{};  // or the best token's lane would absorb its smallest terms
    for (int i = first; i < std::min(first + kStretch, vocab); i += kLanes) {
      const Vec x = load(logits + i, vocab - i);
      part += keep_first(vocab - i, pow2((x - best) * kLog2E), 0);
      poison += x * 0;  // NaN for any logit that is not finite
    }
    total += part;
  }
  *logprob = -std::log(sum_lanes(total + poison));
}
