// Deals the tables out to threads, which sum each gradient per distinct row and then step the rows or take a norm.
#include <omp.h>

#include <memory>
#include <new>
#include <numeric>

#include "step.h"
#include "sums.h"

namespace rec {
namespace {

constexpr int64_t kCostOfSharing = 1 << 18;

// Either steps or norms.
struct Call {
  const Step* steps = nullptr;
  StepGroup step_group = nullptr;
  int64_t element_bytes = 0;
  double* norms = nullptr;
};

double sum_of_squares(const float* values, int64_t count) {
  double sum = 0;
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < count; ++i) sum += double{values[i]} * values[i];
  return sum;
}

// Keeps the sweep from these rows, and brings the state of those that were at rest up to date.
void mark_group(const Step& step, const Group& group) {
  const Idle idle = step.idle;
  const int64_t width = step.table.width;
  float* const states[] = {step.table.first, step.table.second};
  for (int64_t r = 0; r < group.count; ++r) {
    __builtin_prefetch(idle.stamps + group.rows[r + group.ahead]);
    const int64_t row = group.rows[r];
    const int missed = missed_steps(idle, idle.stamps[row]);
    idle.stamps[row] = idle.now;
    for (int slot = 0; missed && slot < 2 && states[slot]; ++slot) {
      float* const state = states[slot] + row * width;
#pragma omp simd
      for (int64_t column = 0; column < width; ++column) state[column] = catch_up(idle, missed, slot, state[column]);
    }
  }
}

void run_job(const Team& team, const Job& job, const Workspace& space, float* sums, const Call& call) {
  const uint64_t* terms = sort_terms(team, job, space);
  Sorted sorted{job, space, terms, job.terms, job.shift(), space.grads, job.padded_width(),
                job.table.width * call.element_bytes};
  sorted.count = sorted.start_of(job.table.rows);
  if (job.copies_grads()) {
    for (const Segment& segment : job.segments) copy_grads(team, job, segment, space.grads);
  } else {
    sorted.grads = job.segments[0].grad(), sorted.grad_stride = job.segments[0].lookup->columns;
  }
  const int64_t stretches = ceil_div(sorted.count, kPiece);
  if (team.rank == 0) std::fill_n(space.norms, stretches, 0.0);
  team.barrier();
  const auto finish = [&](int64_t stretch) {
    return [&, stretch](const Group& group) {
      if (call.steps && call.steps[job.index].idle.stamps) mark_group(call.steps[job.index], group);
      if (call.steps) call.step_group(call.steps[job.index], group);
      else space.norms[stretch] += sum_of_squares(group.sums, group.count * job.padded_width());
    };
  };
  team.each(stretches, [&](int64_t stretch) { sum_stretch(sorted, stretch, sums, finish(stretch)); });
  team.each(stretches, [&](int64_t stretch) { join_pieces(sorted, stretch, finish(stretch)); });
  if (call.norms && team.rank == 0) call.norms[job.index] = std::accumulate(space.norms, space.norms + stretches, 0.0);
}

// Lays a job's workspace out from `address`, and returns where it ends.
uintptr_t lay_out(const Job& job, int64_t team_size, uintptr_t address, Workspace& space) {
  const auto take = [&](auto*& array, int64_t count) {
    array = reinterpret_cast<std::remove_reference_t<decltype(array)>>(address);
    address += ceil_div(count * sizeof *array, kLine) * kLine;
  };
  const int64_t stretches = ceil_div(job.terms, kPiece);
  take(space.terms, job.terms + kTermsAhead);
  take(space.spare, job.terms + kTermsAhead);
  take(space.weighted, job.weighted ? job.terms : 0);
  take(space.grads, job.copies_grads() ? job.grads * job.padded_width() : 0);
  take(space.partials, 2 * stretches * job.padded_width());
  take(space.norms, stretches);
  take(space.counts, team_size * kMaxBuckets);
  return address;
}

// Kept from call to call, because fresh memory costs a page fault every 4 KiB.
uintptr_t scratch(size_t bytes) {
  static thread_local std::unique_ptr<char[]> memory;
  static thread_local size_t capacity = 0;
  if (bytes > capacity) {
    memory.reset(), capacity = 0;
    memory.reset(new char[bytes + bytes / 4 + kLine]), capacity = bytes + bytes / 4;
  }
  return (reinterpret_cast<uintptr_t>(memory.get()) + kLine - 1) & -kLine;
}

bool offsets_fit(const Segment& segment) {
  const int64_t *offsets = segment.offsets, batch = segment.lookup->batch;
  int64_t falls = 0;
  for (int64_t bag = 0; bag < batch; ++bag) falls += offsets[bag + 1] < offsets[bag];
  return !falls && offsets[0] >= 0 && offsets[batch] <= segment.lookup->id_count;
}

// A thread works fastest alone on a table. So all share the largest ones only until the rest can be dealt out evenly.
size_t count_shared(const std::vector<Job>& largest_first, int64_t threads) {
  size_t shared = 0;
  for (; shared < largest_first.size() && largest_first[shared].cost() * 2 >= kCostOfSharing * threads; ++shared) {
    std::vector<int64_t> loads(threads);
    for (size_t j = shared; j < largest_first.size(); ++j)
      *std::min_element(loads.begin(), loads.end()) += largest_first[j].cost();
    const double mean = std::accumulate(loads.begin(), loads.end(), 0.0) / threads;
    if (*std::max_element(loads.begin(), loads.end()) <= 1.15 * mean) break;
  }
  return shared;
}

Result run(const Table* tables, int64_t table_count, const Lookup* lookups, const Source* sources, int64_t source_count,
           int64_t threads, const Call& call) {
  std::vector<Job> jobs;
  for (int64_t t = 0; t < table_count; ++t) jobs.push_back({t, tables[t]});
  for (int64_t s = 0, feature = 0; s < source_count; ++s, ++feature) {
    const Source& source = sources[s];
    if (s && source.lookup != sources[s - 1].lookup) feature = 0;
    if (source.table < 0) continue;
    const Lookup& lookup = lookups[source.lookup];
    Job& job = jobs[source.table];
    const Segment segment{&lookup, lookup.offsets + feature * lookup.batch, source.pooling, source.column, job.terms,
                          job.grads};
    if (!offsets_fit(segment)) return kBadOffsets;
    if (!segment.ids() || !job.table.rows || !job.table.width) continue;
    job.segments.push_back(segment);
    job.terms += segment.ids(), job.grads += segment.grads(), job.weighted |= lookup.weights != nullptr;
    if (std::max(job.terms, job.grads) > INT32_MAX || job.shift() + job.row_bits() > 64) return kTooManyIds;
  }
  std::sort(jobs.begin(), jobs.end(), [](const Job& a, const Job& b) { return a.cost() > b.cost(); });
  while (!jobs.empty() && !jobs.back().terms) jobs.pop_back();

  int64_t cost = 0, sum_count = 0;
  for (const Job& job : jobs) {
    cost += job.cost();
    sum_count = std::max(sum_count, group_size(job.padded_width()) * job.padded_width());
  }
  if (cost < kCostOfSharing) threads = 1;
  const size_t shared = count_shared(jobs, threads);
  uintptr_t shared_bytes = 0, own_bytes = 0;
  for (size_t j = 0; j < jobs.size(); ++j) {
    Workspace unused;
    uintptr_t& bytes = j < shared ? shared_bytes : own_bytes;
    bytes = std::max(bytes, lay_out(jobs[j], j < shared ? threads : 1, 0, unused));
  }
  const uintptr_t sum_bytes = ceil_div(sum_count * sizeof(float), kLine) * kLine;
  const uintptr_t memory = scratch(threads * sum_bytes + std::max(shared_bytes, threads * own_bytes));

#pragma omp parallel num_threads(threads)
  {
    const Team all{omp_get_thread_num(), omp_get_num_threads()};
    float* const sums = reinterpret_cast<float*>(memory + all.rank * sum_bytes);
    const uintptr_t spaces = memory + threads * sum_bytes;
    Workspace space;
    for (size_t j = 0; j < shared; ++j) {
      lay_out(jobs[j], all.size, spaces, space);
      run_job(all, jobs[j], space, sums, call);
      all.barrier();
    }
#pragma omp for schedule(dynamic) nowait
    for (size_t j = shared; j < jobs.size(); ++j) {
      lay_out(jobs[j], 1, spaces + all.rank * own_bytes, space);
      run_job(Team{}, jobs[j], space, sums, call);
    }
  }
  return kFine;
}

}  // namespace

StepGroup step_group_for(Storage storage, int64_t rule) {
  return with_storage(storage, [&](auto type) {
    using T = decltype(type);
    constexpr StepGroup kRules[] = {
        step_group<T, kSgd>,  step_group<T, kMomentum>, step_group<T, kAdagrad>, step_group<T, kRowWiseAdagrad>,
        step_group<T, kAdam>, step_group<T, kAmsgrad>,  step_group<T, kRmsprop>, step_group<T, kRmspropMomentum>};
    return kRules[rule];
  });
}

REC_EXPORT Result rec_update(const Table* tables, int64_t table_count, const Lookup* lookups, const Source* sources,
                             int64_t source_count, Storage storage, int64_t rule, const StepScalars* scalars,
                             int64_t threads) try {
  const std::vector<Step> steps = steps_of(tables, table_count, scalars);
  const Call call{steps.data(), step_group_for(storage, rule), storage == kFp32 ? 4 : 2};
  return run(tables, table_count, lookups, sources, source_count, threads, call);
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

REC_EXPORT Result rec_squared_norms(const Table* tables, int64_t table_count, const Lookup* lookups,
                                    const Source* sources, int64_t source_count, double* norms, int64_t threads) try {
  return run(tables, table_count, lookups, sources, source_count, threads, {nullptr, nullptr, 0, norms});
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

}  // namespace rec
