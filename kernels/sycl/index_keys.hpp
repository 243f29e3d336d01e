// One sequence's index keys for sparse attention, in a pool of [pages][groups][kSize].
struct IndexKeys {
  uint8_t* pool;
  const int* table;
  int page_groups;
  INLINE Cache* at(int group) const {
    return reinterpret_cast<Cache*>(pool) + (int64_t(table[group / page_groups]) * page_groups + group % page_groups) * kSize;
  }
};
