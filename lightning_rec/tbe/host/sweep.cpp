// Steps the rows that the update left out, with a gradient of zero. A task is a range of one table's rows. Each row is
// on its own, so the result does not depend on the number of threads.
#include <omp.h>

#include <new>

#ifdef __SSE__
#include <xmmintrin.h>
#endif

#include "step.h"

namespace rec {
namespace {

constexpr int64_t kTaskRows = 4096, kTaskElements = 1 << 18, kElementsWorthSharing = 1 << 16;

// Stamps are tested a run at a time. Most runs are alike throughout: all swept, or all at rest.
constexpr int64_t kRun = 64, kWidestJoined = 16;

struct Task {
  const Step* step;
  int64_t begin, end;
};

// An idle row's momentum decays into the subnormals and sticks there, where many CPUs take a hundred times as long.
struct FlushSubnormals {
#ifdef __SSE__
  const unsigned before = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(before | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(before); }
#endif
};

// All that is left of the step of a row at rest.
template <typename T>
void shrink_rows(const Step& step, const Group& group) {
  const float shrink = step.coefficients.shrink;
  const Noise noise = step.noise;
  const int64_t width = step.table.width;
  const Part last = last_part(width);
  for (int64_t r = 0; r < group.count; ++r) {
    T* const row = static_cast<T*>(step.table.weight) + group.rows[r] * width;
    const unsigned noise_of_row = row_noise(noise.seed, noise.first_row + group.rows[r]);
    each_vector(width, last, [&](int64_t column, const auto& lanes) __attribute__((always_inline)) {
      Vec weight = load(row + column, lanes);
      const unsigned first_column = noise.first_column + column;
#pragma omp simd
      for (int lane = 0; lane < kLanes; ++lane)
        weight[lane] = round_to<T>(weight[lane] * shrink, noise_of_row, first_column + lane);
      store(row + column, weight, lanes);
    });
  }
}

struct Sweep {
  StepGroup step_group, shrink_group;
  int64_t element_bytes;
  bool row_wise;

  // Narrow rows fill no vector. Where the rule and the rounding do not know rows apart, a run is one wide row.
  bool joins(const Step& step) const { return element_bytes == 4 && !row_wise && step.table.width <= kWidestJoined; }

  static void as_one_row(StepGroup function, Step step, int64_t begin, int64_t count, float* zeros) {
    const int64_t start = begin * step.table.width, row = 0;
    step.table = {static_cast<float*>(step.table.weight) + start, 1, count * step.table.width};
    for (float** state : {&step.first, &step.second, &step.third}) *state = *state ? *state + start : nullptr;
    function(step, {&row, 1, 0, zeros});
  }

  void run(const Task& task, float* zeros) const {
    const Step& step = *task.step;
    const Idle idle = step.idle;
    const bool shrinks = step.coefficients.shrink != 1;
    int64_t swept[kTaskRows + 2 * kMaxGroup], count = 0;
    for (int64_t begin = task.begin; begin < task.end; begin += kRun) {
      const int64_t size = std::min(kRun, task.end - begin);
      const unsigned* const stamps = idle.stamps + begin;
      int moving = 0, resting = 0;
#pragma omp simd reduction(+ : moving, resting)
      for (int64_t i = 0; i < size; ++i) moving += is_swept(idle, stamps[i]), resting += is_at_rest(idle, stamps[i]);

      if (moving == size && joins(step)) as_one_row(step_group, step, begin, size, zeros);
      else if (moving)
        for (int64_t i = 0; i < size; ++i) swept[count] = begin + i, count += is_swept(idle, stamps[i]);

      if (!shrinks || !resting) continue;
      if (resting == size && joins(step)) {
        as_one_row(shrink_group, step, begin, size, nullptr);
      } else {
        int64_t rows[kRun], found = 0;
        for (int64_t i = 0; i < size; ++i) rows[found] = begin + i, found += is_at_rest(idle, stamps[i]);
        shrink_group(step, {rows, found, 0, nullptr});
      }
    }
    step_rows(step, swept, count, zeros);
  }

  // `rows` has room for those that are prefetched past its end.
  void step_rows(const Step& step, int64_t* rows, int64_t count, float* zeros) const {
    if (!count) return;
    const int64_t padded = ceil_div(step.table.width, kLanes) * kLanes, size = group_size(padded), ahead = 2 * size;
    const int64_t row_bytes = step.table.width * element_bytes;
    std::fill_n(rows + count, ahead, rows[count - 1]);
    for (int64_t first = 0; first < count; first += size) {
      const Group group{rows + first, std::min(size, count - first), ahead, zeros};
      // The step prefetches the weights of the odd rows.
      for (int64_t r = 0; r < group.count; r += 2)
        prefetch(reinterpret_cast<uintptr_t>(step.table.weight) + group.rows[r + ahead] * row_bytes, row_bytes);
      step_group(step, group);
      // Row-wise Adagrad leaves the prepared gradients in place of the sums.
      if (row_wise) std::fill_n(zeros, group.count * padded, 0.0f);
    }
  }
};

}  // namespace

REC_EXPORT Result rec_sweep(const Table* tables, int64_t table_count, int64_t threads, Storage storage, int64_t rule,
                            float* const* states, const Coefficients* coefficients, const Noise* noise,
                            const Idle* idle) try {
  const std::vector<Step> steps = steps_of(tables, table_count, states, coefficients, noise, idle, nullptr);
  std::vector<Task> tasks;
  int64_t elements = 0, zero_count = kRun * kWidestJoined;
  for (const Step& step : steps) {
    const int64_t rows = step.table.rows, width = step.table.width, padded = ceil_div(width, kLanes) * kLanes;
    if (!width) continue;
    const int64_t size = std::clamp(kTaskElements / width, kRun, kTaskRows);
    for (int64_t begin = 0; begin < rows; begin += size) tasks.push_back({&step, begin, std::min(begin + size, rows)});
    elements += rows * width, zero_count = std::max(zero_count, group_size(padded) * padded);
  }
  if (elements < kElementsWorthSharing) threads = 1;
  std::vector<float> zeros(threads * zero_count);
  const StepGroup shrink = with_storage(storage, [](auto type) -> StepGroup { return shrink_rows<decltype(type)>; });
  const Sweep sweep{step_group_for(storage, rule), shrink, storage == kFp32 ? 4 : 2, rule == kRowWiseAdagrad};

#pragma omp parallel num_threads(threads)
  {
    [[maybe_unused]] const FlushSubnormals flush;
#pragma omp for schedule(dynamic) nowait
    for (size_t t = 0; t < tasks.size(); ++t) sweep.run(tasks[t], zeros.data() + omp_get_thread_num() * zero_count);
  }
  return kFine;
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

}  // namespace rec
