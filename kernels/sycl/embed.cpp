// Looks up a row of a packed table for each token. A work-group takes one token.
KERNEL(const uint32_t* codes, const Scale* scales, const uint8_t* zeros, const int* tokens,
       float* out, int first_token, int table_rows, int blocks, int group_blocks, float gain) {
  using Packed = Packing<Weight>;
  const int token = tokens[group_id()] - first_token;
  const bool held = token >= 0 && token < table_rows;
  const int row = held ? token % kPanel : 0;
  const auto panel = Panel<Weight, Scale, kZeros>::at(held ? token / kPanel : 0, codes, scales, zeros, blocks, group_blocks);

  for (int first = part() * kLanes; first < blocks * kBlock; first += kParts * kLanes) {
    const Words words = each_lane<uint32_t>([&](int lane) {
      const int column = first + lane;
      return panel.codes[column / Packed::kPerWord * kPanel + row] >> Packed::shift(column % Packed::kPerWord);
    });
    Floats value = Packed::code(words, 0);
    if constexpr (Packed::kScaled) {
      const int at = first / kBlock / group_blocks * kPanel + row;
      value -= kZeros ? float(panel.zeros[at]) : Packed::kMiddle;
      value *= decode<Scale>(Words(reinterpret_cast<const Raw<Scale>*>(panel.scales)[at]));
    }
    store(out + int64_t(group_id()) * blocks * kBlock + first, held ? value * gain : Floats(0.f));
  }
}
