// Sums each table's gradient per distinct row, then steps the row or adds it to a norm.
//
// A row's terms are added in order, in pieces of kPiece, and then the pieces are added in order. That fixes the bits
// of the result, and leaves the threads free to share a table, or one hot row, in any way.
#include <omp.h>

#include <memory>
#include <new>
#include <numeric>

#include "step.h"
#include "terms.h"

namespace rec {
namespace {

constexpr int64_t kPiece = 1024;
constexpr int64_t kCostOfSharing = 1 << 18;

struct Sorted {
  const Job& job;
  const Workspace& space;
  const uint64_t* terms;
  int64_t count;
  int shift;

  int64_t row(int64_t i) const { return terms[i] >> shift; }
  int64_t start_of(uint64_t row) const { return std::lower_bound(terms, terms + count, row << shift) - terms; }
  bool is_hot(int64_t start) const { return start + kPiece < count && row(start + kPiece) == row(start); }
  // A stretch of kPiece terms holds the start of at most one hot row's first piece, and of one later piece.
  float* partial(int64_t start, bool first) const {
    return space.partials + (start / kPiece * 2 + first) * job.padded_width();
  }
};

template <int kVectors>
void sum_block(const Sorted& sorted, int64_t begin, int64_t end, int64_t column, float* sums) {
  const int64_t padded = sorted.job.padded_width();
  const uint64_t mask = (uint64_t{1} << sorted.shift) - 1;
  const float* grads = sorted.space.grads + column;
  const Part whole{kLanes};
  Sum<kVectors> sum;
  for (int64_t i = begin; i < end; ++i) {
    const uint64_t slot = sorted.terms[i] & mask;
    const Weighted term = sorted.job.weighted ? sorted.space.weighted[slot] : Weighted{uint32_t(slot), 1.0f};
    sum.add(grads + term.grad * padded, term.weight, whole);
  }
  sum.write(sums + column, 1.0f, Whole{});
}

void sum_terms(const Sorted& sorted, int64_t begin, int64_t end, float* sums) {
  const int64_t padded = sorted.job.padded_width();
  for (int64_t column = 0; column < padded; column += kBlock)
    with_vectors((padded - column) / kLanes,
                 [&](auto n) { sum_block<decltype(n)::value>(sorted, begin, end, column, sums); });
}

// Handles the pieces that start in one stretch of kPiece terms. Those of hot rows are left as partial sums.
template <typename Finish>
void sum_stretch(const Sorted& sorted, int64_t stretch, float* sums, Finish finish) {
  int64_t i = stretch * kPiece;
  const int64_t stop = std::min(i + kPiece, sorted.count);
  if (i && sorted.row(i - 1) == sorted.row(i)) {
    const int64_t start = sorted.start_of(sorted.row(i)), end = sorted.start_of(sorted.row(i) + 1);
    const int64_t piece = start + ceil_div(i - start, kPiece) * kPiece;
    if (piece < end) sum_terms(sorted, piece, std::min(piece + kPiece, end), sorted.partial(piece, false));
    i = end;
  }
  while (i < stop) {
    if (sorted.is_hot(i)) return sum_terms(sorted, i, i + kPiece, sorted.partial(i, true));
    int64_t end = i + 1;
    while (end < sorted.count && sorted.row(end) == sorted.row(i)) ++end;
    sum_terms(sorted, i, end, sums);
    finish(sorted.row(i), sums, stretch);
    i = end;
  }
}

// Finishes the hot row that starts in this stretch, if there is one.
template <typename Finish>
void join_pieces(const Sorted& sorted, int64_t stretch, Finish finish) {
  const int64_t next = (stretch + 1) * kPiece;
  if (next >= sorted.count || sorted.row(next - 1) != sorted.row(next)) return;
  const int64_t row = sorted.row(next), start = sorted.start_of(row), end = sorted.start_of(row + 1);
  if (start / kPiece != stretch || !sorted.is_hot(start)) return;
  float* const sums = sorted.partial(start, true);
  for (int64_t piece = start + kPiece; piece < end; piece += kPiece) {
    const float* partial = sorted.partial(piece, false);
    for (int64_t c = 0; c < sorted.job.padded_width(); c += kLanes) store(sums + c, load(sums + c) + load(partial + c));
  }
  finish(row, sums, stretch);
}

struct Call {
  const Step* steps = nullptr;
  StepRow step_row = nullptr;
  double* norms = nullptr;
};

void run_job(const Team& team, const Job& job, const Workspace& space, float* sums, const Call& call) {
  for (const Segment& segment : job.segments) list_terms(team, job, segment, space);
  team.barrier();
  Sorted sorted{job, space, sort_terms(team, job, space), job.terms, job.shift()};
  sorted.count = sorted.start_of(job.table.rows);
  for (const Segment& segment : job.segments) copy_grads(team, job, segment, space.grads);
  const int64_t stretches = ceil_div(sorted.count, kPiece);
  if (team.rank == 0) std::fill_n(space.norms, stretches, 0.0);
  team.barrier();
  const auto finish = [&](int64_t row, const float* sums, int64_t stretch) {
    if (call.steps) return call.step_row(call.steps[job.index], row, sums);
    double square = 0;
#pragma omp simd reduction(+ : square)
    for (int64_t c = 0; c < job.padded_width(); ++c) square += double{sums[c]} * sums[c];
    space.norms[stretch] += square;
  };
  team.each(stretches, [&](int64_t stretch) { sum_stretch(sorted, stretch, sums, finish); });
  team.each(stretches, [&](int64_t stretch) { join_pieces(sorted, stretch, finish); });
  if (call.norms && team.rank == 0) call.norms[job.index] = std::accumulate(space.norms, space.norms + stretches, 0.0);
}

// Lays a job's workspace out from `address`, and returns where it ends.
uintptr_t lay_out(const Job& job, int64_t team_size, uintptr_t address, Workspace& space) {
  const auto take = [&](auto*& array, int64_t count) {
    array = reinterpret_cast<std::remove_reference_t<decltype(array)>>(address);
    address += ceil_div(count * sizeof *array, kLine) * kLine;
  };
  const int64_t stretches = ceil_div(job.terms, kPiece);
  take(space.terms, job.terms);
  take(space.spare, job.terms);
  take(space.weighted, job.weighted ? job.terms : 0);
  take(space.grads, job.grads * job.padded_width());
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
    if (std::max(job.terms, job.grads) > UINT32_MAX || job.shift() + job.row_bits() > 64) return kTooManyIds;
  }
  std::sort(jobs.begin(), jobs.end(), [](const Job& a, const Job& b) { return a.cost() > b.cost(); });
  while (!jobs.empty() && !jobs.back().terms) jobs.pop_back();

  // A thread works fastest alone on a table. All share the largest ones, until the rest can be dealt out evenly.
  int64_t left = 0, widest = 0;
  for (const Job& job : jobs) left += job.cost(), widest = std::max(widest, job.padded_width());
  if (left < kCostOfSharing) threads = 1;
  size_t shared = 0;
  for (; shared < jobs.size(); left -= jobs[shared++].cost()) {
    const int64_t cost = jobs[shared].cost();
    if (cost < kCostOfSharing * threads / 2 || cost * threads * 4 <= left * 5) break;
  }
  uintptr_t shared_bytes = 0, own_bytes = 0;
  for (size_t j = 0; j < jobs.size(); ++j) {
    Workspace unused;
    uintptr_t& bytes = j < shared ? shared_bytes : own_bytes;
    bytes = std::max(bytes, lay_out(jobs[j], j < shared ? threads : 1, 0, unused));
  }
  const uintptr_t sum_bytes = ceil_div(widest * sizeof(float), kLine) * kLine;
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

REC_EXPORT Result rec_update(const Table* tables, int64_t table_count, const Lookup* lookups, const Source* sources,
                             int64_t source_count, int64_t threads, Storage storage, int64_t rule, float* const* states,
                             const Coefficients* coefficients, const Noise* noise, const float* scales) try {
  const int64_t per_table = rule == kSgd ? 0 : rule == kAdam ? 2 : 1;
  std::vector<Step> steps;
  for (int64_t t = 0; t < table_count; ++t, states += per_table)
    steps.push_back({tables[t], per_table > 0 ? states[0] : nullptr, per_table > 1 ? states[1] : nullptr,
                     coefficients[t], scales ? scales[t] : 1.0f, noise[t]});
  return run(tables, table_count, lookups, sources, source_count, threads, {steps.data(), step_row_for(storage, rule)});
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

REC_EXPORT Result rec_squared_norms(const Table* tables, int64_t table_count, const Lookup* lookups,
                                    const Source* sources, int64_t source_count, int64_t threads, double* norms) try {
  return run(tables, table_count, lookups, sources, source_count, threads, {nullptr, nullptr, norms});
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

}  // namespace rec
