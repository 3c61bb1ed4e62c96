// The threads that work on one table: a single one, or all of them.
#pragma once

#include <algorithm>
#include <cstdint>

namespace rec {

struct Span {
  int64_t begin, end;
};

struct Team {
  int64_t rank = 0, size = 1;

  void barrier() const {
    if (size > 1) {
#pragma omp barrier
    }
  }

  // This thread's part of `count` items. The parts follow each other in the order of the ranks.
  Span share(int64_t count) const { return {count * rank / size, count * (rank + 1) / size}; }

  // Hands out `count` items of uneven cost, and returns when all are done.
  template <typename Body>
  void each(int64_t count, Body body) const {
    if (size == 1) {
      for (int64_t i = 0; i < count; ++i) body(i);
    } else {
#pragma omp for schedule(guided)
      for (int64_t i = 0; i < count; ++i) body(i);
    }
  }
};

}  // namespace rec
