// What the sampling kernels share. Settings mirrors SETTINGS in ops/sample.py.
struct Settings {
  float temperature, top_p, min_p, presence, frequency, repetition;
  int top_k, prompt_length;
  uint32_t seed_low, seed_high;
};

template <class T>
INLINE T mix(T x) {
  x = (x ^ x >> 16) * 0x7feb352du;
  x = (x ^ x >> 15) * 0x846ca68bu;
  return x ^ x >> 16;
}

// Gumbel noise that depends on the seed, the position to be predicted and the token alone.
INLINE Floats noise(const Settings& settings, int position, Ints tokens) {
  const uint32_t key = mix(mix(settings.seed_low + 0x9e3779b9u) + position);
  const Words hash = mix(mix(convert<uint32_t>(tokens) + key) ^ mix(key + settings.seed_high));
  const Floats uniform = (convert<float>(convert<int32_t>(hash >> 9)) + 0.5f) * 0x1p-23f;
  return -logarithm(-logarithm(uniform));
}
