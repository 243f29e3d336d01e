// sample.cpp for a vocabulary that is split over ranks. It runs in stages, with an all-reduce after
// each, and a work-group takes one row:
//   0       scores; posts the peak
//   1 to 3  top-k, and 4 to 6 top-p: each posts a histogram of the next bits of the cut
//   7       posts this rank's choice
//   8       takes the best choice
// A row that needs no filter ignores its histograms, so the host may leave those all-reduces out.
#include "sampling.hpp"
constexpr int kBins = 2048;
struct Search { float peak, cut, wanted; uint32_t prefix; };

// Unsigned numbers in the order of the scores.
INLINE Words key_of(Floats score) { return bits_of(score) ^ (convert<uint32_t>(convert<int32_t>(bits_of(score)) >> 31) | 0x80000000); }
INLINE float score_of(uint32_t key) { return __builtin_bit_cast(float, key >> 31 ? key ^ 0x80000000 : ~key); }
constexpr int shift_of(int level) { return level == 0 ? 21 : level == 1 ? 10 : 0; }

// Finds the bin in which the weight from the top reaches what is wanted.
INLINE void narrow(Search& search, const float* bins, int level, const Settings& settings, bool by_mass) {
  if (level == 0) {
    Floats total = 0.f;
    for (int at = 0; at < kBins; at += kLanes) total += load(bins + at);
    search.wanted = by_mass ? greater(settings.top_p * sum(total), 1e-30f) : float(settings.top_k);
    search.prefix = 0;
  }
  int found = 0;
  float above = 0.f, above_found = 0.f;
  for (int bin = kBins - 1; bin >= 0 && above < search.wanted; --bin)
    if (bins[bin] > 0.f) found = bin, above_found = above, above += bins[bin];
  search.wanted -= above_found;
  search.prefix |= uint32_t(found) << shift_of(level);
  if (level == 2) search.cut = greater(search.cut, score_of(search.prefix));
}

// Weights are summed as integers, so that the order of the atomics cannot matter.
INLINE void post_bins(const Scores& own, const Search& search, int level, bool by_mass, int* sums, float* bins) {
  const int count = own.count, shift = shift_of(level);
  const uint32_t known = level == 0 ? 0 : ~0u << shift_of(level - 1);
  const auto weight = [&](int at) {
    const Floats score = load(own.scores + at);
    const auto inside = ((key_of(score) ^ search.prefix) & known) == 0 & (score >= search.cut);
    return inside ? (by_mass ? own.weight(at, search.cut, search.peak) : Floats(1.f)) : Floats(0.f);
  };
  for (int at = part() * kLanes; at < kBins; at += kParts * kLanes) store_raw(sums + at, Ints(0));
  Floats total = 0.f;
  OVER_TOKENS(at) total += weight(at);
  const float mass = group_sum(total), unit = by_mass ? greater(mass, 1e-25f) * 0x1p-30f : 1.f;
  barrier();
  OVER_TOKENS(at) {
    const Floats amounts = nearest(weight(at) / unit);
    if (largest(amounts) == 0.f) continue;
    const Words places = (key_of(load(own.scores + at)) & ~known) >> shift;
    for_lanes<float>(amounts, [&](int lane, float amount) {
      if (amount > 0.f) add_to(sums + lane_of<uint32_t>(places, lane), int(amount));
    });
  }
  barrier();
  for (int at = part() * kLanes; at < kBins; at += kParts * kLanes) store(bins + at, convert<float>(load_raw(sums + at)) * unit);
}

KERNEL(const float* logits, const Settings* all_settings, const Span* spans, const int* owners, const int* tokens,
       const int* masked, const int* masks, int mask_stride,
       int* histories, float* all_scores, float* all_spare, Search* searches, float* all_posts,
       float* all_bins, int* samples, int first, int count, int stride,
       int history_stride, int rank, int ranks, int stage) {
  LOCAL(int, sums, kBins);
  const int64_t row = group_id();
  const Span span = spans[owners[row]];
  if (!span.has(row)) return;
  const Settings settings = all_settings[span.slot];
  const int* mask = masked && masked[row] ? masks + row * mask_stride : nullptr;
  const Scores own{settings, all_scores + row * stride, first, count, span.position(row)};
  const bool writer = part() == 0 && leader();
  float* posts = all_posts + row * 2 * ranks;
  float* bins = all_bins + row * kBins;
  const auto post = [&](float value, int token) {
    for (int other = 0; writer && other < ranks; ++other)
      posts[2 * other] = other == rank ? value : 0.f, posts[2 * other + 1] = other == rank ? token : 0;
  };
  const auto winner = [&] {
    int best = 0;
    for (int other = 1; other < ranks; ++other) best = posts[2 * other] > posts[2 * best] ? other : best;
    return posts + 2 * best;
  };

  float top;
  if (stage == 0) {
    top = own.fill(logits + row * stride, tokens + row, mask, histories + int64_t(span.slot) * history_stride,
                   span.start, reinterpret_cast<int*>(all_spare + row * stride), &top);
    return post(top, 0);
  }
  Search search = stage == 1 ? Search{*winner(), -3e38f, 0.f, 0} : searches[row];
  const bool finite = search.peak < kInfinity;
  const auto filters = [&](int at) {
    return at >= 1 && at <= 6 && finite && !own.greedy() && (at <= 3 ? settings.top_k > 0 : settings.top_p < 1.f);
  };
  if (filters(stage - 1)) narrow(search, bins, (stage - 2) % 3, settings, stage > 4);
  barrier();
  if (writer) searches[row] = search;
  if (filters(stage)) post_bins(own, search, (stage - 1) % 3, stage > 3, sums, bins);
  if (stage == 7 && finite) {
    const int token = own.choose(search.cut, search.peak, &top);
    post(top, token);
  }
  if (stage == 8 && writer) samples[row] = finite ? int(winner()[1]) : -1;
}
