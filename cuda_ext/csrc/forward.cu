// The lookup, for all features of one width.
//
// `pool`: a block takes neighbouring bags of one feature, and each of its groups takes kBags of them. A group loads
// kRows rows of each of its bags before it adds any, so short bags and long ones both keep several rows in flight.
// `gather`: each group copies the rows of kBags ids.
//
// Both check the ids and the offsets as they go, read nothing out of bounds, and leave one fault in `status`.
#include "common.cuh"

namespace rec {

constexpr int kBags = REC_BAGS, kRows = REC_ROWS;
constexpr bool kWeighted = REC_WEIGHTED, kStaged = REC_STAGED;
enum Fault { kBadId = 1, kBadOffsets = 2 };

struct Feature {
  const void* table;
  i64 rows, index, column, mean, staged;
};

struct Arguments {
  const Feature* features;
  const i64* ids;
  const i64* offsets;
  const float* weights;
  const i64* count;  // If not null: how many of the `id_count` ids are in use.
  float* output;
  unsigned long long* status;
  const void* staged;  // With `slots`, as stage.cu left them for the features that are `staged`.
  const unsigned* slots;
  i64 feature_count, batch, bag_count, id_count, output_width, blocks_per_feature, layout;
};

// Bad offsets outrank a bad id, because they send good ids to the wrong table.
REC_INLINE void report(const Arguments& a, unsigned long long fault, i64 feature, i64 value) {
  if (atomicMax(a.status, fault) < fault) a.status[1] = feature, a.status[2] = value, a.status[3] = a.layout;
}

REC_INLINE i64 ids_in_use(const Arguments& a) { return a.count ? __ldg(a.count) : a.id_count; }

REC_INLINE bool fits(const Arguments& a, i64 bag, i64 begin, i64 end) {
  return 0 <= begin && begin <= end && end <= a.id_count && (bag > 0 || begin == 0) &&
         (bag < a.bag_count - 1 || end == ids_in_use(a));
}

REC_INLINE bool inside(i64 id, i64 rows) {
  return static_cast<unsigned long long>(id) < static_cast<unsigned long long>(rows);
}

REC_INLINE void read(const Arguments& a, const Feature& feature, i64 id, i64 position, Weights& row) {
  const bool staged = kStaged && feature.staged;
  row.load<kReused>(staged ? a.staged : feature.table, staged ? __ldg(a.slots + position) : id);
}

// Ids without a single bag, which no check of a bag can see.
REC_INLINE bool refuse_stray_ids(const Arguments& a) {
  if (a.batch == 0 && ids_in_use(a) > 0) report(a, kBadOffsets, 0, 0);
  return a.batch == 0;
}

extern "C" __global__ void __launch_bounds__(kThreads, REC_BLOCKS) pool(const Arguments a) {
  if (refuse_stray_ids(a)) return;
  const unsigned blocks = a.blocks_per_feature, features = a.feature_count;
  // With short bags the output is half of the traffic, and it is written fastest in its own order. With long ones,
  // taking one table at a time keeps more of its hot rows in L2.
  const bool by_sample = kBags > 1;
  const Feature feature = a.features[by_sample ? blockIdx.x % features : blockIdx.x / blocks];
  const i64 first_sample = (by_sample ? blockIdx.x / features : blockIdx.x % blocks) * (kGroups * kBags) + group();

  // Positions fit 31 bits: the launcher refuses more ids.
  int begin[kBags] = {}, length[kBags] = {}, longest = 0, misfit = -1;
  {
    i64 from[kBags], to[kBags];
#pragma unroll
    for (int b = 0; b < kBags; ++b) {
      const i64 sample = first_sample + b * kGroups;
      const i64* offset = a.offsets + feature.index * a.batch + (sample < a.batch ? sample : 0);
      from[b] = __ldg(offset), to[b] = __ldg(offset + 1);
    }
#pragma unroll
    for (int b = 0; b < kBags; ++b) {
      const i64 sample = first_sample + b * kGroups;
      if (sample >= a.batch) continue;
      if (fits(a, feature.index * a.batch + sample, from[b], to[b])) begin[b] = from[b], length[b] = to[b] - from[b];
      else misfit = b;
      longest = length[b] > longest ? length[b] : longest;
    }
  }
  if (misfit >= 0) report(a, kBadOffsets, feature.index, first_sample + misfit * kGroups);

  Activations sums[kBags];
  int bad = -1;
#pragma unroll 1
  for (int done = 0; done < longest; done += kRows) {
    i64 ids[kBags * kRows];
    float factors[kBags * kRows];
    Weights rows[kBags * kRows];
#pragma unroll
    for (int k = 0; k < kBags * kRows; ++k) {
      const int b = k / kRows, i = done + k % kRows;
      ids[k] = i < length[b] ? __ldg(a.ids + begin[b] + i) : -1;
      factors[k] = kWeighted && i < length[b] ? __ldg(a.weights + begin[b] + i) : 1.0f;
    }
#pragma unroll
    for (int k = 0; k < kBags * kRows; ++k) {
      const int b = k / kRows, i = done + k % kRows;
      if (inside(ids[k], feature.rows)) read(a, feature, ids[k], begin[b] + i, rows[k]);
      else if (i < length[b]) bad = begin[b] + i;
    }
#pragma unroll
    for (int k = 0; k < kBags * kRows; ++k) add(sums[k / kRows], rows[k], factors[k]);
  }
  if (bad >= 0) report(a, kBadId, feature.index, a.ids[bad]);

#pragma unroll
  for (int b = 0; b < kBags; ++b) {
    const i64 sample = first_sample + b * kGroups;
    if (sample >= a.batch) continue;
    Activations result;
    add(result, sums[b], feature.mean && length[b] > 1 ? __frcp_rn(length[b]) : 1.0f);
    result.store<kOnce>(a.output + sample * a.output_width + feature.column);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, REC_BLOCKS) gather(const Arguments a) {
  if (refuse_stray_ids(a)) return;
  const i64 thread = static_cast<i64>(blockIdx.x) * kThreads + threadIdx.x;
  if (thread < a.bag_count && !fits(a, thread, a.offsets[thread], a.offsets[thread + 1])) {
    const unsigned bag = thread, batch = a.batch;
    report(a, kBadOffsets, bag / batch, bag % batch);
  }

  const i64 first = static_cast<i64>(blockIdx.x) * (kGroups * kBags) + group();
  i64 ids[kBags];
  int features[kBags];
  Weights rows[kBags];
#pragma unroll
  for (int b = 0; b < kBags; ++b) ids[b] = first + b * kGroups < a.id_count ? __ldg(a.ids + first + b * kGroups) : -1;
#pragma unroll
  for (int b = 0; b < kBags; ++b) {
    const auto started = [&](int f) { return __ldg(a.offsets + f * a.batch) <= first + b * kGroups; };
    features[b] = last_where<int>(0, a.feature_count, started);
  }
#pragma unroll
  for (int b = 0; b < kBags; ++b) {
    const Feature& feature = a.features[features[b]];
    if (inside(ids[b], feature.rows)) read(a, feature, ids[b], first + b * kGroups, rows[b]);
    else if (first + b * kGroups < a.id_count) report(a, kBadId, features[b], ids[b]);
  }
#pragma unroll
  for (int b = 0; b < kBags; ++b) {
    const i64 position = first + b * kGroups;
    if (position >= a.id_count) continue;
    Activations result;
    add(result, rows[b], kWeighted ? __ldg(a.weights + position) : 1.0f);
    result.store<kOnce>(a.output, position);
  }
}

}  // namespace rec
