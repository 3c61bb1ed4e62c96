// Sums a table's sorted terms for each distinct row.
//
// A row's terms are added in order, in pieces of kPiece, and then the pieces are added in order. That fixes the bits
// of the result, and leaves the threads free to share a table, or one hot row, in any way.
#pragma once

#include "terms.h"

namespace rec {

constexpr int64_t kPiece = 1024;

// Rows are summed and then stepped a few at a time: enough to hide the latency of memory, and few enough for L1.
constexpr int64_t kMaxGroup = 32;
inline int64_t group_size(int64_t padded_width) { return std::clamp<int64_t>(1024 / padded_width, 1, kMaxGroup); }

// The sums of some distinct rows. `rows` goes on for `ahead` entries more, with the rows that are worth prefetching.
struct Group {
  const int64_t* rows;
  int64_t count, ahead;
  float* sums;  // [count, padded width], padded with zeros
};

struct Sorted {
  const Job& job;
  const Workspace& space;
  const uint64_t* terms;
  int64_t count;
  int shift;
  const float* grads;
  int64_t grad_stride;
  // The size of a table row, if the rows will be stepped. Summing prefetches the even rows and stepping the odd
  // ones, so that memory is busy during both.
  int64_t prefetch_bytes;

  int64_t row(int64_t i) const { return terms[i] >> shift; }
  int64_t start_of(uint64_t row) const { return std::lower_bound(terms, terms + count, row << shift) - terms; }
  // A stretch of kPiece terms holds the start of at most one hot row's first piece, and of one later piece.
  float* partial(int64_t start, bool first) const {
    return space.partials + (start / kPiece * 2 + first) * job.padded_width();
  }
};

// Row `r` of the group has the terms from `starts[r]` to `starts[r + 1]`.
template <int kVectors, bool kWeighted>
void sum_block(const Sorted& sorted, const uint32_t* starts, const Group& group, int64_t column) {
  const int64_t padded = sorted.job.padded_width(), stride = sorted.grad_stride, count = group.count;
  const int64_t columns = std::min<int64_t>(sorted.job.table.width - column, kBlock);
  const int64_t row_bytes = column ? 0 : sorted.prefetch_bytes;
  const uintptr_t table = reinterpret_cast<uintptr_t>(sorted.job.table.weight);
  const uint64_t mask = (uint64_t{1} << sorted.shift) - 1, *const terms = sorted.terms;
  const Weighted* const weighted = sorted.space.weighted;
  const float* const grads = sorted.grads + column;
  const int64_t* const next_rows = group.rows + group.ahead;
  const Part last = last_part(columns);
  const auto term = [&](int64_t i) {
    return kWeighted ? weighted[terms[i] & mask] : Weighted{static_cast<uint32_t>(terms[i] & mask), 1.0f};
  };
  constexpr int64_t kAhead = std::clamp(512 / (kVectors * kLanes), 2, kTermsAhead);
  float* sums = group.sums + column;
  for (int64_t r = 0, i = starts[0]; r < count; ++r, sums += padded) {
    if (row_bytes && r % 2 == 0) prefetch(table + next_rows[r] * row_bytes, row_bytes);
    Sum<kVectors> sum;
    const int64_t end = starts[r + 1];
    do {
      prefetch(reinterpret_cast<uintptr_t>(grads + term(i + kAhead).grad * stride), columns * 4, kVectors * kLanes * 4);
      sum.add(grads + term(i).grad * stride, term(i).weight, last);
    } while (++i < end);
    sum.write(sums, 1.0f, Whole{});
  }
}

inline void sum_group(const Sorted& sorted, const uint32_t* starts, const Group& group) {
  const int64_t padded = sorted.job.padded_width();
  for (int64_t column = 0; column < padded; column += kBlock) {
    const auto block = with_vectors((padded - column) / kLanes, [&](auto n) {
      return sorted.job.weighted ? sum_block<decltype(n)::value, true> : sum_block<decltype(n)::value, false>;
    });
    block(sorted, starts, group, column);
  }
}

inline void sum_piece(const Sorted& sorted, int64_t begin, int64_t row_end, bool first) {
  const uint32_t starts[] = {static_cast<uint32_t>(begin), static_cast<uint32_t>(std::min(begin + kPiece, row_end))};
  const int64_t row = sorted.row(begin);
  sum_group(sorted, starts, {&row, 1, 0, sorted.partial(begin, first)});
}

// Handles the pieces that start in one stretch of kPiece terms. Those of hot rows are left as partial sums.
template <typename Finish>
void sum_stretch(const Sorted& sorted, int64_t stretch, float* sums, Finish finish) {
  int64_t begin = stretch * kPiece;
  const int64_t stop = std::min(begin + kPiece, sorted.count);
  const auto continues = [&](int64_t i) { return i && i < sorted.count && sorted.row(i - 1) == sorted.row(i); };
  if (continues(begin)) {
    const int64_t start = sorted.start_of(sorted.row(begin)), end = sorted.start_of(sorted.row(begin) + 1);
    const int64_t piece = start + ceil_div(begin - start, kPiece) * kPiece;
    if (piece < end) sum_piece(sorted, piece, end, false);
    begin = end;
  }
  if (begin >= stop) return;

  // Without a branch, because whether a term starts a new row cannot be predicted.
  uint32_t starts[kPiece + 1];
  int64_t rows[kPiece + 2 * kMaxGroup], count = 0;
  const uint64_t* const terms = sorted.terms;
  const int shift = sorted.shift;
  for (int64_t i = begin, previous = -1; i < stop; ++i) {
    const int64_t row = terms[i] >> shift;
    starts[count] = i, rows[count] = row;
    count += row != previous;
    previous = row;
  }
  const int64_t end = continues(stop) ? sorted.start_of(sorted.row(stop) + 1) : stop;
  starts[count] = end;
  if (end - starts[count - 1] > kPiece) sum_piece(sorted, starts[--count], end, true);

  const int64_t size = group_size(sorted.job.padded_width()), ahead = 2 * size;
  for (int64_t k = 0; k < ahead; ++k) rows[count + k] = sorted.row(std::min(end + k, sorted.count - 1));
  for (int64_t r = 0; r < count; r += size) {
    const Group group{rows + r, std::min(size, count - r), ahead, sums};
    sum_group(sorted, starts + r, group);
    finish(group);
  }
}

// Finishes the hot row that starts in this stretch, if there is one.
template <typename Finish>
void join_pieces(const Sorted& sorted, int64_t stretch, Finish finish) {
  const int64_t next = (stretch + 1) * kPiece;
  if (next >= sorted.count || sorted.row(next - 1) != sorted.row(next)) return;
  const int64_t row = sorted.row(next), start = sorted.start_of(row), end = sorted.start_of(row + 1);
  if (start / kPiece != stretch || end - start <= kPiece) return;
  float* const sums = sorted.partial(start, true);
  for (int64_t piece = start + kPiece; piece < end; piece += kPiece) {
    const float* partial = sorted.partial(piece, false);
    for (int64_t c = 0; c < sorted.job.padded_width(); c += kLanes) store(sums + c, load(sums + c) + load(partial + c));
  }
  finish(Group{&row, 1, 0, sums});
}

}  // namespace rec
