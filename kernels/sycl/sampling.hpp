// What the sampling kernels share. Settings mirrors SETTINGS in ops/sample.py.
struct Settings {
  float temperature, top_p, min_p, presence, frequency, repetition;
  int top_k, prompt_length;
  uint32_t seed_low, seed_high;
};

template <class T>
INLINE T mix(T x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

// Gumbel noise that depends on the seed, the position to be predicted and the token alone.
INLINE Floats noise(const Settings& settings, int position, Ints tokens) {
  const uint32_t key = mix(mix(settings.seed_low + 0x9e3779b9u) + position);
  const Words hash = mix(mix(convert<uint32_t>(tokens) + key) ^ mix(key + settings.seed_high));
  const Floats uniform = (convert<float>(convert<int32_t>(hash >> 9)) + 0.5f) * 0x1p-23f;
  return -logarithm(-logarithm(uniform));
}

#define OVER_TOKENS(at) for (int at = part() * kLanes; at < count; at += parts() * kLanes)

// One row's scores for the tokens from `first` to `first + count`. The whole work-group uses it.
struct Scores {
  Settings settings;
  float* scores;
  int first, count, position;

  INLINE bool greedy() const { return settings.temperature == 0.f; }

  // Applies penalties and temperature, and notes the row's token in its slot's history. `tokens`
  // points at that token, and `mask`, if any, has a bit for each token that is allowed.
  // Gives the highest score, or infinity if a logit is not finite.
  INLINE float fill(const float* logits, const int* tokens, const int* mask, int* history, int start,
                    int* repeats, float* lowest) const {
    if (part() == 0 && leader()) history[position] = *tokens;
    const bool penalized = settings.presence != 0.f || settings.frequency != 0.f || settings.repetition != 1.f;
    if (penalized) {
      OVER_TOKENS(at) store(scores + at, Floats(0.f)), store_raw(repeats + at, Ints(0));
      barrier();
      for (int at = part() * kLaneStep + first_lane(); at <= position; at += parts() * kLaneStep) {
        const int token = (at < start ? history[at] : tokens[at - position]) - first;
        if (token < 0 || token >= count) continue;
        scores[token] = 1.f;
        if (at >= settings.prompt_length) add_to(repeats + token, 1);
      }
      barrier();
    }

    Words magnitude = 0;
    Floats highs = -kInfinity, lows = -kInfinity;
    OVER_TOKENS(at) {
      const auto real = lane_ids() + at < count;
      Floats score = real ? load(logits + at) : Floats(0.f);
      magnitude = greater(magnitude, magnitude_bits(score));
      if (penalized) {
        const Floats times = convert<float>(load_raw(repeats + at));
        const Floats damped = score > 0.f ? score / settings.repetition : score * settings.repetition;
        score = load(scores + at) > 0.f ? damped : score;
        score -= times * settings.frequency + lesser(times, Floats(1.f)) * settings.presence;
      }
      if (!greedy()) score /= settings.temperature;
      score = clamp(score, -1e37f, 1e37f);
      lows = greater(lows, -score);
      const int allowed = mask ? mask[(first + at) / 32] >> (first + at) % 32 : -1;
      score = real & ((Ints(allowed) >> lane_ids() & 1) != 0) ? score : Floats(-kInfinity);
      highs = greater(highs, score);
      store(scores + at, score);
    }
    *lowest = -group_largest(lows);
    const float peak = group_largest(highs);
    return group_largest(magnitude) >= 0x7f800000 ? kInfinity : peak;
  }

  // Each token's share of probability, relative to the peak's.
  INLINE Floats weight(int at, float cut, float peak) const {
    const Floats score = load(scores + at);
    return score >= cut ? exponential(greater(score - peak, Floats(-80.f))) : Floats(0.f);
  }

  // Gumbel-max among the tokens at or above the cut. `top` gets the winning value.
  INLINE int choose(float cut, float peak, float* top) const {
    if (greedy()) cut = peak;
    else if (settings.min_p > 0.f) cut = greater(cut, peak + logarithm(settings.min_p));
    Floats best = -kInfinity;
    Ints choice = 0;
    OVER_TOKENS(at) {
      Floats score = load(scores + at);
      const auto kept = score >= cut;
      if (!greedy()) {
        if (largest(score) < cut) continue;  // spares the logarithms for most of the vocabulary
        score = score - peak + noise(settings, position + 1, lane_ids() + (first + at));
      }
      const auto better = kept & (score > best);
      best = better ? score : best;
      choice = better ? lane_ids() + at : choice;
    }
    *top = group_largest(best);
    return first - group_largest(best == *top ? -choice : Ints(-count));  // the first of equals
  }
};
