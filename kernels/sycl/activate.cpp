// out = Gate::of(gate, up), for gate and up projections that are not fused in one matmul. `splits` work-groups take one row.
KERNEL(const float* gate, const float* up, OPERAND(out), int gate_stride, int up_stride, int blocks, int splits) {
  const int64_t row = group_id() / splits;
  for (int block = group_id() % splits * kSubgroups + subgroup_id(); block < blocks; block += splits * kSubgroups) {
    const auto gated = [&](int at) { return Gate::of(load(gate + row * gate_stride + at), up ? load(up + row * up_stride + at) : Floats(1.f)); };
    AS_OPERAND(out).write(row, block, gated(block * kBlock), gated(block * kBlock + kLanes));
  }
}
