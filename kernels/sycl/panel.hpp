// One panel of weights times a few rows: the inner loop of every matmul.

// ByteDots in plain arithmetic.
struct PlainDots {
  static constexpr int kOffset = 0;
  Ints total = 0;
  INLINE void add(Words codes, int32_t x) {
    UNROLL for (int shift = 0; shift < 32; shift += 8)
      total += convert<int32_t>(codes >> shift & 255) * int32_t(int8_t(x >> shift));
  }
  INLINE Ints result() const { return total; }
};

template <class Weight, class Scale, bool kZeros, bool kRounded = false, bool kByteDots = false, int kTiles = 1>
struct Panel {
  using Packed = Packing<Weight>;
  static constexpr int kBlockWords = Packed::kWordsPerBlock * kPanel;
  static constexpr int kAhead = 1024;  // words; hardware prefetchers stop at each 4 KB page

  const uint32_t* codes;  // [blocks][kWordsPerBlock][kPanel]
  const Scale* scales;    // [groups][kPanel]
  const uint8_t* zeros;   // [groups][kPanel]
  int group_blocks;

  INLINE static Panel at(int64_t index, const uint32_t* codes, const Scale* scales,
                         const uint8_t* zeros, int blocks, int group_blocks) {
    const int64_t first_group = index * divide_up(blocks, group_blocks) * kPanel;
    return {codes + index * blocks * kBlockWords, scales + first_group, zeros + first_group, group_blocks};
  }

  INLINE Floats zero(int at) const {
    if constexpr (kZeros) return convert<float>(convert<int32_t>(load_raw(zeros + at)));
    else return Packed::kMiddle;
  }

  INLINE Floats scale(int at) const {
    if constexpr (Packed::kScaled) return load(scales + at);
    else return 1.f;
  }

  // A core reads eight pages side by side faster than in turn. So while it uses one set of eight,
  // it asks for the next a line from each. With many rows, arithmetic is the limit and not memory.
  INLINE static const uint32_t* across_pages(const uint32_t* words) {
    constexpr uint64_t kPage = 4096, kPages = 8, kSet = kPages * kPage;
    const uint64_t at = uint64_t(words), line = at % kSet / 64;
    return reinterpret_cast<const uint32_t*>(at - at % kSet + kSet + line % kPages * kPage + line / kPages * 64);
  }

  // A GPU has no prefetcher, so it asks for several words of each tile at once.
  static constexpr int kAtOnce = kOnGpu ? 4 : 1;
  template <int kRows>
  INLINE static void load_words(const uint32_t* words, Words (*loaded)[kTiles]) {
    if constexpr (kTiles * kLanes == kPanel) load_runs<kAtOnce * kTiles>(words, *loaded);
    else UNROLL for (int word = 0; word < kAtOnce; ++word) loaded[word][0] = load_raw(words + word * kPanel);
    UNROLL for (int tile = 0; tile < kTiles; ++tile) prefetch(kRows > 2 ? words + tile * kLanes + kAhead : across_pages(words + tile * kLanes));
  }

  // Sets sums[row][tile] for one block, before the group's scale. `x` holds offsets into `input`.
  template <int kRows>
  INLINE void exact_block(const uint32_t* words, int group_at, const Operand& input,
                          const int64_t* x, int column, Floats (*sums)[kTiles]) const {
    Floats zeros[kTiles];
    UNROLL for (int tile = 0; tile < kTiles; ++tile) {
      zeros[tile] = zero(group_at + tile * kLanes);
      UNROLL for (int row = 0; row < kRows; ++row) sums[row][tile] = 0.f;
    }
    _Pragma("nounroll") for (int word = 0; word < Packed::kWordsPerBlock; word += kAtOnce) {
      Words loaded[kAtOnce][kTiles];
      load_words<kRows>(words + word * kPanel, loaded);
      UNROLL for (int index = 0; index < kAtOnce * Packed::kPerWord; ++index) {
        const float* values = input.floats() + column + word * Packed::kPerWord + index;
        UNROLL for (int tile = 0; tile < kTiles; ++tile) {
          Floats weight = Packed::code(loaded[index / Packed::kPerWord][tile], index % Packed::kPerWord);
          if constexpr (Packed::kInteger) weight -= zeros[tile];
          UNROLL for (int row = 0; row < kRows; ++row) sums[row][tile] += weight * values[x[row]];
        }
      }
    }
  }

  template <int kRows>
  INLINE void rounded_block(const uint32_t* words, int group_at, const Operand& input,
                            const int64_t* x, int column, Floats (*sums)[kTiles]) const {
    using Dots = std::conditional_t<kByteDots, ByteDots<Packed::kBits>, PlainDots>;
    constexpr int kQuads = Packed::kPerWord / 4;
    Dots dots[kRows][kTiles];
    Words all[kAtOnce][kTiles];
    UNROLL for (int word = 0; word < Packed::kWordsPerBlock; ++word) {
      if (word % kAtOnce == 0) load_words<kRows>(words + word * kPanel, all);
      const Words* loaded = all[word % kAtOnce];
      UNROLL for (int quad = 0; quad < kQuads; ++quad)
        UNROLL for (int row = 0; row < kRows; ++row) {
          const int32_t four = reinterpret_cast<const int32_t*>(input.codes + x[row] + column)[word * kQuads + quad];
          UNROLL for (int tile = 0; tile < kTiles; ++tile)
            dots[row][tile].add(kQuads == 1 ? loaded[tile] : loaded[tile] >> 4 * quad & 0x0f0f0f0f, four);
        }
    }
    UNROLL for (int tile = 0; tile < kTiles; ++tile) {
      const Floats offset = zero(group_at + tile * kLanes) - float(Dots::kOffset);
      UNROLL for (int row = 0; row < kRows; ++row) {
        const float* block = input.scales + uint64_t(x[row]) / kBlock * 2 + unsigned(column) / kBlock * 2;
        sums[row][tile] = convert<float>(dots[row][tile].result()) * block[0] - offset * block[1];
      }
    }
  }

  // Writes out[kRows][kPanel], summed over blocks [begin, end).
  template <int kRows>
  INLINE void multiply(const Operand& input, const int64_t* x, int begin, int end, float* out) const {
    constexpr int kPasses = kPanel / kLanes / kTiles;
    Floats totals[kPasses][kRows][kTiles] = {};
    int group = begin / group_blocks, left = group_blocks - begin % group_blocks;
    for (int block = begin; block < end; ++block) {
      UNROLL_ON_GPU for (int pass = 0; pass < kPasses; ++pass) {
        const uint32_t* words = codes + int64_t(block) * kBlockWords + pass * kTiles * kLanes;
        const int group_at = group * kPanel + pass * kTiles * kLanes;
        Floats sums[kRows][kTiles];
        if constexpr (kRounded) rounded_block<kRows>(words, group_at, input, x, block * kBlock, sums);
        else exact_block<kRows>(words, group_at, input, x, block * kBlock, sums);
        UNROLL for (int tile = 0; tile < kTiles; ++tile) {
          const Floats factor = scale(group_at + tile * kLanes);
          UNROLL for (int row = 0; row < kRows; ++row) totals[pass][row][tile] += sums[row][tile] * factor;
        }
      }
      if (--left == 0) {
        ++group, left = group_blocks;
        if constexpr (Packed::kScaled) prefetch(scales + (group + 16) * kPanel);
      }
    }
    UNROLL for (int pass = 0; pass < kPasses; ++pass)
      UNROLL for (int row = 0; row < kRows; ++row)
        UNROLL for (int tile = 0; tile < kTiles; ++tile)
          store(out + row * kPanel + (pass * kTiles + tile) * kLanes, totals[pass][row][tile]);
  }

  // The same for any count up to kMost. `x` holds kMost valid offsets.
  template <int kMost>
  INLINE void multiply_some(int count, const Operand& input, const int64_t* x, int begin, int end, float* out) const {
    constexpr int kFewer = kMost > 4 ? kMost - 2 : kMost - 1;
    if constexpr (kFewer > 0)
      if (count <= kFewer) return multiply_some<kFewer>(count, input, x, begin, end, out);
    multiply<kMost>(input, x, begin, end, out);
  }
};

template <class Weight, class Scale, bool kZeros, class Dense, bool kEmulated>
struct MatrixPanel;  // in dpas.hpp
