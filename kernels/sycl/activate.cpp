// out = silu(gate) * up, for pairs of weights that one matmul cannot serve.
KERNEL(const float* gate, const float* up, OPERAND(out), int stride, int blocks) {
  const int row = group_id();
  for (int block = part(); block < blocks; block += kParts) {
    const int64_t at = int64_t(row) * stride + block * kBlock;
    const auto gated = [&](int lane) { return silu(load(gate + at + lane)) * load(up + at + lane); };
    AS_OPERAND(out).write(row, block, gated(0), gated(kLanes));
  }
}
