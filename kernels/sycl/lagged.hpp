// A row's predecessors: in its span, or else in its slot's ring. The other side is ops/lagged.py.
struct Lagged {
  const float* x;
  const float* rings;
  int stride, ring_size, width, first_position;

  // Null before the sequence's start.
  INLINE const float* at(Span span, int row, int lag) const {
    const int index = span.position(row) - first_position - lag;
    if (index < 0) return nullptr;
    if (row - lag >= span.first) return x + int64_t(row - lag) * stride;
    return rings + (int64_t(span.slot) * ring_size + index % ring_size) * width;
  }
};
