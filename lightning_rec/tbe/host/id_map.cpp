// The operations of id_map.h.
#include "id_map.h"

#include <algorithm>

#include "abi.h"

namespace rec {

constexpr int64_t kIdsAhead = 32, kIdsOfATask = 2048;

REC_EXPORT Result rec_find_ids(Bucket* buckets, int64_t size, uint64_t salt, const int64_t* ids, int64_t* values,
                               int64_t count, int64_t missing, int64_t threads) {
  const Index index{buckets, size, salt};
#pragma omp parallel for schedule(dynamic) num_threads(threads) if (count > kIdsOfATask)
  for (int64_t first = 0; first < count; first += kIdsOfATask) {
    const int64_t end = std::min(first + kIdsOfATask, count);
    for (int64_t i = first; i < end; ++i) values[i] = home_of(index, ids[i]);
    for (int64_t i = first; i < end; ++i) {
      if (i + kIdsAhead < end) __builtin_prefetch(buckets + values[i + kIdsAhead]);
      values[i] = find(index, ids[i], values[i], missing);
    }
  }
  return kFine;
}

REC_EXPORT Result rec_insert_ids(Bucket* buckets, int64_t size, uint64_t salt, const int64_t* ids, const int64_t* values,
                                 int64_t count, int64_t, int64_t) {
  const Index index{buckets, size, salt};
  for (int64_t i = 0; i < count; ++i) {
    if (i + kIdsAhead < count) __builtin_prefetch(buckets + home_of(index, ids[i + kIdsAhead]));
    if (values[i] >= 0) insert(index, ids[i], values[i], [](unsigned* count) { return (*count)++; });
  }
  return kFine;
}

REC_EXPORT Result rec_write_first_vectors(const FirstVectors* shard, const int64_t* ids, const int64_t* rows,
                                          int64_t count, int64_t threads) {
  const FirstVectors to = *shard;
#pragma omp parallel for num_threads(threads) if (count * to.width > 1 << 14)
  for (int64_t i = 0; i < count; ++i) {
    if (rows[i] < to.first_row || rows[i] >= to.first_row + to.rows) continue;
    const int64_t id = ids[i];
    if (to.stored == 0) {
      float* const row = static_cast<float*>(to.weight) + (rows[i] - to.first_row) * to.width;
      for (int column = 0; column < static_cast<int>(to.width); ++column) row[column] = first_value(to, id, column);
    } else {
      for (int64_t column = 0; column < to.width; ++column) write_first(to, id, rows[i], column);
    }
  }
  return kFine;
}

}  // namespace rec
