// Steps the rows that the update left out, with a gradient of zero, in the tables of one width.
//
// A block takes a *tile* of kTile neighbouring rows. Its threads read the tile's stamps together and list the rows that
// have work, so that no group idles where few rows move. The groups then go down the lists, several rows at a time.
// Each row is on its own, so the order of a list changes no result.
#include "row.cuh"

namespace rec {

constexpr int kTile = REC_TILE, kRows = REC_ROWS, kRowsAtRest = kElements > 4 ? 2 : 4;
static_assert(kTile % kThreads == 0 && kTile <= 1 << 16);

struct Arguments {
  const KeyedTable* tables;  // Here `first_key` counts the tiles of the tables before.
  const i64* status;
  const StepScalars* step;
  double* squares;
  i64 table_count;
};

// Decoupled decay is all that is left of the step of a row at rest.
REC_INLINE void shrink(const Table& table, const Scalars& scalars, i64 row, const Weights& weight) {
  const unsigned noise = row_noise(scalars.seed, table.first_row + row);
  Weights shrunk;
#pragma unroll
  for (int i = 0; i < kElements; ++i) {
    const float value = weight.get(i) * scalars.coefficients.shrink;
    shrunk.set(i, Stored::round(value, element_noise(noise, static_cast<int>(table.first_column) + column(i))));
  }
  shrunk.store<kOnce>(table.weight, row);
}

extern "C" __global__ void __launch_bounds__(kThreads, REC_BLOCKS) sweep_rows(const Arguments a) {
  __shared__ unsigned short swept[kTile], resting[kTile];
  __shared__ unsigned swept_count, resting_count;
  __shared__ KeyedTable table;
  if (*a.status || a.step->skip != kSkipNothing) return;
  if (threadIdx.x == 0) {
    table = a.tables[last_where<int>(0, a.table_count, [&](int t) { return a.tables[t].first_key <= blockIdx.x; })];
    swept_count = resting_count = 0;
  }
  __syncthreads();

  const i64 first_row = (blockIdx.x - table.first_key) * kTile;
  const Idle idle = idle_of(table, a.step);
  const bool shrinks = scalars_at(a.step, table.scalars).coefficients.shrink != 1.0f;
#pragma unroll
  for (int round = 0; round < kTile / kThreads; ++round) {
    const int place = round * kThreads + threadIdx.x;
    if (first_row + place >= table.rows) continue;
    const unsigned stamp = __ldg(idle.stamps + first_row + place);
    if (is_swept(idle, stamp)) swept[atomicAdd(&swept_count, 1u)] = place;
    if (shrinks && is_at_rest(idle, stamp)) resting[atomicAdd(&resting_count, 1u)] = place;
  }
  __syncthreads();

#pragma unroll 1
  for (unsigned first = group(); first < swept_count; first += kRows * kGroups) {
    Row loaded[kRows];
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
      if (first + k * kGroups < swept_count) loaded[k].load(table, first_row + swept[first + k * kGroups]);
    }
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
      if (first + k * kGroups >= swept_count) continue;
      const int place = swept[first + k * kGroups];
      double* squares = a.squares + (static_cast<i64>(blockIdx.x) * kTile + place) * (kSlices + 1);
      loaded[k].finish(table, a.step, first_row + place, Floats(), squares);
    }
  }

  if constexpr (kRule == kAdam || kRule == kAmsgrad) {
#pragma unroll 1
    for (unsigned first = group(); first < resting_count; first += kRowsAtRest * kGroups) {
      Weights weights[kRowsAtRest];
#pragma unroll
      for (int k = 0; k < kRowsAtRest; ++k) {
        if (first + k * kGroups >= resting_count) continue;
        weights[k].load<kOnce>(table.weight, first_row + resting[first + k * kGroups]);
      }
#pragma unroll
      for (int k = 0; k < kRowsAtRest; ++k) {
        if (first + k * kGroups >= resting_count) continue;
        shrink(table, scalars_at(a.step, table.scalars), first_row + resting[first + k * kGroups], weights[k]);
      }
    }
  }
}

}  // namespace rec
