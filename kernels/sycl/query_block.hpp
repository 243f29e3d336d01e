#include "kv_cache.hpp"

// The work of one work-group of flash_attention.cpp or tiled_attention.cpp: kQueries queries of one span
// that share a KV head, and one split of the context. Queries go by row, and then by head.
struct QueryBlock {
  Reach reach;
  int heads, sharing, kv_head, splits, split;
  int first, count;  // the block's first query in its span, and how many of its queries exist
  int first_row;     // the span's first row in the launch's buffers
  int lowest;        // the first position that any of the queries sees
  int begin, end;    // the positions to attend to; `begin` starts a tile
  bool is_needed;    // whether merge.cpp reads this split

  INLINE QueryBlock(int group, const Span* spans, int heads, int kv_heads, int widest, int row_base, int splits, int first_position, int behind, int ahead)
      : heads(heads), sharing(heads / kv_heads), splits(splits) {
    int rest = group;
    const auto next = [&](int count) { const int index = rest % count; rest /= count; return index; };
    first = next(divide_up(widest * sharing, kQueries)) * kQueries, split = next(splits), kv_head = next(kv_heads);
    reach = {spans[rest], behind, ahead};
    count = lesser(kQueries, reach.span.count * sharing - first);
    first_row = reach.span.first - row_base;
    lowest = greater(first_position, reach.first(row(0)));
    begin = reach.origin() + split * reach.share(splits);
    end = lesser(newest(kQueries - 1) + 1, begin + reach.share(splits));
    is_needed = count > 0 && begin < end;
    // In a long chunk, a sliding window has left the first tiles behind.
    begin = greater(begin, lowest / kLanes * kLanes);
  }

  // Queries past the span's end repeat its last one.
  INLINE int row(int query) const { return (first + lesser(query, count - 1)) / sharing; }
  INLINE int oldest(int query) const { return greater(lowest, reach.first(row(query))); }
  INLINE int newest(int query) const { return reach.last(row(query)); }
  // The query's place in [rows][heads].
  INLINE int64_t index(int query) const {
    return int64_t(first_row + row(query)) * heads + kv_head * sharing + (first + lesser(query, count - 1)) % sharing;
  }
  // Where the query's sums go, followed by its softmax's maximum and denominator.
  INLINE float* partial(float* partials, int query) const { return partials + (index(query) * splits + split) * (kPadded + 2); }
};
