// The activations that join a gated MLP's gate and up projections. Mirrors ops/activations.py.
struct Silu {
  INLINE static Floats of(Floats gate, Floats up) { return silu(gate) * up; }
};

// GELU's tanh approximation, in which 1 + tanh(y) is 2 sigmoid(2y).
struct Gelu {
  INLINE static Floats of(Floats gate, Floats up) { return gate * sigmoid(gate * (1.5957691f + 0.07135481f * gate * gate)) * up; }
};

// GELU by Abramowitz and Stegun's formula 7.1.26 for erfc, which is within 1.5e-7.
struct ExactGelu {
  INLINE static Floats of(Floats gate, Floats up) {
    const Floats size = gate < 0.f ? -gate : gate, t = 1.f / (1.f + 0.23164189f * size);
    const Floats series = t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    return 0.5f * (gate + size - size * series * exponential(-0.5f * gate * gate)) * up;
  }
};

struct Tanh {
  INLINE static Floats of(Floats gate, Floats up) { return (2.f * sigmoid(2.f * gate) - 1.f) * up; }
};

// gpt-oss's clamped SwiGLU. The comparisons let NaN through.
struct Clamped {
  INLINE static Floats of(Floats gate, Floats up) {
    gate = gate > 7.f ? Floats(7.f) : gate;
    up = up > 7.f ? Floats(7.f) : up < -7.f ? Floats(-7.f) : up;
    return gate * sigmoid(1.702f * gate) * (up + 1.f);
  }
};
