// Penalties, temperature, top-k, top-p and min-p, then Gumbel-max. A work-group takes one row.
// Gives -1 for a row with a logit that is not finite.
#define OVER_TOKENS(at) for (int at = part() * kLanes; at < vocabulary; at += kParts * kLanes)

// The highest cut for which the tokens at or above it weigh `wanted` or more. Found by bisection,
// which ends once the two bounds are one token apart. `low` must weigh enough.
template <class Weigh>
INLINE float find_cut(const float* scores, int vocabulary, float low, float peak, float wanted, Weigh weigh) {
  float high = peak + 1e-6f * __builtin_fabsf(peak) + 1e-30f;
  int low_count = vocabulary + 1, high_count = 0;
  while (low_count - high_count > 1) {
    const float middle = 0.5f * low + 0.5f * high;
    if (!(low < middle && middle < high)) break;
    Floats weight = 0.f;
    Ints count = 0;
    OVER_TOKENS(at) {
      const auto kept = load(scores + at) >= middle;
      weight += kept ? weigh(at) : Floats(0.f);
      count += kept ? Ints(1) : Ints(0);
    }
    const int total = group_sum(count);
    if (group_sum(weight) >= wanted) low = middle, low_count = total;
    else high = middle, high_count = total;
  }
  return low;
}

KERNEL(const float* logits, const Settings* all_settings, const Span* spans, const int* tokens,
       int* histories, float* all_scores, float* all_spare, int* samples, int vocabulary, int stride,
       int span_rows, int history_stride) {
  const int row = group_id(), offset = row % span_rows;
  const Span span = spans[row / span_rows];
  if (offset >= span.count) return;
  const Settings settings = all_settings[span.slot];
  const int position = span.start + offset;
  logits += int64_t(row) * stride;
  float* scores = all_scores + int64_t(row) * stride;
  float* spare = all_spare + int64_t(row) * stride;
  int* counts = reinterpret_cast<int*>(spare);
  int* history = histories + int64_t(span.slot) * history_stride;
  const bool writer = part() == 0 && leader();
  if (writer) history[position] = tokens[row];

  const bool penalized = settings.presence != 0.f || settings.frequency != 0.f || settings.repetition != 1.f;
  if (penalized) {
    OVER_TOKENS(at) store(scores + at, Floats(0.f)), store_raw(counts + at, Ints(0));
    barrier();
    for (int at = part() * kLanes + first_lane(); at <= position; at += kParts * kLaneStep) {
      const int token = at < span.start ? history[at] : tokens[row - position + at];
      if (token < 0) continue;  // a draft that was not finite
      scores[token] = 1.f;
      if (at >= settings.prompt_length) count_up(counts + token);
    }
    barrier();
  }

  const bool greedy = settings.temperature == 0.f;
  Words magnitude = 0;
  Floats highs = -kInfinity, lows = -kInfinity;
  OVER_TOKENS(at) {
    const auto real = lane_ids() + at < vocabulary;
    Floats score = real ? load(logits + at) : Floats(0.f);
    magnitude = greater(magnitude, magnitude_bits(score));
    if (penalized) {
      const Floats count = convert<float>(load_raw(counts + at));
      const Floats damped = score > 0.f ? score / settings.repetition : score * settings.repetition;
      score = load(scores + at) > 0.f ? damped : score;
      score -= count * settings.frequency + lesser(count, Floats(1.f)) * settings.presence;
    }
    if (!greedy) score /= settings.temperature;
    score = clamp(score, -1e37f, 1e37f);
    lows = greater(lows, -score);
    score = real ? score : Floats(-kInfinity);
    highs = greater(highs, score);
    store(scores + at, score);
  }
  if (group_largest(magnitude) >= 0x7f800000) {
    if (writer) samples[row] = -1;
    return;
  }

  const float peak = group_largest(highs);
  float cut = greedy ? peak : -group_largest(lows);
  if (!greedy && settings.top_k > 0 && settings.top_k < vocabulary)
    cut = find_cut(scores, vocabulary, cut, peak, settings.top_k, [](int) { return Floats(1.f); });
  if (!greedy && settings.top_p < 1.f) {
    Floats mass = 0.f;
    OVER_TOKENS(at) {
      const Floats score = load(scores + at);
      const Floats weight = score >= cut ? exponential(greater(score - peak, Floats(-80.f))) : Floats(0.f);
      store(spare + at, weight);
      mass += weight;
    }
    const float wanted = greater(settings.top_p * group_sum(mass), 1e-30f);
    cut = find_cut(scores, vocabulary, cut, peak, wanted, [&](int at) { return load(spare + at); });
  }
  if (!greedy && settings.min_p > 0.f) cut = greater(cut, peak + logarithm(settings.min_p));

  Floats best = -kInfinity;
  Ints choice = 0;
  OVER_TOKENS(at) {
    Floats score = load(scores + at);
    const auto kept = score >= cut;
    if (!greedy) {
      if (largest(score) < cut) continue;  // spares the logarithms for most of the vocabulary
      score = score - peak + noise(settings, position + 1, lane_ids() + at);
    }
    const auto better = kept & (score > best);
    best = better ? score : best;
    choice = better ? lane_ids() + at : choice;
  }
  const float top = group_largest(best);
  const int token = -group_largest(best == top ? -choice : Ints(-vocabulary));  // the first of equals
  if (writer) samples[row] = token;
}
#undef OVER_TOKENS
