// Keeps the drafts that equal the samples, and lays out the draft head's passes.
// A work-group of one part takes one sequence.
KERNEL(const Span* spans, const int* tokens, const int* positions, const int* samples, const int* following,
       const int* limits, Span* kept_spans, int* next_tokens, int* last_rows, Span* chain_spans,
       int* chain_tokens, int* chain_positions, int span_rows, int sequences, int axes, int depth) {
  const int sequence = group_id(), first = sequence * span_rows;
  const Span span = spans[sequence];
  int accepted = following ? span.count - 1 : 0;
  while (accepted + 1 < span.count && tokens[first + accepted + 1] == samples[first + accepted]) ++accepted;
  int last = 0;
  if (span.count) last = !following ? samples[first + accepted] : *following < 0 ? samples[0] : *following;

  SPREAD(row, span_rows) next_tokens[first + row] = row < accepted ? tokens[first + row + 1] : last;
  SPREAD(pass, depth) {
    const int at = pass * sequences + sequence, position = span.start + accepted + 1 + pass;
    chain_spans[at] = {span.slot, position, span.count && position < limits[sequence]};
    for (int axis = 0; axis < axes; ++axis)
      chain_positions[at * axes + axis] = positions[(first + accepted) * axes + axis] + pass;
  }
  if (!leader()) return;
  kept_spans[sequence] = {span.slot, span.start + 1, span.count ? accepted + 1 : 0};
  last_rows[sequence] = first + accepted;
  chain_tokens[sequence] = last;
}
