// DeltaNet's causal convolution and SiLU, then the L2 norm of q and k. A work-group takes kKey
// channels of one sequence. Its parts share out the rows, and then store the last ones in the ring.
constexpr int kVectors = kKey / kLanes;

KERNEL(const float* x, const float* weight, const Span* spans, float* rings, float* out, int stride,
       int channels, int key_heads, int ring_size) {
  const int heads = divide_up(channels, kKey), head = group_id() % heads, first = head * kKey;
  const Span span = spans[group_id() / heads];
  const int64_t first_row = span.first;
  const int width = lesser(kKey, channels - first);
  float* ring = rings + int64_t(span.slot) * ring_size * channels + first;
  x += first_row * stride + first;

  for (int row = part(); row < span.count; row += kParts) {
    Floats sums[kVectors] = {}, squares = 0.f;
    _Pragma("nounroll") for (int tap = 0; tap < kTaps; ++tap) {
      const int from = row + tap - (kTaps - 1);
      if (span.start + from < 0) continue;
      const float* input = from >= 0 ? x + int64_t(from) * stride : ring + (span.start + from) % ring_size * channels;
      UNROLL for (int v = 0; v < kVectors; ++v)
        if (v * kLanes < width) sums[v] += load(input + v * kLanes) * load(weight + tap * channels + first + v * kLanes);
    }
    UNROLL for (int v = 0; v < kVectors; ++v) sums[v] = silu(sums[v]), squares += sums[v] * sums[v];
    float factor = head < 2 * key_heads ? inverse_root(sum(squares) + 1e-6f) : 1.f;
    if (head < key_heads) factor *= inverse_root(kKey);
    UNROLL for (int v = 0; v < kVectors; ++v)
      if (v * kLanes < width) store(out + (first_row + row) * channels + first + v * kLanes, sums[v] * factor);
  }
  barrier();
  for (int row = greater(span.count - ring_size, 0) + part(); row < span.count; row += kParts)
    for (int at = 0; at < width; at += kLanes)
      store(ring + (span.start + row) % ring_size * channels + at, load(x + int64_t(row) * stride + at));
}
