// The only code that differs between instruction sets: a vector of floats, and its loads and stores for each type.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "row_update.h"

namespace rec {

struct Fp16 {
  uint16_t bits;
};
struct Bf16 {
  uint16_t bits;
};

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(kLanes * 4)));
using Words = uint32_t __attribute__((vector_size(kLanes * 4)));
using Halves = uint16_t __attribute__((vector_size(kLanes * 2)));

// The first `count` lanes of a vector. Memory under the other lanes is never touched, and they load as zero.
struct Part {
  int count;
#if defined(__AVX512F__)
  __mmask16 mask = static_cast<__mmask16>((1u << count) - 1);
#elif defined(__AVX2__)
  __m256i mask = _mm256_cmpgt_epi32(_mm256_set1_epi32(count), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
#endif
};
struct Whole {};

// `narrow` is only given values that the type holds exactly, or that overflow it.
#if defined(__AVX512F__)
REC_INLINE Vec widen(Halves h, Fp16) { return _mm512_maskz_cvtph_ps(0xFFFF, (__m256i)h); }
REC_INLINE Halves narrow(Vec v, Fp16) { return (Halves)_mm512_maskz_cvtps_ph(0xFFFF, v, _MM_FROUND_TO_NEAREST_INT); }
REC_INLINE Words extend(Halves h) { return (Words)_mm512_maskz_cvtepu16_epi32(0xFFFF, (__m256i)h); }
#elif defined(__AVX2__)
REC_INLINE Vec widen(Halves h, Fp16) { return _mm256_cvtph_ps((__m128i)h); }
REC_INLINE Halves narrow(Vec v, Fp16) { return (Halves)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
REC_INLINE Words extend(Halves h) { return (Words)_mm256_cvtepu16_epi32((__m128i)h); }
#else
REC_INLINE Words extend(Halves h) { return __builtin_convertvector(h, Words); }

// Both avoid fp32 subnormals, which torch.set_flush_denormal would turn into zeros.
REC_INLINE Vec widen(Halves h, Fp16) {
  const Words bits = extend(h), size = bits & 0x7FFFu;
  const Words subnormal = (Words)((Vec)(size | 0x3F000000u) - 0.5f);
  const Words normal = (size << 13) + (112u << 23), special = (size << 13) | 0x7F800000u;
  return (Vec)((size < 0x0400u ? subnormal : size < 0x7C00u ? normal : special) | (bits & 0x8000u) << 16);
}

REC_INLINE Halves narrow(Vec v, Fp16) {
  const Words bits = (Words)v, size = bits & 0x7FFFFFFFu;
  const Words subnormal = (Words)((Vec)size + 0.5f) & 0x07FFu;
  const Words normal = (size >> 13) - (112u << 10), special = ((Words)(size > 0x7F800000u) & 0x0200u) | 0x7C00u;
  const Words half = size < (113u << 23) ? subnormal : size < (143u << 23) ? normal : special;
  return __builtin_convertvector(half | (bits >> 16 & 0x8000u), Halves);
}
#endif
REC_INLINE Vec widen(Halves h, Bf16) { return (Vec)(extend(h) << 16); }
REC_INLINE Halves narrow(Vec v, Bf16) { return __builtin_convertvector((Words)v >> 16, Halves); }
REC_INLINE Vec widen(Vec v, float) { return v; }
REC_INLINE Vec narrow(Vec v, float) { return v; }

template <typename T>
struct Packed {
  using type = Halves;
};
template <>
struct Packed<float> {
  using type = Vec;
};

template <typename T>
REC_INLINE Vec load(const T* from, Whole = {}) {
  typename Packed<T>::type packed;
  std::memcpy(&packed, from, sizeof packed);
  return widen(packed, T{});
}

template <typename T>
REC_INLINE void store(T* to, Vec value, Whole = {}) {
  const auto packed = narrow(value, T{});
  std::memcpy(to, &packed, sizeof packed);
}

template <typename T>
REC_INLINE Vec load(const T* from, const Part& part) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps(part.mask, from);
  else return widen((Halves)_mm256_maskz_loadu_epi16(part.mask, from), T{});
#else
  if (part.count == kLanes) return load(from);
#if defined(__AVX2__)
  if constexpr (sizeof(T) == 4) return _mm256_maskload_ps(from, part.mask);
#endif
  T lanes[kLanes] = {};
  for (int lane = 0; lane < kLanes; ++lane)
    if (lane < part.count) lanes[lane] = from[lane];
  return load(lanes);
#endif
}

template <typename T>
REC_INLINE void store(T* to, Vec value, const Part& part) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(to, part.mask, value);
  else _mm256_mask_storeu_epi16(to, part.mask, (__m256i)narrow(value, T{}));
#else
  if (part.count == kLanes) return store(to, value);
  T lanes[kLanes];
  store(lanes, value);
  for (int lane = 0; lane < kLanes; ++lane)
    if (lane < part.count) to[lane] = lanes[lane];
#endif
}

// Leaves the sums of `count` vectors at the start of `values`, which has room for one vector more. Adding neighbours,
// again and again, keeps every lane busy.
REC_INLINE void sum_lanes(float* values, int64_t count) {
  store(values + count * kLanes, Vec{});
  for (int lanes = kLanes / 2; lanes; lanes /= 2) {
    for (int64_t first = 0; first < count * lanes; first += kLanes) {
      const float* const pairs = values + 2 * first;
      Vec sums;
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) sums[lane] = pairs[2 * lane] + pairs[2 * lane + 1];
      store(values + first, sums);
    }
  }
}

constexpr int kLine = 64;

// The address is an integer because it may come from an id that has not been checked yet. The number of prefetches
// does not depend on it, which keeps the branches predictable.
// `padded` is `bytes` rounded up to whole vectors, for callers that know that at compile time.
REC_INLINE void prefetch(uintptr_t address, int64_t bytes, int64_t padded) {
  for (int64_t offset = 0; offset < padded; offset += kLine)
    __builtin_prefetch(reinterpret_cast<void*>(address + offset));
  __builtin_prefetch(reinterpret_cast<void*>(address + bytes - 1));
}
REC_INLINE void prefetch(uintptr_t address, int64_t bytes) { prefetch(address, bytes, bytes); }

// Rows are handled in blocks of columns whose sums fit in registers.
constexpr int kBlockVectors = kLanes == 16 ? 16 : 12;
constexpr int kBlock = kBlockVectors * kLanes;

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The last vector of `columns` columns.
REC_INLINE Part last_part(int64_t columns) { return Part{static_cast<int>((columns - 1) % kLanes + 1)}; }

// Calls `body` with `vectors`, from 1 to kBlockVectors, as a compile-time constant.
template <int kVectors = 1, typename Body>
inline auto with_vectors(int64_t vectors, Body body) {
  if constexpr (kVectors < kBlockVectors)
    if (vectors > kVectors) return with_vectors<kVectors + 1>(vectors, body);
  return body(std::integral_constant<int, kVectors>{});
}

// The running sum of a block of columns.
template <int kVectors>
struct Sum {
  Vec vectors[kVectors] = {};

  template <typename T>
  __attribute__((always_inline)) void add(const T* row, float factor, const Part& last) {
#pragma GCC unroll 16
    for (int v = 0; v < kVectors - 1; ++v) vectors[v] += factor * load(row + v * kLanes);
    vectors[kVectors - 1] += factor * load(row + (kVectors - 1) * kLanes, last);
  }

  template <typename Last>
  __attribute__((always_inline)) void write(float* to, float factor, const Last& last) const {
#pragma GCC unroll 16
    for (int v = 0; v < kVectors - 1; ++v) store(to + v * kLanes, factor * vectors[v]);
    store(to + (kVectors - 1) * kLanes, factor * vectors[kVectors - 1], last);
  }
};

}  // namespace rec
