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

constexpr int64_t kTaskRows = 4096, kTaskElements = 1 << 16, kElementsWorthSharing = 1 << 16;

// Stamps are tested a run at a time, into a bit for each row.
constexpr int64_t kRun = 64, kWidestJoined = 16;

// Rows are stepped this many at a time, and prefetched as far ahead. They come in rising order, and more did not help.
constexpr int64_t kAhead = 8;

template <typename Test>
REC_INLINE uint64_t bits_where(const unsigned* stamps, int64_t count, Test test) {
  uint64_t bits = 0;
  if (count < kRun) {
    for (int64_t i = 0; i < count; ++i) bits |= uint64_t{test(stamps[i])} << i;
    return bits;
  }
  uint8_t flags[kRun];
#pragma omp simd
  for (int i = 0; i < kRun; ++i) flags[i] = test(stamps[i]);
  // The product gathers the low bits of eight bytes in its top byte.
  for (int i = 0; i < kRun; i += 8) {
    uint64_t eight;
    std::memcpy(&eight, flags + i, 8);
    bits |= (eight * 0x0102040810204080ull >> 56) << i;
  }
  return bits;
}

inline int64_t list_rows(uint64_t bits, int64_t first, int64_t* rows) {
  int64_t count = 0;
  for (; bits; bits &= bits - 1) rows[count++] = first + __builtin_ctzll(bits);
  return count;
}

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

// Decoupled decay, which is all that is left of the step of a row at rest.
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

  // Where neither the rule nor the rounding tells rows apart, neighbours can be taken as one wide row.
  static void as_one_row(StepGroup function, Step step, int64_t begin, int64_t count, float* zeros) {
    const int64_t start = begin * step.table.width, row = 0;
    Table& table = step.table;
    table.weight = static_cast<float*>(table.weight) + start, table.rows = 1, table.width *= count;
    for (float** state : {&table.first, &table.second, &table.third}) *state = *state ? *state + start : nullptr;
    function(step, {&row, 1, 0, zeros});
  }

  void run(const Task& task, float* zeros) const {
    Step step = *task.step;
    const Idle idle = step.idle;
    const bool fp32 = element_bytes == 4, shrinks = step.coefficients.shrink != 1;
    const bool joins = fp32 && !row_wise && step.table.width <= kWidestJoined;
    // It is fastest to shrink long runs, swept rows included. Only a narrow type, which is rounded once, cannot.
    if (fp32) step.coefficients.shrink = 1;
    int64_t rows[kTaskRows + kAhead], count = 0;
    for (int64_t begin = task.begin; begin < task.end; begin += kRun) {
      const int64_t size = std::min(kRun, task.end - begin);
      const auto where = [&](auto test) { return bits_where(idle.stamps + begin, size, test); };
      if (shrinks) {
        const uint64_t shrunk = fp32 ? where([&](unsigned stamp) { return stamp != static_cast<unsigned>(idle.now); })
                                     : where([&](unsigned stamp) { return is_at_rest(idle, stamp); });
        if (!~shrunk && fp32) as_one_row(shrink_group, *task.step, begin, kRun, nullptr);
        else shrink_group(*task.step, {rows + count, list_rows(shrunk, begin, rows + count), 0, nullptr});
      }
      const uint64_t swept = where([&](unsigned stamp) { return is_swept(idle, stamp); });
      if (!~swept && joins) as_one_row(step_group, step, begin, kRun, zeros);
      else count += list_rows(swept, begin, rows + count);
    }
    if (!count) return;

    const int64_t padded = ceil_div(step.table.width, kLanes) * kLanes, row_bytes = step.table.width * element_bytes;
    std::fill_n(rows + count, kAhead, rows[count - 1]);
    for (int64_t first = 0; first < count; first += kAhead) {
      const Group group{rows + first, std::min(kAhead, count - first), kAhead, zeros};
      // The step prefetches the weights of the odd rows.
      for (int64_t r = 0; r < group.count; r += 2)
        prefetch(reinterpret_cast<uintptr_t>(step.table.weight) + group.rows[r + kAhead] * row_bytes, row_bytes);
      step_group(step, group);
      // Row-wise Adagrad leaves the prepared gradients in place of the sums.
      if (row_wise) std::fill_n(zeros, group.count * padded, 0.0f);
    }
  }
};

}  // namespace

REC_EXPORT Result rec_sweep(const Table* tables, int64_t table_count, Storage storage, int64_t rule,
                            const StepScalars* scalars, int64_t threads) try {
  const std::vector<Step> steps = steps_of(tables, table_count, scalars);
  std::vector<Task> tasks;
  int64_t elements = 0, zero_count = kRun * kWidestJoined;
  for (const Step& step : steps) {
    const int64_t rows = step.table.rows, width = step.table.width, padded = ceil_div(width, kLanes) * kLanes;
    if (!width) continue;
    const int64_t size = std::clamp(kTaskElements / width / kRun * kRun, kRun, kTaskRows);
    for (int64_t begin = 0; begin < rows; begin += size) tasks.push_back({&step, begin, std::min(begin + size, rows)});
    elements += rows * width, zero_count = std::max(zero_count, kAhead * padded);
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
