// out[:, i] = x[:, order[i]], or zero where order[i] is negative.
KERNEL(const float* x, const int* order, OPERAND(out), int stride, int blocks) {
  const float* row = x + int64_t(group_id()) * stride;
  for (int block = part(); block < blocks; block += kParts) {
    const auto picked = [&](int first) {
      return each_lane<float>([&](int lane) { return order[first + lane] < 0 ? 0.f : row[order[first + lane]]; });
    };
    AS_OPERAND(out).write(group_id(), block, picked(block * kBlock), picked(block * kBlock + kLanes));
  }
}
