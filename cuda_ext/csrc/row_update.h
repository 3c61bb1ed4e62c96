// The arithmetic of one row's update, written once for the host and the CUDA kernels.
//
// A kernel sums a row's gradient in fp32, passes each element through `prepare_gradient` and then `step_element`,
// and stores the result, through `round_to_fp16` or `round_to_bf16` if the table is not fp32. Row-wise Adagrad
// needs the whole prepared row first, for `row_wise_rate`. A sweep does the same with a sum of zero.
//
// NVRTC has no standard headers, so this file includes none.
#pragma once

#ifdef __CUDACC__
#define REC_INLINE __device__ __forceinline__
#define REC_BUILTIN(name) name
#else
#define REC_INLINE static inline __attribute__((always_inline))
#define REC_BUILTIN(name) __builtin_##name
#endif

namespace rec {

// The values of `Rule` in tbe/spec.py.
enum Rule : int { kSgd, kMomentum, kAdagrad, kRowWiseAdagrad, kAdam, kAmsgrad, kRmsprop, kRmspropMomentum };

// How many numbers of state a rule keeps for each element.
template <int kRule>
constexpr int kStates = kRule == kAmsgrad                             ? 3
                        : kRule == kAdam || kRule == kRmspropMomentum ? 2
                        : kRule == kSgd || kRule == kRowWiseAdagrad   ? 0
                                                                      : 1;

// The fields of `Coefficients` in tbe/spec.py, which explains them, and then the gradient's clip value.
struct Coefficients {
  float lr, eps, sign, l2, shrink, beta1, gain1, beta2, gain2, lookahead, clip;
};

REC_INLINE float prepare_gradient(const Coefficients& c, float scale, float sum, float weight) {
  float g = sum * scale;
  // Comparisons, unlike fminf and fmaxf, keep a NaN as torch.clamp does.
  g = g > c.clip ? c.clip : g;
  g = g < -c.clip ? -c.clip : g;
  return c.sign * g + c.l2 * weight;
}

// Adds the row's mean squared gradient to `state`, and returns the `rate` for `step_element`.
REC_INLINE float row_wise_rate(const Coefficients& c, float mean_square, float& state) {
  state += mean_square;
  return c.lr / (REC_BUILTIN(sqrtf)(state) + c.eps);
}

// Returns the new weight. `first`, `second` and `third` are the element's state, where the rule has any.
template <int kRule>
REC_INLINE float step_element(const Coefficients& c, float rate, float g, float weight, float& first, float& second,
                              float& third) {
  if constexpr (kRule == kMomentum) {
    first = c.beta1 * first + c.gain1 * g;
    return weight - c.lr * (c.lookahead != 0.0f ? g + c.beta1 * first : first);
  } else if constexpr (kRule == kAdagrad) {
    first += g * g;
    return weight - c.lr * g / (REC_BUILTIN(sqrtf)(first) + c.eps);
  } else if constexpr (kRule == kRowWiseAdagrad) {
    return weight - rate * g;
  } else if constexpr (kRule == kAdam || kRule == kAmsgrad) {
    first = c.beta1 * first + c.gain1 * g;
    second = c.beta2 * second + c.gain2 * g * g;
    if constexpr (kRule == kAmsgrad) third = second > third ? second : third;
    return weight * c.shrink - c.lr * first / (REC_BUILTIN(sqrtf)(kRule == kAmsgrad ? third : second) + c.eps);
  } else if constexpr (kRule == kRmsprop || kRule == kRmspropMomentum) {
    first = c.beta1 * first + c.gain1 * g * g;
    const float direction = g / (REC_BUILTIN(sqrtf)(first) + c.eps);
    if constexpr (kRule == kRmspropMomentum) second = c.beta2 * second + direction;
    return weight - c.lr * (kRule == kRmspropMomentum ? second : direction);
  } else {
    return weight - c.lr * g;
  }
}

// The fields of `Idle` in tbe/spec.py, which explains them. `stamps` is null for a table that is not swept.
struct Idle {
  unsigned* stamps;
  const double* decays;
  long long now, horizon, missed;
};

// `TableRecord` in _common/descriptors.py. It stays the same from step to step.
struct Table {
  void* weight;
  long long rows, width;
  float *first, *second, *third;
  unsigned* stamps;
  long long first_row, first_column, scalars;
};

// What does not, as tbe/scalars.py packs it. A `Scalars` for each table follows the `StepScalars`.
enum Skip : long long { kSkipNothing, kSkipSweep, kSkipAll };

struct StepScalars {
  Skip skip;
};

struct Scalars {
  Coefficients coefficients;
  float scale;
  unsigned long long seed;
  long long decays;  // In bytes, from the start of the `StepScalars`.
  long long now, horizon, missed;
};

REC_INLINE const Scalars& scalars_at(const StepScalars* step, long long row) {
  return reinterpret_cast<const Scalars*>(step + 1)[row];
}

REC_INLINE Idle idle_of(const Table& table, const StepScalars* step) {
  const Scalars& own = scalars_at(step, table.scalars);
  const char* decays = reinterpret_cast<const char*>(step) + own.decays;
  return {table.stamps, reinterpret_cast<const double*>(decays), own.now, own.horizon, own.missed};
}

// A row is either updated in this step, or swept, or at rest.
REC_INLINE bool is_swept(const Idle& idle, unsigned stamp) {
  return static_cast<unsigned>(idle.now) - stamp - 1u < static_cast<unsigned>(idle.horizon);
}

REC_INLINE bool is_at_rest(const Idle& idle, unsigned stamp) {
  return static_cast<unsigned>(idle.now) - stamp > static_cast<unsigned>(idle.horizon);
}

// How many steps before this one have passed the row's state by.
REC_INLINE int missed_steps(const Idle& idle, unsigned stamp) {
  const long long rested = idle.now - 1 - stamp - idle.horizon;
  return static_cast<int>(rested < 0 ? 0 : rested < idle.missed ? rested : idle.missed);
}

// What those steps would have made of an element of the first or the second state tensor.
REC_INLINE float catch_up(const Idle& idle, int missed, int slot, float state) {
  return static_cast<float>(state * idle.decays[2 * missed + slot]);
}

// Stochastic rounding draws its bits from the element's place in the whole table, so that the result does not
// depend on the plan, the threads or the device.
REC_INLINE unsigned row_noise(unsigned long long seed, unsigned long long row) {
  unsigned long long x = seed + row * 0x9E3779B97F4A7C15ull;
  x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ull;
  x = (x ^ (x >> 27)) * 0x94D049BB133111EBull;
  return static_cast<unsigned>(x >> 32);
}

// Sixteen random bits.
REC_INLINE unsigned element_noise(unsigned noise_of_row, unsigned column) {
  unsigned x = noise_of_row + column * 0x9E3779B9u;
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
  x = (x ^ (x >> 13)) * 0xC2B2AE35u;
  return x >> 16;
}

template <typename To, typename From>
REC_INLINE To same_bits(From value) {
  To result;
  REC_BUILTIN(memcpy)(&result, &value, sizeof(To));
  return result;
}

// Both return a float that the narrow type holds exactly, and whose mean over `noise` is `x`.
REC_INLINE float round_to_bf16(float x, unsigned noise) {
  const float rounded = same_bits<float>((same_bits<unsigned>(x) + noise) & 0xFFFF0000u);
  return x == x ? rounded : x;
}

REC_INLINE float round_to_fp16(float x, unsigned noise) {
  // fp16 has 10 fraction bits, and below 2^-14 its spacing stays at 2^-24.
  const unsigned exponent = (same_bits<unsigned>(x) >> 23) & 0xFFu;
  const unsigned spacing = (exponent < 113u ? 113u : exponent) - 10u;
  const float dither = (static_cast<float>(static_cast<int>(noise >> 4)) + 0.5f) * (1.0f / 4096.0f);
  const float steps = x * same_bits<float>((254u - spacing) << 23);
  return REC_BUILTIN(floorf)(steps + dither) * same_bits<float>(spacing << 23);
}

}  // namespace rec
