// Applies a row's summed gradient: the arithmetic of row_update.h, a vector at a time.
#pragma once

#include <cmath>

#include "sums.h"

namespace rec {

// One table's step.
struct Step {
  Table table;
  Coefficients coefficients;
  float scale;
  Noise noise;
  Idle idle;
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

template <typename T>
REC_INLINE float round_to(float x, unsigned noise_of_row, unsigned column) {
  if constexpr (std::is_same_v<T, Fp16>) return round_to_fp16(x, element_noise(noise_of_row, column));
  if constexpr (std::is_same_v<T, Bf16>) return round_to_bf16(x, element_noise(noise_of_row, column));
  return x;
}

template <typename T, int kRule>
void step_group(const Step& step, const Group& group) {
  constexpr bool kFirst = kStates<kRule> > 0, kSecond = kStates<kRule> > 1, kThird = kStates<kRule> > 2;
  // Copies, which the compiler can keep in registers across the stores.
  const Coefficients c = step.coefficients;
  const Noise noise = step.noise;
  const float scale = step.scale;
  float *const firsts = step.table.first, *const seconds = step.table.second, *const thirds = step.table.third;
  float* const sums = group.sums;
  const int64_t *const rows = group.rows, count = group.count, ahead = group.ahead;
  const int64_t width = step.table.width, padded = ceil_div(width, kLanes) * kLanes;
  const Part last = last_part(width);
  T* const weights = static_cast<T*>(step.table.weight);

  // With no clip and no weight decay, this is all that `prepare` does.
  const bool only_scaled = c.l2 == 0 && std::isinf(c.clip);
  const float factor = c.sign * scale;

  float rates[kMaxGroup];
  if constexpr (kRule == kRowWiseAdagrad) {
    alignas(kLine) float totals[(kMaxGroup + 1) * kLanes];
    float states[kMaxGroup] = {};
    for (int64_t r = 0; r < count; ++r) {
      __builtin_prefetch(firsts + rows[r + ahead]);
      float* const sum = sums + r * padded;
      Vec squares = {};
      const auto keep = [&](int64_t column, Vec g) { store(sum + column, g), squares += g * g; };
      if (only_scaled) {
        for (int64_t column = 0; column < padded; column += kLanes) keep(column, load(sum + column) * factor);
      } else {
        each_vector(width, last, [&](int64_t column, const auto& lanes) __attribute__((always_inline)) {
          keep(column, prepare(c, scale, load(sum + column), load(weights + rows[r] * width + column, lanes)));
        });
      }
      store(totals + r * kLanes, squares), states[r] = firsts[rows[r]];
    }
    sum_lanes(totals, count);
    // A loop of its own, so that one square root and two divisions serve a whole vector of rows.
    const float columns = width;
    for (int64_t first = 0; first < count; first += kLanes) {
#pragma omp simd
      for (int64_t r = first; r < first + kLanes; ++r) rates[r] = row_wise_rate(c, totals[r] / columns, states[r]);
    }
    for (int64_t r = 0; r < count; ++r) firsts[rows[r]] = states[r];
  }

  for (int64_t r = 0; r < count; ++r) {
    if constexpr (kFirst) prefetch(reinterpret_cast<uintptr_t>(firsts + rows[r + ahead] * width), width * 4);
    if constexpr (kSecond) prefetch(reinterpret_cast<uintptr_t>(seconds + rows[r + ahead] * width), width * 4);
    if constexpr (kThird) prefetch(reinterpret_cast<uintptr_t>(thirds + rows[r + ahead] * width), width * 4);
    if (r % 2) prefetch(reinterpret_cast<uintptr_t>(weights + rows[r + ahead] * width), width * sizeof(T));
    const int64_t start = rows[r] * width;
    const float rate = kRule == kRowWiseAdagrad ? rates[r] : 0.0f;
    const unsigned noise_of_row = row_noise(noise.seed, noise.first_row + rows[r]);
    each_vector(width, last, [&](int64_t column, const auto& lanes) __attribute__((always_inline)) {
      Vec weight = load(weights + start + column, lanes), g = load(sums + r * padded + column);
      Vec first = {}, second = {}, third = {};
      if constexpr (kFirst) first = load(firsts + start + column, lanes);
      if constexpr (kSecond) second = load(seconds + start + column, lanes);
      if constexpr (kThird) third = load(thirds + start + column, lanes);
      if constexpr (kRule != kRowWiseAdagrad) g = only_scaled ? g * factor : prepare(c, scale, g, weight);
      const unsigned first_column = noise.first_column + column;
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane) {
        float m = first[lane], v = second[lane], peak = third[lane];
        const float w = step_element<kRule>(c, rate, g[lane], weight[lane], m, v, peak);
        weight[lane] = round_to<T>(w, noise_of_row, first_column + lane);
        first[lane] = m, second[lane] = v, third[lane] = peak;
      }
      store(weights + start + column, weight, lanes);
      if constexpr (kFirst) store(firsts + start + column, first, lanes);
      if constexpr (kSecond) store(seconds + start + column, second, lanes);
      if constexpr (kThird) store(thirds + start + column, third, lanes);
    });
  }
}

using StepGroup = void (*)(const Step&, const Group&);

// Defined in update.cpp alone, so that the rules are compiled once.
StepGroup step_group_for(Storage storage, int64_t rule);

inline std::vector<Step> steps_of(const Table* tables, int64_t count, const StepScalars* scalars) {
  std::vector<Step> steps;
  for (const Table* table = tables; table < tables + count; ++table) {
    const Scalars& own = scalars_at(scalars, table->scalars);
    steps.push_back({*table, own.coefficients, own.scale, {own.seed, table->first_row, table->first_column},
                     idle_of(*table, scalars)});
  }
  return steps;
}

}  // namespace rec
