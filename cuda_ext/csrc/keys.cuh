// What the sort leaves for the update.
//
// The rows of all tables are numbered in one sequence, and an id's *key* is its row's number. The rows of all
// gradients are numbered likewise, as *units*: one for each bag of a pooled lookup, or each id of an unpooled one.
#pragma once

#include "search.cuh"

namespace rec {

using Key = REC_KEY;

// An id adds `factor` times the gradient of `unit` to its row. The *value* that is sorted with its key is the index
// of its Origin or, where all factors are 1 and no Origins are kept, the unit itself.
struct alignas(8) Origin {
  unsigned unit;
  float factor;
};

}  // namespace rec
