// Expands panels into a dense [width][panels * kPanel] tile for the matrix units.
// A work-group takes one panel, and its parts share out the blocks.
KERNEL(const uint32_t* codes, const Scale* scales, const uint8_t* zeros, Dense* out, int panels,
       int blocks, int group_blocks) {
  using Packed = Packing<Weight>;
  const auto panel = Panel<Weight, Scale, kZeros>::at(group_id(), codes, scales, zeros, blocks, group_blocks);
  const int64_t stride = panels * kPanel;
  for (int block = part(); block < blocks; block += kParts)
    for (int tile = 0; tile < kPanel; tile += kLanes) {
      const int group_at = block / group_blocks * kPanel + tile;
      const Floats zero = panel.zero(group_at), scale = panel.scale(group_at);
      for (int word = block * Packed::kWordsPerBlock; word < (block + 1) * Packed::kWordsPerBlock; ++word) {
        const Words loaded = load_raw(panel.codes + word * kPanel + tile);
        UNROLL for (int index = 0; index < Packed::kPerWord; ++index)
          store(out + (word * Packed::kPerWord + index) * stride + group_id() * kPanel + tile,
                (Packed::code(loaded, index) - zero) * scale);
      }
    }
}
