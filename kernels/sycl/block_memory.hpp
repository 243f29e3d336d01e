// How the kernels on the matrix units move their operands.

// Local memory is read and written in blocks of n runs of sixteen words, which need no address for each lane.
template <int n>
INLINE Vec<uint32_t, n> load_local(const uint32_t* from) {
  return __spirv_SubgroupBlockReadINTEL<Vec<uint32_t, n>>((const __attribute__((opencl_local)) uint32_t*)from);
}
INLINE uint32_t load_local(const uint32_t* from) {
  return __spirv_SubgroupBlockReadINTEL<uint32_t>((const __attribute__((opencl_local)) uint32_t*)from);
}
template <int n>
INLINE void store_local(uint32_t* to, Vec<uint32_t, n> words) {
  __spirv_SubgroupBlockWriteINTEL((__attribute__((opencl_local)) uint32_t*)to, words);
}

// Returns true for any aligned address, but the compiler cannot foresee that. A branch on the result keeps the
// loads above apart from their uses. Otherwise it reuses one load's registers for the next, and only one is in flight.
INLINE bool issue_loads(const void* loaded) {
  if constexpr (kEmulated || unit::kNarrow) return true;  // On Alchemist, the branch would defeat `keep_whole`.
  __spirv_ControlBarrier(__spv::Scope::Subgroup, __spv::Scope::Subgroup, 0);
  return broadcast(uint32_t(uint64_t(loaded)), 0) != 1;
}
