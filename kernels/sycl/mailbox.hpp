// Exchanges between kRanks ranks, in the type Wire. It mirrors layouts/mailbox.py.
// A work-group takes one slot. The sender writes its values into its cell in a peer's mailbox, and then the slot's
// count of exchanges as a flag. A rank polls only its own mailbox: polls of a peer's are reported to miss the flag.
// Sending and receiving are separate launches, so no work-group waits for one that has yet to start.
constexpr int kHeader = 16, kBlockWords = kBlock * sizeof(Wire) / 4;

#ifdef DOTS_SUBGROUP
// Plain accesses between fences, since PCIe need not carry atomics.
INLINE void release() { sycl::atomic_fence(sycl::memory_order::release, sycl::memory_scope::system); }
INLINE void acquire() { sycl::atomic_fence(sycl::memory_order::acquire, sycl::memory_scope::system); }
INLINE void back_off(int) {}
#else
// x86 keeps stores in order, and loads too, so only the compiler needs telling.
INLINE void release() { asm volatile("" : : : "memory"); }
INLINE void acquire() { release(); }
// Ranks may outnumber the cores, so a poll gives its core away: at first briefly, and then for 200 µs.
INLINE void back_off(int polls) {
  constexpr int64_t kSchedYield = 24, kNanosleep = 35;
  const int64_t duration[2] = {0, 200'000};
  if (polls < 64) asm volatile("pause");
  // The compiler silently drops an asm statement that names a register as its operand, so this one moves them.
  else asm volatile("mov %0, %%rax\nmov %1, %%rdi\nxor %%esi, %%esi\nsyscall"
                    : : "r"(polls < 4096 ? kSchedYield : kNanosleep), "r"(uint64_t(duration))
                    : "rax", "rdi", "rsi", "rcx", "r11", "memory");
}
#endif

// A block of floats, of which only the first `count` may be touched.
INLINE void load_some(const float* from, int count, Floats* halves) {
  UNROLL for (int half = 0; half < 2; ++half, from += kLanes, count -= kLanes)
    halves[half] = count >= kLanes ? load(from) : each_lane<float>([&](int lane) { return lane < count ? from[lane] : 0.f; });
}
INLINE void store_some(float* to, int count, const Floats* halves) {
  UNROLL for (int half = 0; half < 2; ++half, to += kLanes, count -= kLanes) {
    if (count >= kLanes) store(to, halves[half]);
    else for_lanes<float>(halves[half], [&](int lane, float value) { if (lane < count) to[lane] = value; });
  }
}

struct Exchange {
  int* state;
  int slot, rank, words;
  uint32_t turn;  // the slot's count of exchanges, with this one

  // In a relayed sum, only this rank gets the slot's parts. It sends their sum to the others.
  INLINE int owner() const { return slot % kRanks; }
  INLINE uint32_t* cell(uint32_t* mailbox, int sender) const {
    return mailbox + ((int64_t(slot) * 2 + turn % 2) * kRanks + sender) * (kHeader + words);
  }

  // In 16 bits, a word holds a value of each half of the block.
  INLINE void write(uint32_t* mailbox, int block, const Floats* halves) const {
    uint32_t* const to = cell(mailbox, rank) + kHeader + block * kBlockWords;
    if constexpr (sizeof(Wire) == 4) store_raw(to, bits_of(halves[0])), store_raw(to + kLanes, bits_of(halves[1]));
    else store_raw(to, encode<Wire>(halves[0]) | encode<Wire>(halves[1]) << 16);
  }
  INLINE void read(uint32_t* inbox, int sender, int block, Floats* halves) const {
    const uint32_t* const from = cell(inbox, sender) + kHeader + block * kBlockWords;
    const Words first = load_raw(from);
    halves[0] = decode<Wire>(first), halves[1] = decode<Wire>(sizeof(Wire) == 4 ? load_raw(from + kLanes) : first >> 16);
  }
  // Every rank adds the same rounded parts in the same order, and so gets the same bits.
  INLINE void sum(uint32_t* inbox, bool is_summed, int block, Floats* totals) const {
    if (is_summed) return read(inbox, owner(), block, totals);
    Floats parts[kRanks][2];
    UNROLL for (int sender = 0; sender < kRanks; ++sender) read(inbox, sender, block, parts[sender]);
    totals[0] = parts[0][0], totals[1] = parts[0][1];
    UNROLL for (int sender = 1; sender < kRanks; ++sender) totals[0] += parts[sender][0], totals[1] += parts[sender][1];
  }

  // Waits for every peer's flag, or only the owner's. If one does not come in `polls` polls, it notes that peer
  // in state[0]. From then on nothing waits, so the step soon ends, and the host reports it.
  // The host ends a wait early by making state[0] negative.
  INLINE void await(uint32_t* inbox, bool only_owner, int polls) const {
    volatile int* const late = state;
    _Pragma("nounroll") for (int sender = subgroup_id(); sender < kRanks && leader(); sender += kSubgroups) {
      if (sender == rank || (only_owner && sender != owner())) continue;
      const volatile uint32_t* const flag = cell(inbox, sender);
      _Pragma("nounroll") for (int poll = 0;; ++poll) {
        acquire();
        if (int(*flag - turn) >= 0 || *late > 0) break;
        if (poll == polls || *late < 0) *late = 1 + sender;
        back_off(poll);
      }
    }
    barrier();
    acquire();
  }
};

// The exchange that a slot's last send began.
INLINE Exchange exchange_in(int slot, int* state, int rank, int words) { return {state, slot, rank, words, uint32_t(state[1 + slot])}; }
