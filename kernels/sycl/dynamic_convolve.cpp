// DFlash2's causal convolution within a block of drafts, with weights for each row. A work-group takes one row.
KERNEL(const float* x, const float* base, const float* dynamic, OPERAND(out), int stride, int dynamic_stride,
       int taps, int width, int groups, int block) {
  const int row = group_id(), group_size = width / groups;
  const auto convolved = [&](int at) {
    Floats total = 0.f;
    for (int tap = 0; tap < lesser(taps, row % block + 1); ++tap) {
      const float* own = dynamic + row * dynamic_stride + tap * groups;
      const Floats weight = each_lane<float>([&](int lane) { return own[(at + lane) / group_size]; });
      total += (load(base + tap * width + at) + weight) * load(x + (row - tap) * stride + at);
    }
    return total;
  };
  for (int at = subgroup_id() * kBlock; at < width; at += kSubgroups * kBlock)
    AS_OPERAND(out).write(row, at / kBlock, convolved(at), convolved(at + kLanes));
}
