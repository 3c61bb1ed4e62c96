// Steps all dense parameters of one rule in one launch. A block takes kItems * kThreads neighbouring elements of one.
//
// torch's optimizers take their rates from the host, and cannot be told by the device to skip a step. This does as
// the tables' kernels do, so a step needs no wait for the check of its ids, and a graph can follow a schedule.
#include "row_update.h"
#include "search.cuh"

namespace rec {

constexpr int kThreads = REC_THREADS, kItems = REC_ITEMS, kRule = REC_RULE;

struct Parameter {
  float* weight;
  const float* gradient;
  float *first, *second, *third;
  i64 count, first_block, scalars;
};

struct Arguments {
  const Parameter* parameters;
  const i64* status;
  const StepScalars* step;
  i64 parameter_count;
};

extern "C" __global__ void __launch_bounds__(kThreads) step_dense(const Arguments a) {
  if (*a.status || a.step->skip == kSkipAll) return;
  const auto started = [&](int p) { return a.parameters[p].first_block <= blockIdx.x; };
  const Parameter p = a.parameters[last_where<int>(0, a.parameter_count, started)];
  const Coefficients c = scalars_at(a.step, p.scalars).coefficients;
  const i64 start = (blockIdx.x - p.first_block) * (kItems * kThreads) + threadIdx.x;

  float weight[kItems], gradient[kItems], first[kItems] = {}, second[kItems] = {}, third[kItems] = {};
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const i64 e = start + i * kThreads;
    if (e >= p.count) continue;
    weight[i] = p.weight[e], gradient[i] = __ldg(p.gradient + e);
    if constexpr (kStates<kRule> > 0) first[i] = p.first[e];
    if constexpr (kStates<kRule> > 1) second[i] = p.second[e];
    if constexpr (kStates<kRule> > 2) third[i] = p.third[e];
  }
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const i64 e = start + i * kThreads;
    if (e >= p.count) continue;
    // Without decay the weight stays out of it, since zero times an infinite one is NaN.
    const float g = prepare_gradient(c, 1.0f, gradient[i], c.l2 != 0.0f ? weight[i] : 0.0f);
    p.weight[e] = step_element<kRule>(c, 0.0f, g, weight[i], first[i], second[i], third[i]);
    if constexpr (kStates<kRule> > 0) p.first[e] = first[i];
    if constexpr (kStates<kRule> > 1) p.second[e] = second[i];
    if constexpr (kStates<kRule> > 2) p.third[e] = third[i];
  }
}

}  // namespace rec
