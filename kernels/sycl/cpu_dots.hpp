// How a CPU multiplies: the forms that a matmul's weights and input take, and the instructions for each.
// In every form, a word of each lane's weights meets one word of input, and their products are added to a sum.
//
//   Form     A word holds        Instructions
//   Singles  one float32         a multiply-add
//   Pairs    two bfloat16        vdpbf16ps
//   Quads    four bytes          vpdpbusd; or vpmaddubsw and vpmaddwd, for codes of up to 7 bits
//   Narrow   four bytes          vpmaddubsw, with sums of 16 bits; for codes of up to 6 bits
//   Mixed    four bytes          Narrow for three words, and Quads for each fourth; for IQ2's codes
//   Shorts   two 16-bit integers vpmaddwd; for 8-bit codes without vpdpbusd, since vpmaddubsw would saturate
//
// The asm is volatile, which keeps the instructions in order, and so keeps the sums in registers.
// "+v" would not do for a sum: for SPIR-V the compiler does not tie such an input to its output.
using Half = Vec<uint32_t, kLanes / 2>;

// Applies `change` to the two AVX2 registers of each argument.
template <class Change, class... More>
INLINE Words by_halves(Change change, Words first, More... more) {
  Words result;
  result.lo = change(first.lo, more.lo...), result.hi = change(first.hi, more.hi...);
  return result;
}

#define AVX2(name)                                                     \
  INLINE Half name(Half a, Half b) {                                   \
    Half result;                                                       \
    asm volatile(#name " %2, %1, %0" : "=x"(result) : "x"(a), "x"(b)); \
    return result;                                                     \
  }
AVX2(vpmaddubsw) AVX2(vpmaddwd) AVX2(vpaddw) AVX2(vpaddd)

struct Singles {
  static constexpr int kSteps = 32;  // words in a block
  INLINE static Words add(Words sums, Words weights, Words x) { return bits_of(from_bits(sums) + from_bits(weights) * from_bits(x)); }
  INLINE static Floats result(Words sums) { return from_bits(sums); }
};

struct Pairs {
  static constexpr int kSteps = 16;
  INLINE static Words add(Words sums, Words weights, Words x) {
#ifdef DOTS_VNNI
    asm volatile("vdpbf16ps %2, %1, %0" : "=v"(sums) : "v"(weights), "v"(x), "0"(sums));
    return sums;
#else
    return Singles::add(Singles::add(sums, weights & 0xffff0000, x & 0xffff0000), weights << 16, x << 16);
#endif
  }
  INLINE static Floats result(Words sums) { return from_bits(sums); }
};

// In the integer forms, the weights are unsigned and the input is signed.
struct Quads {
  static constexpr int kSteps = 8;
  INLINE static Words product(Words weights, Words x) {
#ifdef DOTS_AVX2
    return by_halves([](Half weights, Half x) { return vpmaddwd(vpmaddubsw(weights, x), Half(0x00010001)); }, weights, x);
#else
    return add(0u, weights, x);
#endif
  }
  INLINE static Words add(Words sums, Words weights, Words x) {
#ifdef DOTS_VNNI
    asm volatile("vpdpbusd %2, %1, %0" : "=v"(sums) : "v"(weights), "v"(x), "0"(sums));
    return sums;
#elif defined(DOTS_AVX2)
    return by_halves([](Half sums, Half more) { return vpaddd(sums, more); }, sums, product(weights, x));
#else
    return by_halves([](Half sums, Half weights, Half x) __attribute__((always_inline)) {
      // Without the prefix, the assembler chooses AVX-512's encoding.
      asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "=x"(sums) : "x"(weights), "x"(x), "0"(sums));
      return sums;
    }, sums, weights, x);
#endif
  }
  INLINE static Floats result(Words sums) { return convert<float>(convert<int32_t>(sums)); }
};

// A sum may wrap around on the way. Centred on zero, the whole sum fits: 16 × 16 × 127, or for 6 bits 8 × 32 × 127.
struct Narrow {
  static constexpr int kSteps = 8;
  INLINE static Words product(Words weights, Words x) {
    return by_halves([](Half weights, Half x) { return vpmaddubsw(weights, x); }, weights, x);
  }
  INLINE static Words add(Words sums, Words weights, Words x) {
    return by_halves([](Half sums, Half more) { return vpaddw(sums, more); }, sums, product(weights, x));
  }
  INLINE static Words widened(Words sums) {
    return by_halves([](Half sums) { return vpmaddwd(sums, Half(0x00010001)); }, sums);
  }
  INLINE static Floats result(Words sums) { return Quads::result(widened(sums)); }
};

// IQ2's values lie within ±43, so three words fit in sums of 16 bits: 6 × 43 × 127.
struct Mixed : Quads {
  INLINE static Words add(int word, Words sums, Words weights, Words x) {
    return word < 3 ? Narrow::add(sums, weights, x) : Quads::add(Narrow::widened(sums), weights, x);
  }
};

// Whether a sum fits only because the codes' centre is subtracted first.
template <class Form, int kCentre>
constexpr bool kWraps = kSame<Form, Narrow> && kCentre > 8;

// Of each four columns, one word holds the even two and the next word the odd two.
struct Shorts {
  static constexpr int kSteps = 16;
  INLINE static Words add(Words sums, Words weights, Words x) {
#ifdef DOTS_VECTOR
    const auto high = [](Words words) { return convert<uint32_t>(convert<int32_t>(words) >> 16); };
    return sums + (weights & 0xffff) * high(x << 16) + (weights >> 16) * high(x);
#else
    const Words product = by_halves([](Half weights, Half x) { return vpmaddwd(weights, x); }, weights, x);
    return by_halves([](Half sums, Half more) { return vpaddd(sums, more); }, sums, product);
#endif
  }
  INLINE static Floats result(Words sums) { return Quads::result(sums); }
};

// One block of a row of input, as cpu_matmul_input.cpp writes it. ops/cpu_matmul.py knows its size.
template <class Form, int kHalves>
struct InputBlock {
  uint32_t words[Form::kSteps];
  float scale;
  // For each run of columns that shares a weight's scale: the sum of the input, and that times -kCentre.
  float sums[kHalves];
  uint32_t corrections[kHalves];  // With kWraps, the two 16-bit sums to start from. Otherwise a float, added at the end.
};
template <>
struct InputBlock<Mixed, 2> : InputBlock<Quads, 2> {
  uint32_t starts[2];  // The 16-bit sums to start from. `corrections` then covers only each fourth word.
};
template <int kHalves>
struct InputBlock<Singles, kHalves> { uint32_t words[Singles::kSteps]; };
template <int kHalves>
struct InputBlock<Pairs, kHalves> { uint32_t words[Pairs::kSteps]; };
