// Quantizes float panels, symmetrically. A work-group of one part takes one group of sixteen rows.
// It tries several steps around the plain one, refits each by least squares and keeps the best.
using Packed = Packing<Weight>;
constexpr float kRange = Packed::kInteger ? Packed::kMiddle : kLargest<e4m3>;

// The stored value nearest to x.
INLINE Floats snap(Floats x) {
  if constexpr (Packed::kInteger) return clamp(nearest(x), -kRange, kRange - 1);
  else return decode<e4m3>(encode<e4m3>(x));
}

INLINE Floats reciprocal(Floats x) { return magnitude_bits(x) > 0x0c000000 ? 1.f / x : Floats(0.f); }

KERNEL(const float* source, const float* stretches, uint32_t* codes, Scale* scales, int width, int group, int tries) {
  const int groups = divide_up(width, group), tile = group_id() % 2 * kLanes;
  const int64_t panel = group_id() / 2 / groups;
  const int first = group_id() / 2 % groups * group, count = lesser(group, width - first);
  source += (panel * width + first) * kPanel + tile;

  // The extreme keeps its sign and meets the negative end of the range, which has one more code.
  Floats extreme = 0.f;
  for (int k = 0; k < count; ++k) {
    const Floats weight = load(source + k * kPanel);
    extreme = magnitude_bits(weight) > magnitude_bits(extreme) ? weight : extreme;
  }
  const Floats unit = reciprocal(extreme);
  Floats scale = extreme / -kRange, best = 0.f;
  for (int attempt = 0; attempt < tries; ++attempt) {
    Floats cross = 0.f, square = 0.f;
    for (int k = 0; k < count; ++k) {
      const Floats weight = load(source + k * kPanel) * unit, code = snap(weight * (-kRange * stretches[attempt]));
      const Floats stressed = code * (0.25f + from_bits(magnitude_bits(weight)));
      cross += stressed * weight;
      square += stressed * code;
    }
    const Floats fitted = cross * reciprocal(square);
    const auto better = fitted * cross > best;
    best = better ? fitted * cross : best;
    scale = better ? fitted * extreme : scale;
  }

  Scale* stored = scales + int64_t(group_id() / 2) * kPanel + tile;
  store(stored, scale);
  const Floats inverse = reciprocal(load(stored));
  codes += (panel * width + first) / Packed::kPerWord * kPanel + tile;
  for (int k = 0; k < count; k += Packed::kPerWord, codes += kPanel) {
    Words word = 0;
    UNROLL for (int index = 0; index < Packed::kPerWord; ++index) {
      const Floats x = load(source + (k + index) * kPanel) * inverse;
      const Words code = Packed::kInteger ? convert<uint32_t>(convert<int32_t>(snap(x) + kRange)) : encode<e4m3>(x);
      word |= code << Packing<Integer<Packed::kBits>>::shift(index);
    }
    store_raw(codes, word);
  }
}
