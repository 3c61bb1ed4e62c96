// How threads share a row, for every kernel.
//
// A *group* of kLanes neighbouring threads works on one row at a time. Each lane holds kPerLane vectors of kVector
// columns, interleaved so that the group's accesses are contiguous. A row that is wider than one group can hold is cut
// into slices, one for each blockIdx.y. geometry.py chooses the REC_ values.
#pragma once

#include "row_update.h"
#include "search.cuh"

namespace rec {

struct fp32 {
  static constexpr int kBytes = 4;
  static __device__ float widen(unsigned bits) { return __uint_as_float(bits); }
  static __device__ unsigned narrow(float x) { return __float_as_uint(x); }
  static __device__ float round(float x, unsigned) { return x; }
};

struct bf16 {
  static constexpr int kBytes = 2;
  static __device__ float widen(unsigned bits) { return __uint_as_float(bits << 16); }
  static __device__ unsigned narrow(float x) { return __float_as_uint(x) >> 16; }
  static __device__ float round(float x, unsigned noise) { return round_to_bf16(x, noise); }
};

#ifdef __CUDACC__
REC_INLINE float half_to_float(unsigned short bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

REC_INLINE unsigned short float_to_half(float x) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}
#endif

struct fp16 {
  static constexpr int kBytes = 2;
  static __device__ float widen(unsigned bits) { return half_to_float(static_cast<unsigned short>(bits)); }
  static __device__ unsigned narrow(float x) { return float_to_half(x); }
  static __device__ float round(float x, unsigned noise) { return round_to_fp16(x, noise); }
};

using Stored = REC_STORED;
constexpr int kWidth = REC_WIDTH, kVector = REC_VECTOR, kLanes = REC_LANES, kPerLane = REC_PER_LANE;
constexpr int kThreads = REC_THREADS, kGroups = kThreads / kLanes;
constexpr int kElements = kPerLane * kVector, kSlice = kLanes * kElements, kSlices = (kWidth + kSlice - 1) / kSlice;

REC_INLINE int lane() { return threadIdx.x % kLanes; }
REC_INLINE int group() { return threadIdx.x / kLanes; }

// The column of this lane's element `i`.
REC_INLINE int column(int i) {
  return (kSlices > 1 ? blockIdx.y * kSlice : 0) + (i / kVector * kLanes + lane()) * kVector + i % kVector;
}

REC_INLINE bool in_row(int i) { return kWidth % kSlice == 0 || column(i / kVector * kVector) < kWidth; }

REC_INLINE unsigned group_mask() { return (0xFFFFFFFFu >> (32 - kLanes)) << (threadIdx.x % 32 / kLanes * kLanes); }

template <typename T>
REC_INLINE T sum_over_lanes(T x) {
#pragma unroll
  for (int distance = kLanes / 2; distance > 0; distance /= 2) x += __shfl_xor_sync(group_mask(), x, distance);
  return x;
}

// Rows that pass through once are marked for early eviction, which leaves L2 to the data that is read again.
enum Use { kReused, kOnce };

template <Use kUse, typename Word>
REC_INLINE Word read(const char* address) {
  const Word* word = reinterpret_cast<const Word*>(address);
  return kUse == kOnce ? __ldcs(word) : __ldg(word);
}

template <Use kUse, typename Word>
REC_INLINE void write(char* address, Word value) {
  Word* word = reinterpret_cast<Word*>(address);
  if (kUse == kOnce) __stcs(word, value);
  else *word = value;
}

// One lane's share of a row, moved kAccess elements at a time. It stays in its stored form until `get`, because a
// conversion next to the load would wait for it, and keep the next row's load from starting.
template <typename Type, int kAccess>
struct Piece {
  static constexpr int kBytes = Type::kBytes * kAccess;
  static constexpr int kPacked = Type::kBytes == 2 && kAccess > 1 ? 2 : 1;
  unsigned bits[kElements / kPacked] = {};

  __device__ __forceinline__ float get(int i) const {
    return Type::widen(kPacked == 1 ? bits[i] : i % 2 ? bits[i / 2] >> 16 : bits[i / 2] & 0xFFFFu);
  }

  // Elements are set in rising order.
  __device__ __forceinline__ void set(int i, float x) {
    bits[i / kPacked] = i % kPacked ? bits[i / kPacked] | Type::narrow(x) << 16 : Type::narrow(x);
  }

  template <Use kUse>
  __device__ __forceinline__ void load(const void* rows, i64 row = 0) {
    const char* start = static_cast<const char*>(rows) + row * (kWidth * Type::kBytes);
#pragma unroll
    for (int i = 0; i < kElements; i += kAccess) {
      if (!in_row(i)) continue;
      const char* address = start + column(i) * Type::kBytes;
      unsigned* to = bits + i / kPacked;
      if constexpr (kBytes == 16) {
        const uint4 word = read<kUse, uint4>(address);
        to[0] = word.x, to[1] = word.y, to[2] = word.z, to[3] = word.w;
      } else if constexpr (kBytes == 8) {
        const uint2 word = read<kUse, uint2>(address);
        to[0] = word.x, to[1] = word.y;
      } else if constexpr (kBytes == 4) {
        to[0] = read<kUse, unsigned>(address);
      } else {
        to[0] = read<kUse, unsigned short>(address);
      }
    }
  }

  template <Use kUse>
  __device__ __forceinline__ void store(void* rows, i64 row = 0) const {
    char* start = static_cast<char*>(rows) + row * (kWidth * Type::kBytes);
#pragma unroll
    for (int i = 0; i < kElements; i += kAccess) {
      if (!in_row(i)) continue;
      char* address = start + column(i) * Type::kBytes;
      const unsigned* from = bits + i / kPacked;
      if constexpr (kBytes == 16) write<kUse>(address, uint4{from[0], from[1], from[2], from[3]});
      else if constexpr (kBytes == 8) write<kUse>(address, uint2{from[0], from[1]});
      else if constexpr (kBytes == 4) write<kUse>(address, from[0]);
      else write<kUse>(address, static_cast<unsigned short>(from[0]));
    }
  }
};

using Weights = Piece<Stored, kVector>;
// Part of a row of an output or of its gradient, which a neighbour of odd width can leave less aligned than the table.
using Activations = Piece<fp32, REC_ACTIVATION_VECTOR>;
using Floats = Piece<fp32, (kVector < 4 ? kVector : 4)>;

template <typename Sum, typename Term>
REC_INLINE void add(Sum& sum, const Term& term, float factor = 1.0f) {
#pragma unroll
  for (int i = 0; i < kElements; ++i) sum.set(i, sum.get(i) + factor * term.get(i));
}

}  // namespace rec
