// residual += update, then out = rmsnorm(residual) * weight. A work-group takes one row.
constexpr int kHeld = kOnGpu ? 4 : 1;  // blocks that a part loads at once

KERNEL(float* residual, const float* update, const float* weight, OPERAND(out), int width, float epsilon) {
  const int row = group_id(), blocks = divide_up(width, kBlock);
  float* const own = residual + int64_t(row) * blocks * kBlock;
  const auto with = [&](const float* other, auto use) {
    _Pragma("nounroll") for (int first = part(); first < blocks; first += kHeld * kParts) {
      Floats values[kHeld][2], others[kHeld][2];
      UNROLL for (int held = 0; held < kHeld; ++held) {
        const int block = first + held * kParts < blocks ? first + held * kParts : first;
        load_many<2>(own + block * kBlock, values[held]), load_many<2>(other + block * kBlock, others[held]);
      }
      UNROLL for (int held = 0; held < kHeld; ++held)
        if (first + held * kParts < blocks) use(first + held * kParts, values[held], others[held]);
    }
  };

  Floats squares = 0.f;
  with(update ? update + (own - residual) : own, [&](int block, Floats* values, const Floats* updates) {
    UNROLL for (int half = 0; half < 2; ++half) {
      if (update) store(own + block * kBlock + half * kLanes, values[half] += updates[half]);
      squares += values[half] * values[half];
    }
  });
  const float mean = group_sum(squares) / width;
  // An overflowed mean would scale the row to a quiet zero; mean - mean makes that NaN instead.
  const float factor = inverse_root(mean + epsilon) + (mean - mean);

  with(weight, [&](int block, const Floats* values, const Floats* weights) {
    AS_OPERAND(out).write(row, block, values[0] * factor * weights[0], values[1] * factor * weights[1]);
  });
}
