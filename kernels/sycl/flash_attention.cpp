// Flash attention over a paged KV cache, on Xe2's matrix units. merge.cpp joins the splits of the context.
// Lanes own queries, so the softmax needs no sum across lanes. For each chunk of its split, a work-group's
// sub-groups take a tile each for the scores, and then kOwnRuns runs of sixteen channels each for the values.
// With kSparse, a span's context is the tiles in its rows' lists of `picks`, which differ only in their masks.
#include "query_block.hpp"
using Half = std::conditional_t<kSame<Cache, bfloat16>, bfloat16, float16>;
using Factor = std::conditional_t<kIntegers, int8, Half>;  // the type in which keys and queries are multiplied
using Quad = Vec<int, 4>;
using Line = Vec<CacheWord, kLanes>;
using Run = Vec<float, kLanes>;
struct __attribute__((packed, aligned(8))) PartialRun { Run sums; };

constexpr int kVectors = kQueries / kLanes, kOwnRuns = divide_up(kRuns, kSubgroups);
constexpr int kDepth = kIntegers ? 2 * kLanes : kLanes, kSteps = kPadded / kDepth;  // channels in a dpas
constexpr int kLineSteps = kPack * kLanes / kDepth;
constexpr float kCodeUnit = kSame<Cache, e4m3> ? 256.f : 1.f;  // what as_halves divides a code by
constexpr float kLog2E = 1.44269504f;

INLINE float most(float a, float b) { return __builtin_elementwise_maxnum(a, b); }
INLINE float power_of_two(float x) { return sycl::native::exp2(x); }

// Local memory holds a Column as two Quads, so that each is one load for the sub-group.
INLINE Column load_column(const Quad* columns, int index) {
  Column column;
  column.lo = load_raw(columns + 2 * index * kLanes), column.hi = load_raw(columns + (2 * index + 1) * kLanes);
  return column;
}
INLINE void store_column(Quad* columns, int index, Column column) {
  store_raw<Quad>(columns + 2 * index * kLanes, column.lo), store_raw<Quad>(columns + (2 * index + 1) * kLanes, column.hi);
}

// Rounds sixteen values of at most 1 to Half. A tie in bfloat16 rounds away from zero, which saves instructions.
INLINE Column half_column(Run values) {
  Vec<uint16_t, kLanes> halves;
  UNROLL for (int at = 0; at < kLanes; ++at)
    halves[at] = kSame<Half, bfloat16> ? (bits_of(values[at]) + 0x8000) >> 16 : encode<float16>(values[at]);
  return __builtin_bit_cast(Column, halves);
}

// One step of a query, times `gain`. Integers come in the order of a key's words.
INLINE Column query_column(const Run* runs, float gain) {
  if constexpr (!kIntegers) return half_column(*runs * gain);
  Vec<int8_t, 2 * kLanes> codes;
  UNROLL for (int at = 0; at < 2 * kLanes; ++at) codes[at] = int(nearest(runs[at % 2][at / 2] * gain));
  return __builtin_bit_cast(Column, codes);
}

// A lane loads a whole line of the cache, which transposes it: dpas wants a key's channels, and a
// channel's tokens, across the lanes. The functions below give the line as two operands of eight rows.
using RowPair = Vec<short, kLanes>;

template <class Words16>
INLINE RowPair as_bytes(Words16 line, int nibble) {
  auto words = __builtin_bit_cast(Vec<uint32_t, kLanes / 2>, line);
  UNROLL for (int at = 0; at < kLanes / 2; ++at) words[at] = code_bytes(words[at], nibble);
  return __builtin_bit_cast(RowPair, words);
}

template <class AnyLine>
INLINE RowPair as_halves(AnyLine line, int part) {
  RowPair rows;
  if constexpr (kIntegers) {
    const auto words = __builtin_bit_cast(Vec<uint32_t, kLanes / 2>, as_bytes(line, part / 2)) >> part % 2 * 8;
    const auto codes = __builtin_bit_cast(Vec<int8_t, 2 * kLanes>, words);
    UNROLL for (int at = 0; at < kLanes; ++at) rows[at] = __builtin_bit_cast(short, _Float16(codes[2 * at]));
  } else {
    UNROLL for (int at = 0; at < kLanes; ++at)
      rows[at] = kSame<Cache, e4m3> ? int8_t(line[at]) << 7 & 0xbf80 : kSame<Cache, e5m2> ? line[at] << 8 : line[at];
  }
  return rows;
}

template <class T>
INLINE void multiply(RowPair rows, Column column, Sums<T> (&sums)[2]) {
  sums[0] = dpas<T, kEmulated>(rows.lo, column, sums[0]);
  sums[1] = dpas<T, kEmulated>(rows.hi, column, sums[1]);
}

template <class AnyLine = Line>
INLINE void score_tile(Tile tile, const Quad* queries, Run* scores) {
  Sums<Factor> sums[kVectors][2] = {};
  const AnyLine* lines = reinterpret_cast<const AnyLine*>(tile.keys(first_lane()));
  _Pragma("unroll(kUnroll)") for (int index = 0; index < kSteps / kLineSteps; ++index) {
    const AnyLine line = lines[index * kLanes];
    UNROLL for (int step = 0; step < kLineSteps; ++step) {
      RowPair keys;
      if constexpr (kIntegers) keys = as_bytes(line, step);
      else keys = as_halves(line, 0);
      UNROLL for (int v = 0; v < kVectors; ++v) multiply<Factor>(keys, load_column(queries, (index * kLineSteps + step) * kVectors + v), sums[v]);
    }
  }
  UNROLL for (int v = 0; v < kVectors; ++v)
    UNROLL for (int token = 0; token < kLanes; ++token) scores[v][token] = sums[v][token / 8][token % 8];
}

KERNEL(const float* all_queries, const Span* spans, const int* page_table, const int* picks, uint8_t* pool, float* partials,
       int heads, int kv_heads, int widest, int row_base, int splits, int table_stride, int page_tiles,
       int pick_stride, int first_position, int behind, int ahead, float scale) {
  LOCAL(Quad, queries, kSteps * kVectors * 2 * kLanes);
  LOCAL(Quad, weights, kSubgroups * kVectors * 2 * kLanes);
  LOCAL(float, shared, kSubgroups * kQueries);
  const QueryBlock block(spans, heads, kv_heads, widest, row_base, splits, first_position, behind, ahead);
  if (!block.is_needed) return;
  const int own = broadcast(subgroup_id(), 0);  // The broadcast tells the compiler that all lanes agree.
  const auto query_of = [](int v) { return v * kLanes + first_lane(); };
  // Joins each query's value over the sub-groups. A barrier must follow before the next call.
  const auto reduce = [&](float* values, auto join) __attribute__((always_inline)) {
    UNROLL for (int v = 0; v < kVectors; ++v) store(shared + own * kQueries + v * kLanes, values[v]);
    barrier();
    UNROLL for (int v = 0; v < kVectors; ++v) {
      values[v] = load(shared + v * kLanes);
      UNROLL for (int other = 1; other < kSubgroups; ++other) values[v] = join(values[v], load(shared + other * kQueries + v * kLanes));
    }
  };

  // Each query is divided by its largest channel, so that it fits float16 or int8 whatever its size.
  float gains[kVectors];
  const auto runs_of = [&](int v) { return reinterpret_cast<const Run*>(all_queries + block.index(query_of(v)) * kPadded); };
  UNROLL for (int v = 0; v < kVectors; ++v) {
    gains[v] = 1e-30f;
    _Pragma("nounroll") for (int run = own; run < kRuns; run += kSubgroups)
      UNROLL for (int at = 0; at < kLanes; ++at) gains[v] = most(gains[v], __builtin_elementwise_abs(runs_of(v)[run][at]));
  }
  reduce(gains, most);
  UNROLL for (int v = 0; v < kVectors; ++v) {
    gains[v] /= kIntegers ? 127.f : 1.f;
    _Pragma("nounroll") for (int step = own; step < kSteps; step += kSubgroups)
      store_column(queries, step * kVectors + v, query_column(runs_of(v) + step * (kDepth / kLanes), 1.f / gains[v]));
    gains[v] *= scale * kLog2E * kCodeUnit;
  }
  barrier();

  const Pages pages{pool, page_table + int64_t(block.reach.span.slot) * table_stride, kv_heads, block.kv_head, page_tiles};
  // What lies outside the visible positions may be NaN, which a weight of zero would not hide.
  const auto readable = [&](int position) { return lesser(greater(position, block.lowest), block.end - 1); };
  const auto pick = [&](int row, int position) { return picks[int64_t(block.first_row + row) * pick_stride + readable(position) / kLanes]; };
  const auto tile_at = [&](int position) { return pages.tile(kSparse ? (unsigned(pick(0, position)) >> 16) * kLanes : readable(position)); };
  // Every query sees the positions from `open_from` to `open_to`, so their tiles need no mask.
  const int open_from = block.oldest(kQueries - 1), open_to = lesser(block.newest(0), block.end - 1);
  float peaks[kVectors], masses[kVectors] = {};
  UNROLL for (int v = 0; v < kVectors; ++v) peaks[v] = -3e38f;
  Sums<Half> sums[kOwnRuns][kVectors][2] = {};

  _Pragma("nounroll") for (int chunk = block.begin; chunk < block.end; chunk += kSubgroups * kLanes) {
    const int first = chunk + own * kLanes;
    const Tile tile = tile_at(first);
    // A value's scale joins its score as a logarithm, so that weights of at most 1 carry it in float16.
    float key_scale = 1.f, value_scale = 1.f;
    if constexpr (kScaled) {
      const int token = readable(first + first_lane()) % kLanes;
      key_scale = tile.key_scales()[token], value_scale = tile.value_scales()[token] * kCodeUnit;
    }
    Run scores[kVectors];
    score_tile(tile, queries, scores);
    const float value_log = sycl::native::log2(value_scale), value_inverse = sycl::native::recip(value_scale);
    UNROLL for (int v = 0; v < kVectors; ++v) {
      scores[v] *= gains[v];
      if constexpr (kScaled)
        UNROLL for (int token = 0; token < kLanes; ++token) scores[v][token] = scores[v][token] * broadcast(key_scale, token) + broadcast(value_log, token);
    }
    if (kSparse || first < open_from || first + kLanes - 1 > open_to)
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const auto tokens_before = [&](int position) { return (1 << lesser(greater(position - first, 0), kLanes)) - 1; };
        int visible = tokens_before(lesser(block.newest(query_of(v)) + 1, block.end)) & ~tokens_before(block.oldest(query_of(v)));
        if constexpr (kSparse) visible &= pick(block.row(query_of(v)), first);
        UNROLL for (int token = 0; token < kLanes; ++token) scores[v][token] = visible >> token & 1 ? scores[v][token] : -kInfinity;
      }

    float tops[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      tops[v] = peaks[v];
      UNROLL for (int token = 0; token < kLanes; ++token) tops[v] = most(tops[v], scores[v][token]);
    }
    reduce(tops, most);
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const float fade = power_of_two(peaks[v] - tops[v]);
      peaks[v] = tops[v], masses[v] *= fade;
      UNROLL for (int run = 0; run < kOwnRuns; ++run) sums[run][v][0] *= fade, sums[run][v][1] *= fade;
      UNROLL for (int token = 0; token < kLanes; ++token) {
        scores[v][token] = power_of_two(scores[v][token] - tops[v]);
        masses[v] += scores[v][token] * (kScaled ? broadcast(value_inverse, token) : 1.f);
      }
      store_column(weights, own * kVectors + v, half_column(scores[v]));
    }
    // Lane i finds the chunk's tile i, so the page table is read once for all of them.
    const uint64_t tiles = uint64_t(tile_at(chunk + first_lane() * kLanes).bytes - pool);
    barrier();

    _Pragma("unroll(kValueUnroll)") for (int index = 0; index < kSubgroups; ++index) {
      const Tile tile{pool + broadcast(tiles, index)};
      const int token = unsigned(readable(chunk + index * kLanes + first_lane())) % kLanes;
      RowPair values[kOwnRuns];
      UNROLL for (int at = 0; at < kOwnRuns; ++at) {
        const unsigned run = kRuns % kSubgroups ? lesser(own * kOwnRuns + at, kRuns - 1) : own * kOwnRuns + at;
        values[at] = as_halves(*reinterpret_cast<const Line*>(tile.values(token, run * kLanes)), run % kPack);
      }
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const Column column = load_column(weights, index * kVectors + v);
        UNROLL for (int at = 0; at < kOwnRuns; ++at) multiply<Half>(values[at], column, sums[at][v]);
      }
    }
  }

  reduce(masses, [](float a, float b) { return a + b; });
  UNROLL for (int v = 0; v < kVectors; ++v) {
    if (query_of(v) >= block.count) continue;
    float* const partial = block.partial(partials, query_of(v));
    UNROLL for (int at = 0; at < kOwnRuns; ++at) {
      Run run;
      run.lo = sums[at][v][0], run.hi = sums[at][v][1];
      if (own * kOwnRuns + at < kRuns) reinterpret_cast<PartialRun*>(partial)[own * kOwnRuns + at].sums = run;
    }
    if (own == 0) partial[kPadded] = peaks[v] / kLog2E, partial[kPadded + 1] = masses[v];
  }
}
