// A hash table from 64-bit ids to rows, and the first vector of an id. Written once for the host and for CUDA.
//
// A bucket is one cache line. It counts the ids that were offered to it, so a count above kSlots says that some have
// gone on to the next. No id is reserved to mark an empty slot. Only ids that are distinct and absent are inserted, and
// never beside a search, so one atomic add is all the agreement that threads need.
//
// The libraries that do this serve either the host or CUDA, reserve ids, and own their memory, which here is a tensor.
#pragma once

#include "row_update.h"

namespace rec {

constexpr int kSlots = 5;

struct alignas(64) Bucket {
  long long ids[kSlots];
  int values[kSlots];
  unsigned count;
};

struct Index {
  Bucket* buckets;
  long long size;
  unsigned long long salt;  // Random, so that no set of ids is slow.
};

REC_INLINE unsigned long long mix(unsigned long long x) {
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ull;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBull;
  return x ^ (x >> 31);
}

REC_INLINE long long home_of(const Index& index, long long id) {
  return (mix(static_cast<unsigned long long>(id) + index.salt) >> 32) * index.size >> 32;
}

REC_INLINE long long next_bucket(const Index& index, long long bucket) {
  return bucket + 1 < index.size ? bucket + 1 : 0;
}

// The id's value, or `missing`. There are always more slots than ids, so some bucket ends the search.
REC_INLINE long long find(const Index& index, long long id, long long home, long long missing) {
  for (long long b = home;; b = next_bucket(index, b)) {
    const Bucket& bucket = index.buckets[b];
    // Without a branch for each slot, since which one holds the id cannot be predicted.
    int value = -1;
    for (int slot = 0; slot < kSlots; ++slot) {
      const int matches = (bucket.ids[slot] == id) & (static_cast<unsigned>(slot) < bucket.count);
      value &= bucket.values[slot] | (matches - 1);
    }
    if (value >= 0) return value;
    if (bucket.count <= kSlots) return missing;
  }
}

// `claim` adds one to a count, and returns what it was.
template <typename Claim>
REC_INLINE void insert(const Index& index, long long id, int value, Claim claim) {
  for (long long b = home_of(index, id);; b = next_bucket(index, b)) {
    Bucket& bucket = index.buckets[b];
    const unsigned slot = claim(&bucket.count);
    if (slot >= kSlots) continue;
    bucket.ids[slot] = id, bucket.values[slot] = value;
    return;
  }
}

// A shard that is to get first vectors. `stored` is the place of its type among fp32, fp16, bf16 and fp64.
struct FirstVectors {
  void* weight;
  long long stored, first_row, rows, first_column, width;
  unsigned long long seed;
  double deviation;
};

REC_INLINE unsigned mix32(unsigned x) {
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
  x = (x ^ (x >> 13)) * 0xC2B2AE35u;
  return x ^ (x >> 16);
}

// One element. It is the sum of four uniform numbers, which is close to normal, and unlike a logarithm has the same
// bits on every device. What depends on the column is in 32 bits, which a CPU can vectorise.
REC_INLINE float first_value(const FirstVectors& to, long long id, unsigned column) {
  const unsigned long long of_id = mix(mix(to.seed) ^ static_cast<unsigned long long>(id));
  const unsigned low = of_id, high = of_id >> 32, place = static_cast<unsigned>(to.first_column) + column;
  const unsigned one = mix32(mix32(low + place * 0x9E3779B9u) ^ high), other = mix32(one + low);
  const int sum = (one & 0xFFFF) + (one >> 16) + (other & 0xFFFF) + (other >> 16);
  return static_cast<float>(sum - 131070) * static_cast<float>(to.deviation * (1 / 37837.227));
}

REC_INLINE void write_first(const FirstVectors& to, long long id, long long row, long long column) {
  const float value = first_value(to, id, column);
  const long long at = (row - to.first_row) * to.width + column;
  if (to.stored == 0) static_cast<float*>(to.weight)[at] = value;
  if (to.stored == 3) static_cast<double*>(to.weight)[at] = value;
  if (to.stored == 2) static_cast<unsigned short*>(to.weight)[at] = same_bits<unsigned>(round_to_bf16(value, 0x8000)) >> 16;
  if (to.stored == 1) {
    const float rounded = round_to_fp16(value, 0x8000), size = rounded < 0 ? -rounded : rounded;
    // Scaled so that fp16's exponent lines up with fp32's, subnormals included.
    const unsigned rest = size > 65504.0f ? 0x7C00u : same_bits<unsigned>(size * 0x1p-112f) >> 13;
    static_cast<unsigned short*>(to.weight)[at] = (same_bits<unsigned>(value) >> 16 & 0x8000u) | rest;
  }
}

}  // namespace rec
