// Causal attention over a paged cache. A work-group takes kRows rows of kHeads query heads that
// share a KV head, and one split of the context, so each key and value is read once for all of them.
// It goes chunk by chunk: parts share out tokens for the scores, then queries for the softmax,
// then channels for the values. merge.cpp joins the splits.
using CacheTile = Tile<Cache, kHead>;
constexpr int kPadded = CacheTile::kPadded, kVectors = kPadded / kLanes;
constexpr int kQueries = kRows * kHeads;
constexpr int kChunk = greater(kParts, 4) * kLanes;
// With few queries, several sums run side by side to hide the latency of a multiply-add.
constexpr int kChains = kParts == 1 && kQueries < 4 ? 4 : 1;
constexpr int kWanted = kParts > 1 ? 1 : kQueries <= 4 ? 4 : 2;
constexpr int kSpan = kVectors % kWanted == 0 ? kWanted : 1;

INLINE void score_tile(const Cache* keys, const float* queries, const uint8_t* next, Floats* scores) {
  Floats chains[kQueries][kChains] = {};
  _Pragma("unroll 2") for (int channel = 0; channel < kPadded; channel += 4) {
    // The tile's values and the keys after them arrive while these keys are used.
    UNROLL for (int at = 0; at < 4 * kLanes * int(sizeof(Cache)); at += 64) {
      prefetch(reinterpret_cast<const uint8_t*>(keys + (kPadded + channel) * kLanes) + at);
      prefetch(next + channel * kLanes * sizeof(Cache) + at);
    }
    UNROLL for (int step = 0; step < 4; ++step) {
      const Floats key = load(keys + (channel + step) * kLanes);
      UNROLL for (int query = 0; query < kQueries; ++query)
        chains[query][step % kChains] += key * queries[query * kPadded + channel + step];
    }
  }
  UNROLL for (int query = 0; query < kQueries; ++query) {
    scores[query] = chains[query][0];
    UNROLL for (int chain = 1; chain < kChains; ++chain) scores[query] += chains[query][chain];
  }
}

KERNEL(const float* all_queries, const Span* spans, const int* page_table, uint8_t* pool, float* partials,
       int heads, int kv_heads, int widest, int row_base, int splits, int table_stride, int page_tiles,
       int first_position, float scale) {
  LOCAL(float, queries, kQueries * kPadded);
  LOCAL(float, outputs, kQueries * kPadded);
  LOCAL(float, weights, kQueries * kChunk);
  LOCAL(float, peaks, kQueries);
  LOCAL(float, masses, kQueries);
  LOCAL(float, fades, kQueries);

  const int row_blocks = divide_up(widest, kRows), head_blocks = heads / kHeads;
  int rest = group_id();
  const auto next = [&](int count) { const int index = rest % count; rest /= count; return index; };
  const int first_row = next(row_blocks) * kRows, split = next(splits), first_head = next(head_blocks) * kHeads;
  const Span span = spans[rest];
  if (first_row >= span.count) return;
  const auto row_of = [&](int query) { return lesser(first_row + query / kHeads, span.count - 1); };
  const auto index_of = [&](int query) {
    return int64_t(span.first - row_base + row_of(query)) * heads + first_head + query % kHeads;
  };

  for (int query = part(); query < kQueries; query += kParts) {
    for (int at = 0; at < kPadded; at += kLanes) {
      store(queries + query * kPadded + at, load(all_queries + index_of(query) * kPadded + at) * scale);
      store(outputs + query * kPadded + at, Floats(0.f));
    }
    peaks[query] = -3e38f, masses[query] = 0.f;
  }
  barrier();

  const Pages<Cache, kHead> pages{pool, page_table + int64_t(span.slot) * table_stride, kv_heads,
                                  first_head / (heads / kv_heads), page_tiles};
  const int length = span.start + row_of(kQueries - 1) + 1;
  const int share = round_up(divide_up(length, splits), kChunk), end = lesser(length, (split + 1) * share);
  for (int chunk = split * share; chunk < end; chunk += kChunk) {
    const int tokens = lesser(kChunk, end - chunk);

    for (int at = part() * kLanes; at < tokens; at += kParts * kLanes) {
      const CacheTile tile = pages.tile(chunk + at);
      Floats scores[kQueries];
      score_tile(tile.keys(), queries, pages.tile(lesser(chunk + at + kLanes, end - 1)).bytes, scores);
      const Ints positions = lane_ids() + (chunk + at);
      UNROLL for (int query = 0; query < kQueries; ++query) {
        if constexpr (CacheTile::kScaled) scores[query] *= load(tile.key_scales());
        const auto seen = (positions >= first_position) & (positions <= span.start + row_of(query));
        store(weights + query * kChunk + at, seen ? scores[query] : Floats(-kInfinity));
      }
    }
    barrier();

    for (int query = part(); query < kQueries; query += kParts) {
      float* row = weights + query * kChunk;
      const float old_peak = peaks[query], old_mass = masses[query];
      Floats tops = old_peak, mass = 0.f;
      for (int at = 0; at < tokens; at += kLanes) tops = greater(tops, load(row + at));
      const float peak = largest(tops), fade = exponential(old_peak - peak);
      for (int at = 0; at < tokens; at += kLanes) {
        Floats weight = exponential(load(row + at) - peak);
        mass += weight;
        if constexpr (CacheTile::kScaled) weight *= load(pages.tile(chunk + at).value_scales());
        store(row + at, weight);
      }
      const float total = old_mass * fade + sum(mass);
      if (leader()) peaks[query] = peak, masses[query] = total, fades[query] = fade;
    }
    barrier();

    for (int channel = part() * kSpan * kLanes; channel < kPadded; channel += kParts * kSpan * kLanes) {
      Floats sums[kQueries][kSpan];
      UNROLL for (int query = 0; query < kQueries; ++query)
        UNROLL for (int v = 0; v < kSpan; ++v)
          sums[query][v] = load(outputs + query * kPadded + channel + v * kLanes) * fades[query];
      for (int at = 0; at < tokens; at += kLanes) {
        const Cache* values = pages.tile(chunk + at).values() + channel;
        const int stop = lesser(kLanes, tokens - at);
        _Pragma("nounroll") for (int token = greater(0, first_position - chunk - at); token < stop; ++token)
          UNROLL for (int v = 0; v < kSpan; ++v) {
            const Floats value = load(values + token * kPadded + v * kLanes);
            UNROLL for (int query = 0; query < kQueries; ++query)
              sums[query][v] += value * weights[query * kChunk + at + token];
          }
      }
      UNROLL for (int query = 0; query < kQueries; ++query)
        UNROLL for (int v = 0; v < kSpan; ++v) store(outputs + query * kPadded + channel + v * kLanes, sums[query][v]);
    }
    barrier();
  }

  for (int query = part(); query < kQueries && first_row + query / kHeads < span.count; query += kParts) {
    float* partial = partials + (index_of(query) * splits + split) * (kPadded + 2);
    for (int at = 0; at < kPadded; at += kLanes) store(partial + at, load(outputs + query * kPadded + at));
    if (leader()) partial[kPadded] = peaks[query], partial[kPadded + 1] = masses[query];
  }
}
