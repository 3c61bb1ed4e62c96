// What happens to a row once its gradient is summed: the optimizer's step, or a measurement of its squares.
//
// Row-wise Adagrad needs the squares of the whole row, so rows of several slices take two launches: one that
// measures each slice, and one that steps.
#pragma once

#include "common.cuh"

namespace rec {

enum Task { kStep, kMeasureForStep, kMeasureNorm };
constexpr int kRule = REC_RULE, kTask = REC_TASK;
constexpr bool kRowWise = kRule == kRowWiseAdagrad;
constexpr bool kHasFirst = kStates<kRule> > 0, kHasSecond = kStates<kRule> > 1, kHasThird = kStates<kRule> > 2;

struct KeyedTable : Table {
  i64 first_key;
};

struct Row {
  Weights weight;
  Floats first, second, third;
  float row_state = 0.0f;

  __device__ __forceinline__ void load(const Table& table, i64 row) {
    if constexpr (kTask != kMeasureNorm) weight.load<kOnce>(table.weight, row);
    if constexpr (kHasFirst) first.load<kOnce>(table.first, row);
    if constexpr (kHasSecond) second.load<kOnce>(table.second, row);
    if constexpr (kHasThird) third.load<kOnce>(table.third, row);
    if (kRowWise && (kSlices == 1 || kTask == kMeasureForStep) && lane() == 0) row_state = table.first[row];
  }

  // `squares` is this row's own: a number for each slice, and then the state from before the step.
  __device__ __forceinline__ void finish(const Table& table, const StepScalars* step, i64 row, const Floats& sum,
                                         double* squares) {
    if constexpr (kTask == kMeasureNorm) {
      double square = 0.0;
#pragma unroll
      for (int i = 0; i < kElements; ++i) square += in_row(i) ? static_cast<double>(sum.get(i)) * sum.get(i) : 0.0;
      square = sum_over_lanes(square);
      if (lane() == 0) squares[blockIdx.y] = square;
      return;
    }
    const Scalars& scalars = scalars_at(step, table.scalars);
    const Coefficients c = scalars.coefficients;
    const float scale = scalars.scale;
    float gradient[kElements], square = 0.0f, rate = 0.0f;
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
      gradient[i] = prepare_gradient(c, scale, sum.get(i), weight.get(i));
      square += in_row(i) ? gradient[i] * gradient[i] : 0.0f;
    }
    if constexpr (kTask == kMeasureForStep) {
      square = sum_over_lanes(square);
      if (lane() == 0) squares[blockIdx.y] = square;
      if (lane() == 0 && blockIdx.y == 0) squares[kSlices] = row_state;
      return;
    }
    if constexpr (kRowWise) {
      if constexpr (kSlices == 1) {
        square = sum_over_lanes(square);
      } else {
        square = 0.0f, row_state = squares[kSlices];
        for (int slice = 0; slice < kSlices; ++slice) square += static_cast<float>(squares[slice]);
      }
      rate = __shfl_sync(group_mask(), row_wise_rate(c, square * (1.0f / kWidth), row_state), 0, kLanes);
      if (lane() == 0 && blockIdx.y == 0) table.first[row] = row_state;
    }

    const unsigned noise = row_noise(scalars.seed, table.first_row + row);
    Weights stepped;
#pragma unroll
    for (int i = 0; i < kElements; ++i) {
      float m = first.get(i), v = second.get(i), peak = third.get(i);
      const float value = step_element<kRule>(c, rate, gradient[i], weight.get(i), m, v, peak);
      stepped.set(i, Stored::round(value, element_noise(noise, static_cast<int>(table.first_column) + column(i))));
      first.set(i, m), second.set(i, v), third.set(i, peak);
    }
    stepped.store<kOnce>(table.weight, row);
    if constexpr (kHasFirst) first.store<kOnce>(table.first, row);
    if constexpr (kHasSecond) second.store<kOnce>(table.second, row);
    if constexpr (kHasThird) third.store<kOnce>(table.third, row);
  }
};

}  // namespace rec
