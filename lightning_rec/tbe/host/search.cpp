// Offers a block of rows to each query's heap of its best items. Scores stay in registers unless they reach a heap.
#include <algorithm>
#include <cmath>

#include "abi.h"
#include "simd.h"

namespace rec {

constexpr int kPanel = 16, kPanelVectors = kPanel / kLanes;
constexpr int kRowsAtOnce = 12 / kPanelVectors;

struct Item {
  double score;
  int64_t id;
};

// NaN counts as the highest score. As a heap's order, this puts the worst item first.
inline bool is_better(const Item& a, const Item& b) {
  if (std::isnan(a.score) != std::isnan(b.score)) return std::isnan(a.score);
  return a.score > b.score || (!(a.score < b.score) && a.id < b.id);
}

struct Search {
  const float* panels;  // [queries / kPanel, width, kPanel]
  int64_t queries, width;
  Item* heaps;  // [queries, k]
  int64_t k;
  const int64_t* excluded;  // [queries, exclusions], each sorted
  int64_t exclusions;

  // Returns the score that the next item has to reach.
  float offer(int64_t query, int64_t row, const Item& item) const {
    Item* const heap = heaps + query * k;
    const int64_t* const banned = excluded + query * exclusions;
    if (is_better(item, heap[0]) && !std::binary_search(banned, banned + exclusions, row)) {
      std::pop_heap(heap, heap + k, is_better);
      heap[k - 1] = item;
      std::push_heap(heap, heap + k, is_better);
    }
    return heap[0].score;
  }
};

// `ids` is null where an item's id is its row.
REC_EXPORT Result rec_search(const Search* given, const float* rows, int64_t count, int64_t first_row,
                             const int64_t* ids, int64_t threads) {
  const Search search = *given;
  const int64_t width = search.width;
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (int64_t first = 0; first < search.queries; first += kPanel) {
    const float* const panel = search.panels + first * width;
    const int lanes = std::min<int64_t>(kPanel, search.queries - first);
    float bars[kPanel];
    for (int lane = 0; lane < kPanel; ++lane)
      bars[lane] = lane < lanes ? search.heaps[(first + lane) * search.k].score : INFINITY;
    for (int64_t start = 0; start < count; start += kRowsAtOnce) {
      const float* own[kRowsAtOnce];
      for (int r = 0; r < kRowsAtOnce; ++r) own[r] = rows + std::min(start + r, count - 1) * width;
      Vec sums[kRowsAtOnce][kPanelVectors] = {};
      for (int64_t column = 0; column < width; ++column)
#pragma GCC unroll 12
        for (int r = 0; r < kRowsAtOnce; ++r)
#pragma GCC unroll 4
          for (int v = 0; v < kPanelVectors; ++v) sums[r][v] += own[r][column] * load(panel + column * kPanel + v * kLanes);
      float scores[kRowsAtOnce][kPanel];
      Words below = ~Words{};
#pragma GCC unroll 12
      for (int r = 0; r < kRowsAtOnce; ++r)
#pragma GCC unroll 4
        for (int v = 0; v < kPanelVectors; ++v) {
          below &= (Words)(sums[r][v] < load(bars + v * kLanes));
          store(scores[r] + v * kLanes, sums[r][v]);
        }
      uint32_t all_below = ~0u;
      for (int lane = 0; lane < kLanes; ++lane) all_below &= below[lane];
      if (all_below) continue;
      for (int64_t at = start; at < std::min(start + kRowsAtOnce, count); ++at)
        for (int lane = 0; lane < lanes; ++lane)
          if (const float score = scores[at - start][lane]; !(score < bars[lane]))
            bars[lane] = search.offer(first + lane, first_row + at, {score, ids ? ids[at] : first_row + at});
    }
  }
  return kFine;
}

}  // namespace rec
