// Pools the bags of every feature. A task is a range of one feature's bags, and a bag is summed by one thread in the
// order of its ids, so the output does not depend on the number of threads.
#include <algorithm>
#include <new>
#include <vector>

#include "abi.h"

namespace rec {
namespace {

constexpr int64_t kTaskBytes = 256 << 10;

struct Task {
  int64_t feature, column, first_bag, end_bag;
};

// Returns false, before it reads out of bounds, at a bad id or offset.
template <typename T, int kVectors>
bool pool(const Lookup& lookup, const Table& table, Pooling pooling, const Task& task, int64_t first, int64_t columns) {
  const int64_t* const ids = lookup.ids;
  const int64_t* const offsets = lookup.offsets + task.feature * lookup.batch;
  const float* const weights = lookup.weights;
  const T* const base = static_cast<const T*>(table.weight) + first;
  const uint64_t rows = table.rows, width = table.width;
  const int64_t stride = lookup.columns, end_bag = task.end_bag, stop = offsets[end_bag];
  const Part last = last_part(columns);
  constexpr int64_t kColumns = kVectors * kLanes, kAhead = std::clamp<int64_t>(4096 / (kColumns * sizeof(T)), 4, 32);
  const int64_t last_id = lookup.id_count - 1;

  int64_t i = offsets[task.first_bag];
  if (i < 0 || stop > lookup.id_count) return false;
  const auto add = [&](Sum<kVectors>& sum, float factor) __attribute__((always_inline)) {
    const uint64_t id = ids[i], next = ids[std::min(i + kAhead, last_id)];
    if (id >= rows) return false;
    prefetch(reinterpret_cast<uintptr_t>(base) + next * width * sizeof(T), columns * sizeof(T), kColumns * sizeof(T));
    sum.add(base + id * width, factor, last);
    return true;
  };
  float* const output = lookup.values + task.column + first;
  for (int64_t bag = task.first_bag; bag < end_bag; ++bag) {
    const int64_t end = offsets[bag + 1];
    if (end < i || end > stop) return false;
    const int64_t length = end - i;
    if (pooling == kUnpooled) {
      for (; i < end; ++i) {
        Sum<kVectors> row;
        if (!add(row, weights ? weights[i] : 1.0f)) return false;
        row.write(output + i * stride, 1.0f, last);
      }
      continue;
    }
    // Bags lie a whole output row apart, which is too far for the hardware's prefetcher.
    prefetch(reinterpret_cast<uintptr_t>(output) + (bag + kAhead / 2) * stride * 4, columns * 4, kColumns * 4);
    Sum<kVectors> sum;
    for (; i < end; ++i)
      if (!add(sum, weights ? weights[i] : 1.0f)) return false;
    sum.write(output + bag * stride, pooling == kMean && length ? 1.0f / length : 1.0f, last);
  }
  return true;
}

bool run(const Lookup& lookup, const Table& table, Storage storage, Pooling pooling, const Task& task) {
  for (int64_t first = 0; first < table.width; first += kBlock) {
    const int64_t columns = std::min<int64_t>(kBlock, table.width - first);
    const auto block = with_storage(storage, [&](auto type) {
      return with_vectors(ceil_div(columns, kLanes), [](auto n) { return &pool<decltype(type), decltype(n)::value>; });
    });
    if (!block(lookup, table, pooling, task, first, columns)) return false;
  }
  return true;
}

// Finds the first fault, so that the message does not depend on the threads either. Offsets come first, because
// wrong ones send good ids to the wrong table.
Result diagnose(const Lookup& lookup, const Table* tables, const Source* features, int64_t count, int64_t* status) {
  const auto report = [&](Result code, int64_t feature, int64_t value) {
    status[0] = code, status[1] = feature, status[2] = value;
    return code;
  };
  const int64_t* offsets = lookup.offsets;
  const int64_t batch = lookup.batch, bags = count * batch;
  if (offsets[0] != 0) return report(kBadOffsets, 0, 0);
  for (int64_t bag = 0; bag < bags; ++bag)
    if (offsets[bag + 1] < offsets[bag] || offsets[bag + 1] > lookup.id_count)
      return report(kBadOffsets, bag / batch, bag % batch);
  if (offsets[bags] != lookup.id_count) return report(kBadOffsets, count - 1, std::max<int64_t>(batch - 1, 0));
  for (int64_t f = 0; f < count; ++f)
    for (int64_t i = offsets[f * batch]; i < offsets[(f + 1) * batch]; ++i)
      if (lookup.ids[i] < 0 || lookup.ids[i] >= tables[features[f].table].rows) return report(kBadId, f, lookup.ids[i]);
  return kFine;
}

}  // namespace

REC_EXPORT Result rec_forward(const Lookup* lookup, const Table* tables, Storage storage, const Source* features,
                              int64_t count, int64_t* status, int64_t threads) try {
  const int64_t batch = lookup->batch;
  const int64_t* offsets = lookup->offsets;
  bool fine = offsets[0] == 0 && offsets[count * batch] == lookup->id_count;
  std::vector<Task> tasks;
  int64_t total = 0;
  for (int64_t f = 0; fine && batch && f < count; ++f) {
    const int64_t begin = offsets[f * batch], end = offsets[(f + 1) * batch];
    fine = begin <= end && end <= lookup->id_count;
    if (!fine) break;
    const int64_t bytes = (end - begin + batch) * std::max<int64_t>(tables[features[f].table].width * 4, kLine);
    const int64_t bags = ceil_div(batch, ceil_div(bytes, kTaskBytes));
    for (int64_t bag = 0; bag < batch; bag += bags)
      tasks.push_back({f, features[f].column, bag, std::min(bag + bags, batch)});
    total += bytes;
  }
  // Guided scheduling starts each thread on a long stretch of tasks, so a table's hot rows stay in one core's cache.
#pragma omp parallel for schedule(guided) num_threads(threads) if (total > kTaskBytes) reduction(&& : fine)
  for (size_t t = 0; t < tasks.size(); ++t) {
    const Source& feature = features[tasks[t].feature];
    fine = run(*lookup, tables[feature.table], storage, feature.pooling, tasks[t]) && fine;
  }
  return fine ? kFine : diagnose(*lookup, tables, features, count, status);
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

}  // namespace rec
