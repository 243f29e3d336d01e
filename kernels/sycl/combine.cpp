// Adds up each row's experts, and the shared one behind its gate. A work-group takes one row.
KERNEL(const float* results, const float* weights, const int* places, const float* shared,
       const float* shared_gate, float* out, int width, int choices, int gate_stride) {
  const int64_t row = group_id();
  const float gate = shared ? sigmoid(shared_gate[row * gate_stride]) : 0.f;
  for (int at = part() * kLanes; at < width; at += kParts * kLanes) {
    Floats total = shared ? load(shared + row * width + at) * gate : Floats(0.f);
    for (int pair = row * choices; pair < (row + 1) * choices; ++pair)
      if (places[pair] >= 0) total += load(results + int64_t(places[pair]) * width + at) * weights[pair];
    store(out + row * width + at, total);
  }
}
