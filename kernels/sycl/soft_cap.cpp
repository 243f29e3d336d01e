// x = cap * tanh(x / cap). A part takes `run` blocks.
KERNEL(float* x, int blocks, int run, float cap) {
  const int first = (group_id() * kParts + part()) * run;
  for (int block = first; block < lesser(blocks, first + run); ++block) {
    float* const own = x + int64_t(block) * kBlock;
    Floats halves[2];
    load_many<2>(own, halves);
    // value - value keeps an overflow from passing for the cap.
    UNROLL for (int half = 0; half < 2; ++half)
      store(own + half * kLanes, 2.f * cap * sigmoid(halves[half] * (2.f / cap)) - cap + (halves[half] - halves[half]));
  }
}
