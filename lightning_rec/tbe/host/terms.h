// Turns the lookups of one table into terms, sorted by row.
//
// A term is one 64-bit word: the row above `shift`, and below it a slot that says where the term's gradient is. The
// radix sort is stable, so a row's terms stay in the order of the lookups, whichever threads sort them.
#pragma once

#include <vector>

#include "abi.h"
#include "team.h"

namespace rec {

// One feature of one lookup, with its place among all that read the table.
struct Segment {
  const Lookup* lookup;
  const int64_t* offsets;
  Pooling pooling;
  int64_t column, first_term, first_grad;

  int64_t ids() const { return offsets[lookup->batch] - offsets[0]; }
  int64_t grads() const { return pooling == kUnpooled ? ids() : lookup->batch; }
  const float* grad() const { return lookup->values + (pooling == kUnpooled ? offsets[0] * lookup->columns : column); }
};

// With per-id weights a slot indexes these. Without, it is the gradient row itself.
struct Weighted {
  uint32_t grad;
  float weight;
};

// Zeros that follow the last term, so that prefetching may read past it.
constexpr int kTermsAhead = 16;

constexpr int kMaxDigitBits = 11;
constexpr int64_t kMaxBuckets = 1 << kMaxDigitBits;

inline int bit_width(uint64_t value) { return value ? 64 - __builtin_clzll(value) : 0; }

struct Job {
  int64_t index;
  Table table;
  std::vector<Segment> segments;
  int64_t terms = 0, grads = 0;
  bool weighted = false;

  int shift() const { return bit_width(weighted ? terms : grads); }
  // Ids outside the table become row `rows`, which sorts last.
  int row_bits() const { return bit_width(table.rows); }
  int64_t padded_width() const { return ceil_div(table.width, kLanes) * kLanes; }
  // A feature's gradient is a narrow strip of a wide matrix, which falls into a few cache sets. A compact copy pays
  // where its rows are read again and again. It also joins the segments, and divides means.
  bool copies_grads() const { return segments.size() > 1 || segments[0].pooling == kMean || terms > 2 * grads; }
  int64_t cost() const { return (terms + grads) * (table.width + 32); }
};

// The scratch memory of a team.
struct Workspace {
  uint64_t *terms, *spare;
  Weighted* weighted;
  float* grads;      // [job.grads, padded width]
  float* partials;   // [2 * pieces, padded width]
  double* norms;     // [2 * pieces]
  uint32_t* counts;  // [team size, kMaxBuckets]
};

inline void copy_grads(const Team& team, const Job& job, const Segment& segment, float* grads) {
  const int64_t width = job.table.width, padded = job.padded_width(), stride = segment.lookup->columns;
  const float* const grad = segment.grad();
  const Part last = last_part(width);
  const auto [begin, end] = team.share(segment.grads());
  for (int64_t i = begin; i < end; ++i) {
    const float* from = grad + i * stride;
    float* to = grads + (segment.first_grad + i) * padded;
    prefetch(reinterpret_cast<uintptr_t>(from) + 8 * stride * sizeof(float), width * sizeof(float));
    const float factor =
        segment.pooling == kMean ? 1.0f / std::max<int64_t>(segment.offsets[i + 1] - segment.offsets[i], 1) : 1.0f;
    for (int64_t c = 0; c < padded - kLanes; c += kLanes) store(to + c, factor * load(from + c));
    store(to + padded - kLanes, factor * load(from + padded - kLanes, last));
  }
}

inline void list_terms(const Team& team, const Job& job, const Segment& segment, const Workspace& space) {
  const int64_t *ids = segment.lookup->ids, *offsets = segment.offsets, to_term = segment.first_term - offsets[0];
  const float* weights = segment.lookup->weights;
  const uint64_t rows = job.table.rows;
  const int shift = job.shift();
  uint64_t* const terms = space.terms;
  const auto list = [&](int64_t begin, int64_t end, auto grad_of) {
    if (!job.weighted) {
      for (int64_t i = begin; i < end; ++i) terms[i + to_term] = std::min<uint64_t>(ids[i], rows) << shift | grad_of(i);
      return;
    }
    for (int64_t i = begin; i < end; ++i) {
      terms[i + to_term] = std::min<uint64_t>(ids[i], rows) << shift | (i + to_term);
      space.weighted[i + to_term] = {static_cast<uint32_t>(grad_of(i)), weights ? weights[i] : 1.0f};
    }
  };
  const auto [begin, end] = team.share(segment.grads());
  const int64_t first_grad = segment.first_grad, first_id = offsets[0];
  if (segment.pooling == kUnpooled) {
    list(first_id + begin, first_id + end, [=](int64_t i) { return first_grad + i - first_id; });
  } else {
    for (int64_t bag = begin; bag < end; ++bag)
      list(offsets[bag], offsets[bag + 1], [=](int64_t) { return first_grad + bag; });
  }
}

// Returns whichever of the two buffers holds the result.
inline const uint64_t* sort_terms(const Team& team, const Job& job, const Workspace& space) {
  for (const Segment& segment : job.segments) list_terms(team, job, segment, space);
  if (team.rank == 0)
    for (uint64_t* buffer : {space.terms, space.spare}) std::fill_n(buffer + job.terms, kTermsAhead, 0);
  team.barrier();
  const int widest = std::clamp(bit_width(job.terms / team.size) - 1, 4, kMaxDigitBits);
  const int passes = ceil_div(job.row_bits(), widest), bits = ceil_div(job.row_bits(), passes);
  const uint64_t mask = (uint64_t{1} << bits) - 1;
  const auto [begin, end] = team.share(job.terms);
  uint64_t *from = space.terms, *to = space.spare;
  uint32_t* const counts = space.counts + team.rank * kMaxBuckets;
  uint32_t next[kMaxBuckets];
  for (int pass = 0, shift = job.shift(); pass < passes; ++pass, shift += bits) {
    std::fill_n(counts, mask + 1, 0);
    for (int64_t i = begin; i < end; ++i) ++counts[from[i] >> shift & mask];
    team.barrier();
    uint32_t position = 0;
    for (uint64_t bucket = 0; bucket <= mask; ++bucket) {
      for (int64_t rank = 0; rank < team.size; ++rank) {
        if (rank == team.rank) next[bucket] = position;
        position += space.counts[rank * kMaxBuckets + bucket];
      }
    }
    for (int64_t i = begin; i < end; ++i) {
      const uint64_t term = from[i];
      uint64_t* const place = to + next[term >> shift & mask]++;
      *place = term;
      __builtin_prefetch(reinterpret_cast<char*>(place) + kLine);
    }
    team.barrier();
    std::swap(from, to);
  }
  return from;
}

}  // namespace rec
