// Adds each sub-group's run of x to the run of the sub-group before it, through local memory.
// Its arguments plant the faults of test_strict.py.
KERNEL(const uint8_t* x, float* out, float* scratch, int offset, int skew, int idle, int peek, int poke, int waits) {
  LOCAL(float, shared, kSubgroups * kLanes);
  store(shared + subgroup_id() * kLanes, Floats(0.f));
  barrier();
  uint8_t own = x[offset + subgroup_id() * kLanes + first_lane()];
  // A skewed lane asks for another address, and an idle one for none. Neither uses the result.
  if (first_lane() != idle) {
    uint8_t loaded;
    load_runs<1>(x + offset + subgroup_id() * kLanes + (first_lane() == skew ? 4 : 0), &loaded);
    if (first_lane() != skew) own = loaded;
  }
  store(shared + subgroup_id() * kLanes, Floats(own));
  scratch[poke] = x[peek];
  if (waits) barrier();
  store(out + subgroup_id() * kLanes, own + (subgroup_id() ? load(shared + (subgroup_id() - 1) * kLanes) : 0.f));
}
