// Asks the system for the pages of a mapped file that some rows lie on. It reads them side by side, where page faults
// would wait for each in turn.
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>
#include <vector>

#include "abi.h"

namespace rec {

struct Matrix {
  int64_t start, row_bytes;
};

REC_EXPORT Result rec_ask_for_rows(const Matrix* matrices, int64_t matrix_count, int64_t rows, const int64_t* ids,
                                   int64_t count, int64_t) try {
  const int64_t page = sysconf(_SC_PAGESIZE);
  std::vector<int64_t> wanted;
  std::copy_if(ids, ids + count, std::back_inserter(wanted), [&](int64_t id) { return 0 <= id && id < rows; });
  std::sort(wanted.begin(), wanted.end());
  for (const Matrix* matrix = matrices; matrix < matrices + matrix_count; ++matrix) {
    int64_t asked_until = 0;
    for (const int64_t row : wanted) {
      const int64_t start = matrix->start + row * matrix->row_bytes;
      const int64_t from = std::max(start / page * page, asked_until);
      asked_until = (start + matrix->row_bytes + page - 1) / page * page;
      if (from < asked_until) madvise(reinterpret_cast<void*>(from), asked_until - from, MADV_WILLNEED);
    }
  }
  return kFine;
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

}  // namespace rec
