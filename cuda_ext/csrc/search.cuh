#pragma once

namespace rec {

using i64 = long long;

// The last index in [low, high) for which `holds`, which must turn false only once. `low` if there is none.
// Whatever `holds` answers, it is asked only about indices inside (low, high).
template <typename Index, typename Predicate>
__device__ __forceinline__ Index last_where(Index low, Index high, Predicate holds) {
  while (high - low > 1) {
    const Index middle = low + (high - low) / 2;
    if (holds(middle)) low = middle;
    else high = middle;
  }
  return low;
}

}  // namespace rec
