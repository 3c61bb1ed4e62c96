// Copies each distinct row of a lookup once, for tables in host memory, where every read crosses the bus.
//
// The ids are sorted as in keys.cuh, with their positions as the values. A row goes to the *slot* of `staged` that has
// the number of its first entry in that order, and each position learns its row's slot.
#include "common.cuh"
#include "keys.cuh"

namespace rec {

constexpr int kRows = REC_ROWS;

struct Source {
  const void* table;
  i64 first_key, rows;
};

struct Arguments {
  const Source* sources;  // Those of this width, by rising key.
  const Key* keys;
  const unsigned* positions;
  unsigned* slots;
  void* staged;
  i64 source_count, count;
};

extern "C" __global__ void __launch_bounds__(kThreads) stage_rows(const Arguments a) {
  const i64 first = static_cast<i64>(blockIdx.x) * (kGroups * kRows) + group();
  Weights rows[kRows];
  bool copies[kRows] = {};
#pragma unroll
  for (int r = 0; r < kRows; ++r) {
    const i64 entry = first + r * kGroups;
    if (entry >= a.count) continue;
    const Key key = a.keys[entry];
    const bool is_first = entry == 0 || a.keys[entry - 1] != key;
    if (lane() == 0 && blockIdx.y == 0)
      a.slots[a.positions[entry]] = is_first ? entry : last_where<i64>(-1, entry, [&](i64 i) { return a.keys[i] < key; }) + 1;
    const Source source = a.sources[last_where<int>(0, a.source_count, [&](int s) { return a.sources[s].first_key <= key; })];
    copies[r] = is_first && source.first_key <= key && key < source.first_key + source.rows;
    if (copies[r]) rows[r].load<kOnce>(source.table, key - source.first_key);
  }
#pragma unroll
  for (int r = 0; r < kRows; ++r)
    if (copies[r]) rows[r].store<kReused>(a.staged, first + r * kGroups);
}

}  // namespace rec
