// Expands panels into a dense [width][panels * kPanel] tile for the matrix units.
// A work-group takes one panel, and its parts share out the blocks.
KERNEL(const uint32_t* codes, const Scale* scales, const uint8_t* zeros, Dense* out, int panels,
       int blocks, int group_blocks) {
  using Packed = Packing<Weight>;
  const auto panel = Panel<Weight, Scale, kZeros>::at(group_id(), codes, scales, zeros, blocks, group_blocks);
  const int64_t stride = panels * kPanel;
  for (int block = part(); block < blocks; block += kParts) {
    Words words[Packed::kWordsPerBlock][2];
    load_runs<2 * Packed::kWordsPerBlock>(panel.codes + block * Packed::kWordsPerBlock * kPanel, *words);
    UNROLL for (int tile = 0; tile < 2; ++tile) {
      const int group_at = block / group_blocks * kPanel + tile * kLanes;
      const Floats zero = panel.zero(group_at), scale = panel.scale(group_at);
      Dense* to = out + block * kBlock * stride + group_id() * kPanel + tile * kLanes;
      UNROLL for (int column = 0; column < kBlock; ++column, to += stride)
        store(to, (Packed::code(words[column / Packed::kPerWord][tile], column % Packed::kPerWord) - zero) * scale);
    }
  }
}
