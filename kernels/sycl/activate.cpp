// out = Gate::of(gate, up), for gate and up projections that are not fused in one matmul.
KERNEL(const float* gate, const float* up, OPERAND(out), int gate_stride, int up_stride, int blocks) {
  const int64_t row = group_id();
  for (int block = subgroup_id(); block < blocks; block += kSubgroups) {
    const auto gated = [&](int at) { return Gate::of(load(gate + row * gate_stride + at), load(up + row * up_stride + at)); };
    AS_OPERAND(out).write(row, block, gated(block * kBlock), gated(block * kBlock + kLanes));
  }
}
