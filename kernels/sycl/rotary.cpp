// QK norm, rotary and the KV write. A work-group of one sub-group takes one head of one row.
#include "hadamard.hpp"
#include "kv_cache.hpp"
constexpr int kWholeRuns = kHead / kLanes * kLanes;  // the channels in whole runs of sixteen

INLINE void normalize(float* head, const float* weight, float epsilon) {
  Floats squares = 0.f;
  for (int at = 0; at < kPadded; at += kLanes) squares += load(head + at) * load(head + at);
  const float factor = inverse_root(sum(squares) / kHead + epsilon);
  UNROLL_ON_GPU for (int at = 0; at + kLanes <= kHead; at += kLanes) store(head + at, load(head + at) * factor * load(weight + at));
  SPREAD(rest, kHead % kLanes) head[kWholeRuns + rest] = head[kWholeRuns + rest] * factor * weight[kWholeRuns + rest];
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

// Rounds a key or a value to the cache's codes, in place, and returns the scale of those codes.
INLINE float quantize(Floats (&runs)[kRuns]) {
  Words bits = bits_of(Floats(1e-20f));
  UNROLL for (int run = 0; run < kRuns; ++run) bits = greater(bits, magnitude_bits(runs[run]));
  const float size = largest_magnitude(bits), limit = kIntegers ? 127.f : kLargest<Cache>;
  UNROLL for (int run = 0; run < kRuns; ++run) runs[run] *= limit / size;
  return size / limit;
}

// Calls `write(channel, words)` for each line of a key's or a value's words.
template <class T = Cache, class Write>
INLINE void encode_cache(Floats (&runs)[kRuns], float* scale, Write write) {
  if constexpr (kScaled) {
    const float step = quantize(runs);
    if (leader()) *scale = step;
  }
  UNROLL for (int first = 0; first < kRuns; first += kPack) {
    Words words = 0;
    if constexpr (kIntegers)
      UNROLL for (int part = 0; part < kPack; ++part) {
        const Words byte = convert<uint32_t>(convert<int32_t>(nearest(runs[first + part]))) & 0xff;
        words |= byte >> (8 - kCacheBits) << (part % 2 * 8 + part / 2 * 4);
      }
    else words = encode<T>(runs[first]);
    write(first * kLanes, words);
  }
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
    SPREAD(rest, kPadded - kWholeRuns) head[kWholeRuns + rest] = kWholeRuns + rest < kHead ? from[kWholeRuns + rest] : 0.f;
    barrier();
  };
  const bool is_query = index < heads;
  const int kv_head = index - heads;
  const float* norm = is_query ? q_norm : k_norm;
  fetch(is_query ? q + index * q_stride : k + kv_head * kHead);
  if (norm && !kNormAfter) normalize(head, norm, epsilon);
  if constexpr (kRotary > 0) rotate(head, angles + int64_t(row) * 2 * kRotary);
  if (norm && kNormAfter) normalize(head, norm, epsilon);

  Floats channels[kRuns];
  UNROLL for (int run = 0; run < kRuns; ++run) channels[run] = load(head + run * kLanes);
  hadamard<kKeyRotation>(channels);
  if (is_query) {
    UNROLL for (int run = 0; run < kRuns; ++run) store(queries + (int64_t(row) * heads + index) * kPadded + run * kLanes, channels[run]);
    return;
  }
  const int position = span.position(row), token = position % kLanes;
  const Tile tile = Pages{pool, page_table + int64_t(span.slot) * table_stride, kv_heads, kv_head, page_tiles}.tile(position);
  encode_cache(channels, tile.key_scales() + token, [&](int channel, Words words) {
    for_lanes<uint32_t>(words, [&](int lane, uint32_t word) { tile.keys(channel + lane)[token] = word; });
  });
  fetch(v + kv_head * kHead);
  if (v_norm) normalize(head, v_norm, epsilon);
  UNROLL for (int run = 0; run < kRuns; ++run) channels[run] = load(head + run * kLanes);
  hadamard<kValueRotation>(channels);
  encode_cache(channels, tile.value_scales() + token, [&](int channel, Words words) {
    store_raw(tile.values(token, channel), convert<CacheWord>(words));
  });
}
