// Applies a row's summed gradient: the arithmetic of row_update.h, a vector at a time.
#pragma once

#include "abi.h"

namespace rec {

// One table's step.
struct Step {
  Table table;
  float *first, *second;
  Coefficients coefficients;
  float scale;
  Noise noise;
};

// Calls `body(column, lanes)` for each vector of a row.
template <typename Body>
REC_INLINE void each_vector(int64_t width, const Part& last, Body body) {
  int64_t column = 0;
  for (; column + kLanes < width; column += kLanes) body(column, Whole{});
  body(column, last);
}

REC_INLINE Vec prepare(const Coefficients& c, float scale, Vec sum, Vec weight) {
  Vec g;
#pragma omp simd
  for (int lane = 0; lane < kLanes; ++lane) g[lane] = prepare_gradient(c, scale, sum[lane], weight[lane]);
  return g;
}

// `sums` is padded with zeros to whole vectors.
template <typename T, int kRule>
void step_row(const Step& step, int64_t row, const float* sums) {
  const Coefficients c = step.coefficients;
  const float scale = step.scale;
  const int64_t width = step.table.width;
  const Part last = last_part(width);
  T* const weights = static_cast<T*>(step.table.weight) + row * width;

  float rate = 0.0f;
  if constexpr (kRule == kRowWiseAdagrad) {
    Vec squares = {};
    each_vector(width, last, [&](int64_t column, const auto& lanes) __attribute__((always_inline)) {
      const Vec g = prepare(c, scale, load(sums + column), load(weights + column, lanes));
      squares += g * g;
    });
    rate = row_wise_rate(c, sum_lanes(squares) / width, step.first[row]);
  }

  constexpr bool kFirst = kRule != kSgd && kRule != kRowWiseAdagrad, kSecond = kRule == kAdam;
  float* const firsts = kFirst ? step.first + row * width : nullptr;
  float* const seconds = kSecond ? step.second + row * width : nullptr;
  const unsigned noise = row_noise(step.noise.seed, step.noise.first_row + row);
  const unsigned first_column = step.noise.first_column;
  each_vector(width, last, [&](int64_t column, const auto& lanes) __attribute__((always_inline)) {
    Vec weight = load(weights + column, lanes), first = {}, second = {};
    if constexpr (kFirst) first = load(firsts + column, lanes);
    if constexpr (kSecond) second = load(seconds + column, lanes);
    const Vec g = prepare(c, scale, load(sums + column), weight);
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) {
      float m = first[lane], v = second[lane];
      float w = step_element<kRule>(c, rate, g[lane], weight[lane], m, v);
      if constexpr (!std::is_same_v<T, float>) {
        const unsigned bits = element_noise(noise, first_column + static_cast<unsigned>(column) + lane);
        w = std::is_same_v<T, Fp16> ? round_to_fp16(w, bits) : round_to_bf16(w, bits);
      }
      weight[lane] = w, first[lane] = m, second[lane] = v;
    }
    store(weights + column, weight, lanes);
    if constexpr (kFirst) store(firsts + column, first, lanes);
    if constexpr (kSecond) store(seconds + column, second, lanes);
  });
}

using StepRow = void (*)(const Step&, int64_t, const float*);

inline StepRow step_row_for(Storage storage, int64_t rule) {
  return with_storage(storage, [&](auto type) {
    using T = decltype(type);
    constexpr StepRow kRules[] = {step_row<T, kSgd>, step_row<T, kMomentum>, step_row<T, kAdagrad>,
                                  step_row<T, kRowWiseAdagrad>, step_row<T, kAdam>};
    return kRules[rule];
  });
}

}  // namespace rec
