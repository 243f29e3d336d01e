// Joins the splits of attention.cpp, applies the sigmoid gate if any, and writes the next matmul's
// input. A work-group takes `group_blocks` blocks of one row.
constexpr int kPadded = round_up(kHead, kLanes), kPartial = kPadded + 2;

// `read(p)` gives the wanted channels of the partial at p.
template <class Read>
INLINE auto join(const float* partials, int splits, Read read) {
  float peak = -kInfinity, mass = 0.f;
  for (int split = 0; split < splits; ++split) peak = greater(peak, partials[split * kPartial + kPadded]);
  decltype(read(partials)) total = 0.f;
  for (int split = 0; split < splits; ++split, partials += kPartial) {
    const float fade = splits == 1 ? 1.f : exponential(partials[kPadded] - peak);
    total += read(partials) * fade;
    mass += partials[kPadded + 1] * fade;
  }
  return total * (1.f / mass);
}

KERNEL(const float* partials, const float* gate, const Span* spans, const int* owners, OPERAND(out), int heads, int splits,
       int row_base, int gate_stride, int gate_head_stride, int group_blocks) {
  const int width = heads * kHead, blocks = divide_up(width, kBlock), groups = divide_up(blocks, group_blocks);
  const int row = group_id() / groups, first = group_id() % groups * group_blocks;
  const bool live = spans[owners[row_base + row]].has(row_base + row);

  const auto result = [&](int column, auto read) {
    const int head = column / kHead, channel = column % kHead;
    decltype(read(partials)) value = 0.f;
    if (!live || column >= width) return value;
    value = join(partials + (int64_t(row) * heads + head) * splits * kPartial, splits,
                 [&](const float* partial) { return read(partial + channel); });
    if (gate) value *= sigmoid(read(gate + int64_t(row) * gate_stride + head * gate_head_stride + channel));
    return value;
  };
  const auto lanes = [&](int column) {
    if constexpr (kHead % kLanes == 0) return result(column, [](const float* at) { return load(at); });
    else return each_lane<float>([&](int lane) { return result(column + lane, [](const float* at) { return *at; }); });
  };
  for (int block = first + part(); block < lesser(blocks, first + group_blocks); block += kParts)
    AS_OPERAND(out).write(row, block, lanes(block * kBlock), lanes(block * kBlock + kLanes));
}
