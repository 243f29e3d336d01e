// out[i] = x[rows[i]]
KERNEL(const float* x, const int* rows, OPERAND(out), int stride, int blocks) {
  const float* row = x + int64_t(rows ? rows[group_id()] : group_id()) * stride;
  for (int block = subgroup_id(); block < blocks; block += kSubgroups)
    AS_OPERAND(out).write(group_id(), block, load(row + block * kBlock), load(row + block * kBlock + kLanes));
}
