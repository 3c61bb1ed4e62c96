// Joins the small tensors of many requests. pieces.py says why this is not left to torch.
//
// Tensors are read through DLPack's C exchange table, and lists through CPython's stable ABI. So this file needs the
// headers of neither, and is tied to no release of either.
#include <algorithm>
#include <cstdint>
#include <cstring>

#define REC_EXPORT extern "C" __attribute__((visibility("default")))

extern "C" {
void* PyList_GetItem(void* list, intptr_t index);
void PyErr_Clear();
}

namespace {

// DLPack 1.x's DLTensor, and its DLPackExchangeAPI as far as we use it.
struct View {
  char* data;
  int32_t device_type, device_id, dims;
  uint8_t kind, bits;
  uint16_t lanes;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};
struct Exchange {
  uint32_t major, minor;
  void* others[4];
  int (*view)(void* tensor, View* out);
};
constexpr int32_t kCpu = 1;
constexpr uint8_t kComplex = 5;

bool joins(const View& view, const View& first) {
  if (view.device_type != kCpu || view.kind != first.kind || view.bits != first.bits || view.kind == kComplex ||
      view.dims != first.dims || !view.dims)
    return false;
  // A subclass may wrap its values, and have none of its own.
  if (!view.data && view.shape[0]) return false;
  for (int64_t dim = view.dims - 1, stride = 1; dim >= 0; stride *= view.shape[dim--])
    if (view.strides[dim] != stride || (dim && view.shape[dim] != first.shape[dim])) return false;
  return true;
}

// A piece is what one request holds for one feature. It stays together, and is often just a few bytes.
template <typename Length>
int by_feature(int64_t requests, int64_t features, const int64_t* sample_starts, const int64_t* id_starts,
               int64_t* __restrict next, const Length* lengths, Length* __restrict new_lengths, const char* values,
               char* __restrict new_values, int64_t value_bytes) {
  constexpr int64_t kShort = 32;
  const int64_t all_bytes = id_starts[requests] * value_bytes;
  int64_t written = 0;
  std::memcpy(next, id_starts, requests * sizeof *next);
  for (int64_t f = 0; f < features; ++f) {
    for (int64_t r = 0; r < requests; ++r) {
      const int64_t samples = sample_starts[r + 1] - sample_starts[r], start = next[r];
      const Length* length = lengths + sample_starts[r] * features + f * samples;
      uint64_t left = id_starts[r + 1] - start;
      const auto take = [&] {
        const uint64_t ids = *new_lengths++ = *length++;
        return ids <= left && (left -= ids, true);
      };
      if (samples == 1) {
        if (!take()) return 0;
      } else {
        for (int64_t s = 0; s < samples; ++s)
          if (!take()) return 0;
      }
      next[r] = id_starts[r + 1] - left;
      const int64_t from = start * value_bytes, bytes = (next[r] - start) * value_bytes;
      // A copy of fixed size has no branch to mispredict, and the next piece overwrites the excess.
      if (bytes <= kShort && std::max(from, written) + kShort <= all_bytes)
        std::memcpy(new_values + written, values + from, kShort);
      else if (bytes)
        std::memcpy(new_values + written, values + from, bytes);
      written += bytes;
    }
  }
  return written == all_bytes;
}

}  // namespace

// Finds where each tensor's values are, its number of rows, and the row at which it will start. Returns 0 unless they
// are all contiguous, on the CPU, of one real type, and alike but for their first size.
REC_EXPORT int rec_locate(const Exchange* exchange, void* list, int64_t count, char** addresses, int64_t* rows,
                          int64_t* starts) {
  if (exchange->major != 1 || !exchange->view) return 0;
  View first, view;
  starts[0] = 0;
  for (int64_t i = 0; i < count; ++i) {
    if (exchange->view(PyList_GetItem(list, i), &view)) return PyErr_Clear(), 0;
    if (i == 0) first = view;
    if (!joins(view, first)) return 0;
    addresses[i] = view.data + view.byte_offset, rows[i] = view.shape[0], starts[i + 1] = starts[i] + rows[i];
    __builtin_prefetch(addresses[i]);
  }
  return 1;
}

REC_EXPORT void rec_join(int64_t count, char* const* addresses, const int64_t* starts, int64_t row_bytes, char* to) {
  for (int64_t i = 0; i < count; ++i)
    if (const int64_t bytes = (starts[i + 1] - starts[i]) * row_bytes)
      std::memcpy(to + starts[i] * row_bytes, addresses[i], bytes);
}

// Reorders lengths, and one value for each id, from (request, feature, sample) to (feature, request, sample). `next` is
// scratch, a word for each request. Returns 0, before it reads or writes out of bounds, unless the starts fit the
// buffers and each request's lengths add up to its own number of ids.
REC_EXPORT int rec_by_feature(int64_t requests, int64_t features, const int64_t* sample_starts,
                              const int64_t* id_starts, int64_t* next, void* lengths, void* new_lengths,
                              int64_t length_bytes, int64_t bags, const char* values, char* new_values,
                              int64_t value_bytes, int64_t ids) {
  const auto fit = [&](const int64_t* starts, int64_t end) {
    return starts[0] == 0 && starts[requests] == end && std::is_sorted(starts, starts + requests + 1);
  };
  if (!fit(sample_starts, bags / features) || !fit(id_starts, ids)) return 0;
  const auto run = [&](auto* typed) {
    return by_feature(requests, features, sample_starts, id_starts, next, typed,
                      static_cast<decltype(typed)>(new_lengths), values, new_values, value_bytes);
  };
  return length_bytes == 4 ? run(static_cast<int32_t*>(lengths)) : run(static_cast<int64_t*>(lengths));
}
