// The activations that join a gated MLP's gate and up projections. Mirrors ops/activations.py.
struct Silu {
  INLINE static Floats of(Floats gate, Floats up) { return silu(gate) * up; }
};

// GELU's tanh approximation, in which 1 + tanh(y) is 2 sigmoid(2y).
struct Gelu {
  INLINE static Floats of(Floats gate, Floats up) { return gate * sigmoid(gate * (1.5957691f + 0.07135481f * gate * gate)) * up; }
};

// gpt-oss's clamped SwiGLU. The comparisons let NaN through.
struct Clamped {
  INLINE static Floats of(Floats gate, Floats up) {
    gate = gate > 7.f ? Floats(7.f) : gate;
    up = up > 7.f ? Floats(7.f) : up < -7.f ? Floats(-7.f) : up;
    return gate * sigmoid(1.702f * gate) * (up + 1.f);
  }
};
