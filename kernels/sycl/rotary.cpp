// QK norm, rotary and the KV write. A work-group of one sub-group takes one head of one row.
using CacheTile = Tile<Cache, kHead>;
constexpr int kPadded = CacheTile::kPadded;

INLINE void normalize(float* head, const float* weight, float epsilon) {
  Floats squares = 0.f;
  for (int at = 0; at < kPadded; at += kLanes) squares += load(head + at) * load(head + at);
  const float factor = inverse_root(sum(squares) / kHead + epsilon);
  UNROLL_ON_GPU for (int at = 0; at + kLanes <= kHead; at += kLanes) store(head + at, load(head + at) * factor * load(weight + at));
  SPREAD(rest, kHead % kLanes) head[kPadded - kLanes + rest] = head[kPadded - kLanes + rest] * factor * weight[kPadded - kLanes + rest];
  barrier();
}

INLINE void rotate(float* head, const float* cosines) {
  constexpr int kHalf = kRotary / 2;
  const float* sines = cosines + kRotary;
  constexpr int kWhole = kHalf / kLanes * kLanes;
  UNROLL_ON_GPU for (int at = 0; at < kWhole; at += kLanes) {
    const Floats low = load(head + at), high = load(head + kHalf + at);
    store(head + at, low * load(cosines + at) - high * load(sines + at));
    store(head + kHalf + at, high * load(cosines + kHalf + at) + low * load(sines + kHalf + at));
  }
  SPREAD(rest, kHalf - kWhole) {
    const int at = kWhole + rest;
    const float low = head[at], high = head[kHalf + at];
    head[at] = low * cosines[at] - high * sines[at];
    head[kHalf + at] = high * cosines[kHalf + at] + low * sines[kHalf + at];
  }
  barrier();
}

// An FP8 cache scales each token of each head to the type's range. Returns the factor to apply.
INLINE float fit(const float* head, float* scale) {
  if constexpr (!CacheTile::kScaled) return 1.f;
  Words bits = bits_of(Floats(1e-20f));
  for (int at = 0; at < kPadded; at += kLanes) bits = greater(bits, magnitude_bits(load(head + at)));
  const float size = largest_magnitude(bits);
  if (leader()) *scale = size / kLargest<Cache>;
  return kLargest<Cache> / size;
}

KERNEL(const float* q, const float* k, const float* v, const float* q_norm, const float* k_norm, const float* v_norm,
       const float* angles, const Span* spans, const int* owners, const int* page_table, uint8_t* pool, float* queries,
       int stride, int q_stride, int heads, int kv_heads, int table_stride,
       int page_tiles, float epsilon) {
  LOCAL(float, head, kPadded);
  const int row = group_id() / (heads + kv_heads), index = group_id() % (heads + kv_heads);
  const Span span = spans[owners[row]];
  if (!span.has(row)) return;

  const auto fetch = [&](const float* from) {
    from += int64_t(row) * stride;
    barrier();
    Floats runs[greater(kHead / kLanes, 1)];
    if constexpr (kHead >= kLanes) load_many<kHead / kLanes>(from, runs);
    UNROLL for (int run = 0; run < kHead / kLanes; ++run) store(head + run * kLanes, runs[run]);
    if constexpr (kHead < kPadded)
      SPREAD(rest, kLanes) {
        const int at = kPadded - kLanes + rest;
        head[at] = at < kHead ? from[at] : 0.f;
      }
    barrier();
  };
  const bool is_query = index < heads;
  const int kv_head = index - heads;
  const float* norm = is_query ? q_norm : k_norm;
  fetch(is_query ? q + index * q_stride : k + kv_head * kHead);
  if (norm && !kNormAfter) normalize(head, norm, epsilon);
  if constexpr (kRotary > 0) rotate(head, angles + int64_t(row) * 2 * kRotary);
  if (norm && kNormAfter) normalize(head, norm, epsilon);

  if (is_query) {
    for (int at = 0; at < kPadded; at += kLanes)
      store(queries + (int64_t(row) * heads + index) * kPadded + at, load(head + at));
    return;
  }
  const int position = span.position(row), token = position % kLanes;
  const CacheTile tile =
      Pages<Cache, kHead>{pool, page_table + int64_t(span.slot) * table_stride, kv_heads, kv_head, page_tiles}.tile(position);
  float factor = fit(head, tile.key_scales() + token);
  for (int at = 0; at < kPadded; at += kLanes)
    for_lanes<uint32_t>(encode<Cache>(load(head + at) * factor), [&](int lane, uint32_t bits) {
      reinterpret_cast<Raw<Cache>*>(tile.keys())[(at + lane) * kLanes + token] = bits;
    });
  fetch(v + kv_head * kHead);
  if (v_norm) normalize(head, v_norm, epsilon);
  factor = fit(head, tile.value_scales() + token);
  for (int at = 0; at < kPadded; at += kLanes) store(tile.values(token, at), load(head + at) * factor);
}
