// Kernels are written for "parts" of sixteen lanes that share their control flow. A work-group has
// kParts, or parts(), of them. lanes_vector.hpp and lanes_subgroup.hpp each define:
//
//   Floats, Ints, Words       a value in each lane, with the usual operators and `mask ? a : b`
//   part(), barrier(), LOCAL  the place in the work-group, and the memory that its parts share
//   sum, largest              over one part; group_sum and group_largest cover the work-group
//   each_lane, for_lanes      make or use the lanes one at a time; lane_of reads another value there
//   broadcast                 one lane's value, for all
//   load_runs<n>              n runs of sixteen integers from global memory; on a GPU, in block loads
//   UNROLL_ON_GPU             for a loop that would spill on a CPU, and index memory on a GPU
//   ByteDots<bits>            up to eight sums of four unsigned codes times four signed bytes;
//                             every code counts as kOffset less than it is
//   shuffle_bytes<low, high>  each byte's entry in a table of sixteen, if kShufflesBytes
#include <cstdint>
#include <utility>

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("unroll")
// Shares a scalar loop between the lanes of a part.
#define SPREAD(index, count) for (int index = first_lane(); index < (count); index += kLaneStep)

constexpr int kLanes = 16;
constexpr int kBlock = 32;  // activations are padded to, and rounded in, blocks of this width
constexpr float kInfinity = __builtin_inff();

template <class T, int n>
using Vec = T __attribute__((ext_vector_type(n)));

// One sequence's share of a step: `count` rows from row `first` on, appended at position `start`.
struct Span {
  int slot, start, count, first;
  INLINE bool has(int row) const { return row - first < count; }
  INLINE int position(int row) const { return start + row - first; }
};

// Mirrors Links.progress in ops/accept.py.
struct LinkProgress { int done, limit; };
