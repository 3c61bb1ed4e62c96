// Sums the gradient for each distinct row of the tables of one width, and finishes each row once.
//
// The sorted ids are cut into *chunks* of kChunk entries, one for each group, so a hot row costs no group more work
// than a rare one. A *run* is the entries of one row.
//
// `sum_chunks` finishes the runs that lie inside a chunk. Of the others it leaves partial sums: a chunk's *head*
// belongs to a run that began earlier, and its *tail* to one that begins in it and goes on.
// `join_chunks` adds each tail and the heads after it, and finishes those rows.
// `mark_rows` goes before both where a sweep will follow.
//
// There are no floating-point atomics, and the order of every sum follows from the ids alone, so two runs give the
// same bits.
#include "keys.cuh"
#include "row.cuh"

namespace rec {

constexpr int kChunk = REC_CHUNK, kRows = REC_ROWS;
static_assert(kChunk % kLanes == 0 && kChunk % kRows == 0);

// The gradient of the units from `first_unit` on.
struct Source {
  const float* gradient;
  unsigned first_unit, stride;
};

struct Arguments {
  const KeyedTable* tables;  // By rising key. The keys of other tables are passed over.
  const Source* sources;
  const Key* keys;
  const unsigned* values;
  const Origin* origins;
  const i64* status;  // This and the next are null for a norm.
  const StepScalars* step;
  float* partials;
  double* squares;
  i64 table_count, source_count, count, squares_per_entry;
};

enum Action { kSkip, kAdd, kFinish, kHead, kTail };

struct alignas(16) Entry {
  const float* gradient;
  float factor;
  int table_and_action;
};

REC_INLINE bool is_skipped(const Arguments& a) { return a.status && (*a.status || a.step->skip == kSkipAll); }

REC_INLINE int table_of(const Arguments& a, Key key) {
  const int t = last_where<int>(0, a.table_count, [&](int i) { return a.tables[i].first_key <= key; });
  const i64 row = key - a.tables[t].first_key;
  return 0 <= row && row < a.tables[t].rows ? t : -1;
}

REC_INLINE Key key_at(const Arguments& a, i64 i) { return 0 <= i && i < a.count ? __ldg(a.keys + i) : -1; }

// Stamps each distinct row, a thread for each entry. The groups then catch up the state of those that were at rest.
extern "C" __global__ void __launch_bounds__(kThreads, REC_BLOCKS) mark_rows(const Arguments a) {
  struct Lagging {
    i64 row;
    int table, missed;
  };
  __shared__ Lagging lagging[kThreads];
  __shared__ unsigned count;
  if (is_skipped(a)) return;
  if (threadIdx.x == 0) count = 0;
  __syncthreads();

  const i64 i = static_cast<i64>(blockIdx.x) * kThreads + threadIdx.x;
  const Key key = key_at(a, i);
  const int t = key == key_at(a, i - 1) ? -1 : table_of(a, key);
  if (t >= 0) {
    const Idle idle = idle_of(a.tables[t], a.step);
    const i64 row = key - a.tables[t].first_key;
    const int missed = missed_steps(idle, idle.stamps[row]);
    idle.stamps[row] = static_cast<unsigned>(idle.now);
    if (kHasFirst && missed) lagging[atomicAdd(&count, 1u)] = {row, t, missed};
  }
  __syncthreads();

  for (unsigned k = group(); k < count; k += kGroups) {
    const Table& table = a.tables[lagging[k].table];
    const Idle idle = idle_of(table, a.step);
    const int missed = lagging[k].missed;
    for (i64 e = lagging[k].row * kWidth + lane(), end = (lagging[k].row + 1) * kWidth; e < end; e += kLanes) {
      table.first[e] = catch_up(idle, missed, 0, table.first[e]);
      if constexpr (kHasSecond) table.second[e] = catch_up(idle, missed, 1, table.second[e]);
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, REC_BLOCKS) sum_chunks(const Arguments a) {
  // The padding puts the groups of a warp on different banks.
  __shared__ Entry entries[kGroups][kChunk + 1];
  __shared__ Key rows[kGroups][kChunk + 1];
  if (is_skipped(a)) return;

  // The chain of dependent reads behind an entry is followed once, by one thread, and for all entries together.
  const i64 first_chunk = static_cast<i64>(blockIdx.x) * kGroups;
  bool any = false;
#pragma unroll
  for (int round = 0; round < kGroups * kChunk / kThreads; ++round) {
    const int slot = round * kThreads + threadIdx.x, place = slot % kChunk;
    const i64 i = first_chunk * kChunk + slot;
    const Key key = key_at(a, i), next = key_at(a, i + 1), earlier = key_at(a, i - place - 1);
    const unsigned value = i < a.count ? __ldg(a.values + i) : 0;
    const int table = table_of(a, key);
    Entry entry = {nullptr, 0.0f, kSkip};
    if (table >= 0) {
      const Origin origin = a.origins ? a.origins[value] : Origin{value, 1.0f};
      const auto started = [&](int s) { return a.sources[s].first_unit <= origin.unit; };
      const Source source = a.sources[last_where<int>(0, a.source_count, started)];
      const bool goes_on = next == key;
      const Action action = goes_on && place < kChunk - 1 ? kAdd : earlier == key ? kHead : goes_on ? kTail : kFinish;
      const float* gradient = source.gradient + static_cast<i64>(origin.unit - source.first_unit) * source.stride;
      entry = {gradient, origin.factor, table * 8 + action};
      rows[slot / kChunk][place] = key - a.tables[table].first_key;
      any = true;
    }
    entries[slot / kChunk][place] = entry;
  }
  if (!__syncthreads_or(any)) return;

  const i64 chunk = first_chunk + group();
  Floats sum;
#pragma unroll 1
  for (int done = 0; done < kChunk; done += kRows) {
    Activations gradients[kRows];
    Row loaded[kRows];
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
      const Entry entry = entries[group()][done + k];
      const int action = entry.table_and_action & 7;
      if (action == kFinish) loaded[k].load(a.tables[entry.table_and_action >> 3], rows[group()][done + k]);
      if (action != kSkip) gradients[k].load<kReused>(entry.gradient);
    }
#pragma unroll
    for (int k = 0; k < kRows; ++k) {
      const Entry entry = entries[group()][done + k];
      const int action = entry.table_and_action & 7;
      add(sum, gradients[k], entry.factor);
      if (action <= kAdd) continue;
      if (action == kFinish) {
        double* squares = a.squares + (chunk * kChunk + done + k) * a.squares_per_entry;
        loaded[k].finish(a.tables[entry.table_and_action >> 3], a.step, rows[group()][done + k], sum, squares);
      } else {
        sum.store<kReused>(a.partials, 2 * chunk + (action == kTail));
      }
      sum = Floats();
    }
  }
}

// Adds the heads of the chunks begin, begin + stride, ... before `end`.
REC_INLINE void add_heads(const Arguments& a, Floats& sum, int begin, int end, int stride) {
  constexpr int kInFlight = kElements > 4 ? 2 : 4;
#pragma unroll 1
  for (int chunk = begin; chunk < end; chunk += kInFlight * stride) {
    Floats heads[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      if (chunk + k * stride < end) heads[k].load<kReused>(a.partials, 2ll * (chunk + k * stride));
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) add(sum, heads[k]);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads, REC_BLOCKS) join_chunks(const Arguments a) {
  __shared__ int long_run[2];
  __shared__ float shares[kElements][kThreads];
  if (is_skipped(a)) return;

  const int chunk = blockIdx.x * kGroups + group();
  const i64 last = (chunk + 1ll) * kChunk - 1;
  const Key key = key_at(a, last), next = key_at(a, last + 1), earlier = key_at(a, last - kChunk);
  const int table = next == key && earlier != key ? table_of(a, key) : -1;
  const i64 row = table < 0 ? 0 : key - a.tables[table].first_key;

  Floats sum;
  Row loaded;
  int heads = 0;
  if (table >= 0) {
    loaded.load(a.tables[table], row);
    sum.load<kReused>(a.partials, 2ll * chunk + 1);
    const auto reaches = [&](int distance) { return key_at(a, (static_cast<i64>(chunk) + distance) * kChunk) == key; };
    for (heads = 1; reaches(2 * heads);) heads *= 2;
    heads = last_where(heads, 2 * heads, reaches);
  }

  // A run this long covers the rest of the block's chunks, so there is at most one, and every group helps with it.
  const bool is_long = heads >= kGroups;
  if (!is_long) add_heads(a, sum, chunk + 1, chunk + 1 + heads, 1);
  else if (lane() == 0) long_run[0] = chunk + 1, long_run[1] = chunk + 1 + heads;
  if (__syncthreads_or(is_long)) {
    Floats share;
    add_heads(a, share, long_run[0] + group(), long_run[1], kGroups);
#pragma unroll
    for (int i = 0; i < kElements; ++i) shares[i][threadIdx.x] = share.get(i);
    __syncthreads();
#pragma unroll 2
    for (int from = lane(); is_long && from < kThreads; from += kLanes) {
#pragma unroll
      for (int i = 0; i < kElements; ++i) sum.set(i, sum.get(i) + shares[i][from]);
    }
  }

  if (table < 0) return;
  loaded.finish(a.tables[table], a.step, row, sum, a.squares + last * a.squares_per_entry);
}

}  // namespace rec
