// The operations of id_map.h, with a thread for each id, or for each element of a first vector.
#include "id_map.h"
#include "search.cuh"

namespace rec {

constexpr int kThreads = REC_THREADS;

REC_INLINE i64 thread() { return static_cast<i64>(blockIdx.x) * kThreads + threadIdx.x; }

struct Arguments {
  Index index;
  const i64* ids;
  i64* values;
  i64 count, missing;
};

extern "C" __global__ void __launch_bounds__(kThreads) find_ids(const Arguments a) {
  if (thread() >= a.count) return;
  const i64 id = __ldg(a.ids + thread());
  a.values[thread()] = find(a.index, id, home_of(a.index, id), a.missing);
}

// Passes by the ids whose value is negative.
extern "C" __global__ void __launch_bounds__(kThreads) insert_ids(const Arguments a) {
  if (thread() >= a.count || a.values[thread()] < 0) return;
  insert(a.index, a.ids[thread()], a.values[thread()], [](unsigned* count) { return atomicAdd(count, 1u); });
}

struct ClearArguments {
  Index index;
  const bool* condition;
};

extern "C" __global__ void __launch_bounds__(kThreads) clear_index(const ClearArguments a) {
  if (!*a.condition) return;
  for (i64 b = thread(); b < a.index.size; b += static_cast<i64>(gridDim.x) * kThreads) a.index.buckets[b].count = 0;
}

struct WriteArguments {
  FirstVectors to;
  const i64* ids;
  const i64* rows;
  i64 count;
};

// Few of a batch's ids are new, so a block first lists those of its own that are, and then shares out their elements.
extern "C" __global__ void __launch_bounds__(kThreads) write_first_vectors(const WriteArguments a) {
  __shared__ unsigned count, places[kThreads];
  if (threadIdx.x == 0) count = 0;
  __syncthreads();
  const i64 row = thread() < a.count ? a.rows[thread()] - a.to.first_row : -1;
  if (0 <= row && row < a.to.rows) places[atomicAdd(&count, 1u)] = threadIdx.x;
  __syncthreads();
  for (i64 e = threadIdx.x; e < count * a.to.width; e += kThreads) {
    const i64 place = static_cast<i64>(blockIdx.x) * kThreads + places[e / a.to.width];
    write_first(a.to, a.ids[place], a.rows[place], e % a.to.width);
  }
}

}  // namespace rec
