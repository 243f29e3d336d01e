// Lays out DFlash's input: a sequence's newest token, then mask tokens. A work-group of one sub-group takes one sequence.
KERNEL(const Span* link_spans, const int* link_tokens, const int* link_positions, const LinkProgress* link_progress,
       Span* spans, int* owners, int* tokens, int* positions, Span* sampled_spans, int axes, int block, int mask_token) {
  const int link = group_id(), first = link * block;
  const Span span = link_spans[link];
  SPREAD(row, block) {
    owners[first + row] = link;
    tokens[first + row] = row ? mask_token : link_tokens[link];
    for (int axis = 0; axis < axes; ++axis) positions[(first + row) * axes + axis] = link_positions[link * axes + axis] + row;
  }
  if (!leader()) return;
  const int count = span.count * lesser(block, link_progress[link].limit - span.start);
  spans[link] = {span.slot, span.start, count, first};
  sampled_spans[link] = {span.slot, span.start, greater(count - 1, 0), first};
}
