// The steps on either side of the sort that do not depend on a table's width.
#include "keys.cuh"

namespace rec {

constexpr int kThreads = REC_THREADS, kItems = REC_ITEMS;
enum Pooling { kSum, kMean, kNone };

// A feature that is left out has no rows.
struct Feature {
  i64 first_key, rows, pooling;
};

struct KeyArguments {
  const Feature* features;
  const i64* ids;
  const i64* offsets;
  const float* weights;
  Key* keys;
  unsigned* values;
  Origin* origins;
  i64 batch, bag_count, id_count, first_id, first_unit, no_key;
};

// This may run before forward's verdict is known, so wrong offsets must do no harm.
__device__ __forceinline__ void make_key(const KeyArguments& a, i64 position, i64 id, unsigned usual_length) {
  const auto started = [&](unsigned bag) { return __ldg(a.offsets + bag) <= position; };
  // Where all bags have one length, which is common, this guess saves the search.
  unsigned bag = static_cast<unsigned>(position) / usual_length;
  if (bag >= a.bag_count || !started(bag) || started(bag + 1)) bag = last_where<unsigned>(0, a.bag_count, started);
  const Feature feature = a.features[bag / static_cast<unsigned>(a.batch)];

  const i64 index = a.first_id + position;
  const unsigned unit = a.first_unit + (feature.pooling == kNone ? position : bag);
  a.keys[index] = 0 <= id && id < feature.rows ? feature.first_key + id : a.no_key;
  a.values[index] = a.origins ? index : unit;
  if (!a.origins) return;
  float factor = a.weights ? __ldg(a.weights + position) : 1.0f;
  if (feature.pooling == kMean) factor /= static_cast<float>(__ldg(a.offsets + bag + 1) - __ldg(a.offsets + bag));
  a.origins[index] = {unit, factor};
}

extern "C" __global__ void __launch_bounds__(kThreads) make_keys(const KeyArguments a) {
  const int first = blockIdx.x * (kItems * kThreads) + threadIdx.x;
  // Past the last bag, a buffer with room to spare holds no ids.
  const i64 end = __ldg(a.offsets + a.bag_count);
  const unsigned per_bag = static_cast<unsigned>(end) / static_cast<unsigned>(a.bag_count);
  i64 ids[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const int position = first + i * kThreads;
    ids[i] = position < a.id_count && position < end ? __ldg(a.ids + position) : -1;
  }
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (first + i * kThreads < a.id_count) make_key(a, first + i * kThreads, ids[i], per_bag ? per_bag : 1u);
  }
}

struct KeyRange {
  i64 first_key, rows;
};

struct TotalArguments {
  const KeyRange* tables;
  const Key* keys;
  const double* squares;
  double* totals;
  i64 count, per_entry;
};

// Block (table, part) adds its part of the table's `squares`, always in the same order.
extern "C" __global__ void __launch_bounds__(kThreads) total_squares(const TotalArguments a) {
  __shared__ double sums[kThreads];
  const KeyRange table = a.tables[blockIdx.x];
  const auto before = [&](i64 key) {
    return (last_where<i64>(-1, a.count, [&](i64 i) { return a.keys[i] < key; }) + 1) * a.per_entry;
  };
  const i64 begin = before(table.first_key), end = before(table.first_key + table.rows);
  double sum = 0.0;
  for (i64 i = begin + blockIdx.y * kThreads + threadIdx.x; i < end; i += gridDim.y * kThreads) sum += a.squares[i];
  sums[threadIdx.x] = sum;
  for (unsigned half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
  }
  if (threadIdx.x == 0) a.totals[blockIdx.x * gridDim.y + blockIdx.y] = sums[0];
}

}  // namespace rec
