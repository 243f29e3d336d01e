// out[i] = the first, the last or the mean of span i's rows of x. A work-group takes one span.
KERNEL(const float* x, const int* spans, OPERAND(out), int stride, int blocks, int is_mean, int is_last) {
  const Span span = reinterpret_cast<const Span*>(spans)[group_id()];
  const int count = is_mean ? span.count : lesser(span.count, 1);
  const float* const first = x + int64_t(span.first + (is_last ? span.count - count : 0)) * stride;
  for (int block = subgroup_id(); block < blocks; block += kSubgroups) {
    Floats low = 0.f, high = 0.f;
    for (int64_t row = 0; row < count; ++row) {
      const float* const at = first + row * stride + block * kBlock;
      low += load(at), high += load(at + kLanes);
    }
    const float share = 1.f / greater(count, 1);
    AS_OPERAND(out).write(group_id(), block, low * share, high * share);
  }
}
