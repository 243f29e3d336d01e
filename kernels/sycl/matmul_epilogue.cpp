// Adds the bias, applies the gated activation and writes the output, for a tile that torch multiplied.
// A work-group takes one row.
KERNEL(const Dense* product, const float* bias, OPERAND(out), int panels, int first_panel) {
  constexpr int kSides = kGated ? 2 : 1;
  const Dense* row = product + int64_t(group_id()) * panels * kPanel;
  for (int panel = subgroup_id() * kSides; panel < panels; panel += kSubgroups * kSides) {
    const auto total = [&](int at) {
      return load(row + panel * kPanel + at) + (bias ? load(bias + (first_panel + panel) * kPanel + at) : Floats(0.f));
    };
    const auto result = [&](int lane) { return kGated ? Gate::of(total(lane), total(kPanel + lane)) : total(lane); };
    AS_OPERAND(out).write(group_id(), (first_panel + panel) / kSides, result(0), result(kLanes));
  }
}
