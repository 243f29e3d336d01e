// Penalties, temperature, top-k, top-p and min-p, then Gumbel-max. A work-group takes one row.
// Gives -1 for a row with a logit that is not finite.
#include "sampling.hpp"

// The highest cut for which the tokens at or above it weigh `wanted` or more. Found by bisection,
// which ends once the two bounds are one token apart. `low` must weigh enough.
template <class Weigh>
INLINE float find_cut(const float* scores, int count, float low, float peak, float wanted, Weigh weigh) {
  float high = peak + 1e-6f * __builtin_fabsf(peak) + 1e-30f;
  int low_count = count + 1, high_count = 0;
  while (low_count - high_count > 1) {
    const float middle = 0.5f * low + 0.5f * high;
    if (!(low < middle && middle < high)) break;
    Floats weight = 0.f;
    Ints above = 0;
    OVER_TOKENS(at) {
      const auto kept = load(scores + at) >= middle;
      weight += kept ? weigh(at) : Floats(0.f);
      above += kept ? Ints(1) : Ints(0);
    }
    const int total = group_sum(above);
    if (group_sum(weight) >= wanted) low = middle, low_count = total;
    else high = middle, high_count = total;
  }
  return low;
}

KERNEL(const float* logits, const Settings* all_settings, const Span* spans, const int* owners, const int* tokens,
       const int* masked, const int* masks, int mask_stride,
       int* histories, float* all_scores, float* all_spare, int* samples, int count, int stride,
       int history_stride) {
  const int64_t row = group_id();
  const Span span = spans[owners[row]];
  if (!span.has(row)) return;
  const Settings settings = all_settings[span.slot];
  const int* mask = masked && masked[row] ? masks + row * mask_stride : nullptr;
  const Scores own{settings, all_scores + row * stride, 0, count, span.position(row)};
  float* spare = all_spare + row * stride;

  float cut, top;
  const float peak = own.fill(logits + row * stride, tokens + row, mask, histories + int64_t(span.slot) * history_stride,
                              span.start, reinterpret_cast<int*>(spare), &cut);
  const bool filters = !own.greedy() && peak < kInfinity;
  if (filters && settings.top_k > 0 && settings.top_k < count)
    cut = find_cut(own.scores, count, cut, peak, settings.top_k, [](int) { return Floats(1.f); });
  if (filters && settings.top_p < 1.f) {
    Floats mass = 0.f;
    OVER_TOKENS(at) {
      const Floats weight = own.weight(at, cut, peak);
      store(spare + at, weight);
      mass += weight;
    }
    const float wanted = greater(settings.top_p * group_sum(mass), 1e-30f);
    cut = find_cut(own.scores, count, cut, peak, wanted, [&](int at) { return load(spare + at); });
  }
  const int token = peak < kInfinity ? own.choose(cut, peak, &top) : -1;
  if (part() == 0 && leader()) samples[row] = token;
}
