// The gated delta rule and its gated norm. A work-group takes one value head of one sequence.
// The state is [value][key]: lanes own keys, and a part carries kColumns values through all rows.
constexpr int kVectors = kKey / kLanes;
constexpr int kScratch = kValue + 2;  // for each row and head: the output, the decay and beta

INLINE float softplus(float x) {
  if (x > 20.f) return x;
  const float e = exponential(x);
  return e < 0.01f ? e * (1.f - e * (0.5f - e / 3.f)) : logarithm(1.f + e);  // 1 + e would drop bits
}

KERNEL(const float* mixed, const float* z, const float* a, const float* b, const float* a_log,
       const float* dt_bias, const float* norm, const Span* spans, float* states, float* scratch,
       OPERAND(out), int stride, int key_heads, int heads, int ring_size, int first_scanned, float epsilon) {
  const int head = group_id() % heads, key_head = head / (heads / key_heads);
  Span span = spans[group_id() / heads];
  const int scanned = group_id() / heads < first_scanned ? 0 : greater(span.count - (ring_size - 1), 0);  // by delta_scan.cpp
  span.start += scanned, span.first += scanned, span.count -= scanned;
  const int first_row = span.first, channels = 2 * key_heads * kKey + heads * kValue;
  scratch += (int64_t(first_row) * heads + head * span.count) * kScratch;
  const auto state_at = [&](int length) {
    return states + ((int64_t(span.slot) * ring_size + length % ring_size) * heads + head) * kValue * kKey;
  };

  for (int row = part() * kLaneStep + first_lane(); row < span.count; row += kParts * kLaneStep) {
    const int64_t at = int64_t(first_row + row) * stride + head;
    scratch[row * kScratch + kValue] = exponential(-exponential(a_log[head]) * softplus(a[at] + dt_bias[head]));
    scratch[row * kScratch + kValue + 1] = sigmoid(b[at]);
  }
  barrier();

  for (int column = part() * kColumns; column < kValue && span.count; column += kParts * kColumns) {
    Floats state[kColumns][kVectors];
    UNROLL for (int c = 0; c < kColumns; ++c) {
      const float* from = state_at(span.start) + (column + c) * kKey;
      load_many<kVectors>(from, state[c]);
      UNROLL for (int v = 0; v < kVectors; ++v) {
        if (!span.start) state[c][v] = 0.f;
        prefetch(from + 8 * kKey + v * kLanes);
      }
    }
    for (int row = 0; row < span.count; ++row) {
      const float* q = mixed + int64_t(first_row + row) * channels + key_head * kKey;
      const float* k = q + key_heads * kKey;
      const float* values = q + (2 * key_heads - key_head) * kKey + head * kValue + column;
      float* result = scratch + row * kScratch;
      const float decay = result[kValue], beta = result[kValue + 1];
      // A GPU asks for all of a row at once. A CPU has too few registers, and reads it from its cache.
      Floats held[2][kVectors];
      if constexpr (kOnGpu) load_many<kVectors>(q, held[0]), load_many<kVectors>(k, held[1]);
      const auto query = [&](int v) { return kOnGpu ? held[0][v] : load(q + v * kLanes); };
      const auto key = [&](int v) { return kOnGpu ? held[1][v] : load(k + v * kLanes); };
      float totals[kColumns];
      UNROLL for (int c = 0; c < kColumns; ++c) {
        Floats recalled = 0.f, output = 0.f;
        UNROLL for (int v = 0; v < kVectors; ++v) recalled += (state[c][v] *= decay) * key(v);
        const float change = (values[c] - sum(recalled)) * beta;
        UNROLL for (int v = 0; v < kVectors; ++v) output += (state[c][v] += key(v) * change) * query(v);
        totals[c] = sum(output);
      }
      if (leader()) UNROLL for (int c = 0; c < kColumns; ++c) result[column + c] = totals[c];
      if (row + ring_size < span.count) continue;
      float* to = state_at(span.start + row + 1) + column * kKey;
      UNROLL for (int c = 0; c < kColumns; ++c)
        UNROLL for (int v = 0; v < kVectors; ++v) store(to + c * kKey + v * kLanes, state[c][v]);
    }
  }
  barrier();

  for (int row = part(); row < span.count; row += kParts) {
    const auto output = [&](int at) { return load(scratch + row * kScratch + at); };
    Floats squares = 0.f;
    for (int at = 0; at < kValue; at += kLanes) squares += output(at) * output(at);
    const float factor = inverse_root(sum(squares) / kValue + epsilon);
    const float* gate = z + int64_t(first_row + row) * stride + head * kValue;
    const auto gated = [&](int at) { return output(at) * factor * load(norm + at) * silu(load(gate + at)); };
    for (int at = 0; at < kValue; at += kBlock)
      AS_OPERAND(out).write(first_row + row, (head * kValue + at) / kBlock, gated(at), gated(at + kLanes));
  }
}
