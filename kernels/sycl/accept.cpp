// Keeps the drafts that equal the samples, and lays out the draft head's passes.
// A work-group of one part takes one span. Drafting mirrors `drafting` in ops/accept.py.
struct Drafting { int drafts, last_sample, following, limit; };

KERNEL(const Span* spans, const Drafting* drafting, const int* tokens, const int* positions, const int* samples,
       Span* kept_spans, int* next_tokens, int* last_rows, Span* chain_spans, int* chain_tokens,
       int* chain_positions, int sequences, int axes, int depth) {
  const int sequence = group_id();
  const Span span = spans[sequence];
  const Drafting own = drafting[sequence];
  int kept = span.count - own.drafts;
  const auto sample = [&] { return samples[own.last_sample - (span.count - kept)]; };
  while (kept < span.count && tokens[span.first + kept] == sample()) ++kept;
  const int last = span.first + greater(kept - 1, 0);
  const int token = !span.count ? 0 : own.following < 0 ? sample() : own.following;

  SPREAD(row, span.count) next_tokens[span.first + row] = row + 1 < kept ? tokens[span.first + row + 1] : token;
  SPREAD(pass, depth) {
    const int at = pass * sequences + sequence, position = span.start + kept + pass;
    chain_spans[at] = {span.slot, position, span.count && position < own.limit, sequence};
    for (int axis = 0; axis < axes; ++axis) chain_positions[at * axes + axis] = positions[last * axes + axis] + pass;
  }
  if (!leader()) return;
  kept_spans[sequence] = {span.slot, span.start + 1, kept, span.first};
  last_rows[sequence] = last;
  chain_tokens[sequence] = token;
}
