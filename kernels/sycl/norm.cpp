// residual += update, then out = rmsnorm(residual) * weight. A work-group takes one row.
KERNEL(float* residual, const float* update, const float* weight, OPERAND(out), int width, float epsilon) {
  const int row = group_id(), blocks = divide_up(width, kBlock);
  const int64_t start = int64_t(row) * blocks * kBlock;

  Floats squares = 0.f;
  for (int block = part(); block < blocks; block += kParts)
    UNROLL for (int lane = 0; lane < kBlock; lane += kLanes) {
      const int64_t at = start + block * kBlock + lane;
      Floats value = load(residual + at);
      if (update) store(residual + at, value += load(update + at));
      squares += value * value;
    }
  const float mean = group_sum(squares) / width;
  // An overflowed mean would scale the row to a quiet zero; mean - mean makes that NaN instead.
  const float factor = inverse_root(mean + epsilon) + (mean - mean);

  for (int block = part(); block < blocks; block += kParts) {
    const auto normed = [&](int column) { return load(residual + start + column) * factor * load(weight + column); };
    AS_OPERAND(out).write(row, block, normed(block * kBlock), normed(block * kBlock + kLanes));
  }
}
