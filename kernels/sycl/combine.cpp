// The weighted sum of each row's experts, plus the gated shared expert. `splits` work-groups take one row.
KERNEL(const float* results, const float* weights, const int* places, const float* shared,
       const float* shared_gate, float* out, int width, int splits, int gate_stride) {
  const int64_t row = group_id() / splits;
  const float gate = shared ? sigmoid(shared_gate[row * gate_stride]) : 0.f;
  int place[kChoices];
  float weight[kChoices];
  UNROLL for (int each = 0; each < kChoices; ++each) place[each] = places[row * kChoices + each], weight[each] = weights[row * kChoices + each];
  for (int at = (group_id() % splits * kSubgroups + subgroup_id()) * kBlock; at < width; at += splits * kSubgroups * kBlock) {
    // No branch stands between the loads, so all are in flight at once. An absent input loads a dummy address.
    Floats values[kChoices][2], common[2];
    load_many<2>((shared ? shared + row * width : results) + at, common);
    UNROLL for (int each = 0; each < kChoices; ++each) load_many<2>(results + int64_t(greater(place[each], 0)) * width + at, values[each]);
    UNROLL for (int half = 0; half < 2; ++half) {
      Floats total = shared ? common[half] * gate : Floats(0.f);
      UNROLL for (int each = 0; each < kChoices; ++each) total += place[each] < 0 ? Floats(0.f) : values[each][half] * weight[each];
      store(out + row * width + at + half * kLanes, total);
    }
  }
}
