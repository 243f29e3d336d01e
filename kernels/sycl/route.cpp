// Chooses each row's experts, and sorts the pairs by expert. One work-group does it all: its parts
// share out the rows, and then its lanes the experts, so the order needs no atomics.
KERNEL(const float* logits, const Span* spans, const int* owners, float* weights, int* places, int* sources, int* experts,
       int* runs, int* chosen, int* counts, int rows, int stride, int all_experts,
       int choices, int first_expert, int held, int run_count, int normalize) {
  for (int row = part(); row < rows; row += kParts) {
    const auto scores = [&](int at) {
      return lane_ids() + at < all_experts ? load(logits + int64_t(row) * stride + at) : Floats(-kInfinity);
    };
    const bool live = spans[owners[row]].has(row);
    float peak = 0.f, last = kInfinity, total = 0.f;
    int last_expert = -1;
    for (int choice = 0; choice < choices; ++choice) {
      // The best that comes after the last choice, in order of score and then of number.
      Floats best = -kInfinity;
      Ints which = all_experts - 1;
      for (int at = 0; at < all_experts; at += kLanes) {
        const Floats score = scores(at);
        const auto better = ((score < last) | ((score == last) & (lane_ids() + at > last_expert))) & (score > best);
        best = better ? score : best;
        which = better ? lane_ids() + at : which;
      }
      last = largest(best);
      last_expert = -largest(best == last ? -which : Ints(-all_experts));
      if (choice == 0) peak = last;
      const float weight = exponential(last - peak);
      const int local = last_expert - first_expert;
      total += weight;
      if (leader()) {
        weights[row * choices + choice] = weight;
        chosen[row * choices + choice] = live && local >= 0 && local < held ? local : -1;
      }
    }
    Floats mass = 0.f;
    for (int at = 0; at < all_experts; at += kLanes) mass += exponential(scores(at) - peak);
    // A logit that is not finite is never chosen, so it has to reach the weights this way.
    const float whole = sum(mass), divisor = normalize ? total + (whole - whole) : whole;
    for (int choice = 0; leader() && choice < choices; ++choice) weights[row * choices + choice] /= divisor;
  }
  barrier();

#define SHARE(index, count) for (int index = part() * kLaneStep + first_lane(); index < (count); index += kParts * kLaneStep)
  const int pairs = rows * choices;
  SHARE(pair, pairs) places[pair] = experts[pair] = -1, sources[pair] = 0;
  SHARE(at, 3 * run_count) runs[at] = 0;
  SHARE(expert, held) {
    int count = 0;
    for (int pair = 0; pair < pairs; ++pair) count += chosen[pair] == expert;
    counts[expert] = count;
  }
  barrier();
  SHARE(expert, held) {
    if (!counts[expert]) continue;
    int place = 0, run = 0;
    for (int earlier = 0; earlier < expert; ++earlier) place += counts[earlier], run += counts[earlier] > 0;
    runs[3 * run] = expert, runs[3 * run + 1] = place, runs[3 * run + 2] = counts[expert];
    for (int pair = 0; pair < pairs; ++pair)
      if (chosen[pair] == expert) places[pair] = place, sources[place] = pair / choices, experts[place++] = expert;
  }
#undef SHARE
}
