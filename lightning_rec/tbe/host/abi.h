// What __init__.py passes in. Every field is eight bytes wide, so that it can write these structs as int64 arrays.
#pragma once

#include <cstdint>

#include "simd.h"

#define REC_EXPORT extern "C" __attribute__((visibility("default")))

namespace rec {

enum Storage : int64_t { kFp32, kFp16, kBf16 };
enum Pooling : int64_t { kSum, kMean, kUnpooled };
enum Result : int64_t { kFine, kBadId, kBadOffsets, kOutOfMemory, kTooManyIds };

struct Lookup {
  const int64_t* ids;
  const int64_t* offsets;
  const float* weights;
  float* values;  // The output, or its gradient.
  int64_t id_count, batch;
  int64_t columns;  // From one row of `values` to the next.
};

// One feature of a lookup, as `Source` in _common/descriptors.py describes it.
struct Source {
  int64_t lookup, table;
  Pooling pooling;
  int64_t column;
};

struct Noise {
  uint64_t seed;
  int64_t first_row, first_column;
};

// Calls `body` with a value of the element type.
template <typename Body>
inline auto with_storage(Storage storage, Body body) {
  return storage == kFp32 ? body(float{}) : storage == kFp16 ? body(Fp16{}) : body(Bf16{});
}

}  // namespace rec
