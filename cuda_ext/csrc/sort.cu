// A stable radix sort of (key, value) pairs, over only the bits that the keys use. Each pass takes one digit,
// lowest first, and a block takes one *tile* of neighbouring pairs:
//
//   count_digits   how often each digit occurs in each tile
//   scan_counts    how often it occurs in the tiles before, and in all
//   scatter        orders the tile in shared memory, so that each digit's pairs leave it as one contiguous write
#include "keys.cuh"

namespace rec {

constexpr int kThreads = REC_THREADS, kWarps = kThreads / 32, kItems = REC_ITEMS, kTile = kThreads * kItems;
constexpr int kBits = REC_BITS, kDigits = 1 << kBits, kDigitsPerThread = kDigits / kThreads;
static_assert(kDigits % kThreads == 0);
constexpr unsigned kWholeWarp = 0xFFFFFFFFu;

struct Arguments {
  const Key* keys;
  const unsigned* values;
  Key* sorted_keys;
  unsigned* sorted_values;
  unsigned* counts;  // [kDigits][tiles + 1]
  i64 count, tiles, shift;
};

__device__ __forceinline__ unsigned digit_of(const Arguments& a, Key key) { return (key >> a.shift) & (kDigits - 1); }

__device__ __forceinline__ unsigned* counts_of(const Arguments& a, unsigned digit) {
  return a.counts + digit * (a.tiles + 1);
}

// The sum of `x` over the threads before this one. A kernel may call it once.
template <typename T>
__device__ __forceinline__ T sum_before(T x) {
  __shared__ T warp_sums[kWarps];
  T sum = x;
#pragma unroll
  for (unsigned distance = 1; distance < 32; distance *= 2) {
    const T earlier = __shfl_up_sync(kWholeWarp, sum, distance);
    if (threadIdx.x % 32 >= distance) sum += earlier;
  }
  if (threadIdx.x % 32 == 31) warp_sums[threadIdx.x / 32] = sum;
  __syncthreads();
#pragma unroll
  for (unsigned warp = 0; warp < kWarps - 1; ++warp) sum += warp < threadIdx.x / 32 ? warp_sums[warp] : 0;
  return sum - x;
}

extern "C" __global__ void __launch_bounds__(kThreads) count_digits(const Arguments a) {
  __shared__ unsigned counts[kDigits];
  const int first = blockIdx.x * kTile + threadIdx.x, count = a.count;
  Key keys[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) keys[i] = first + i * kThreads < count ? __ldg(a.keys + first + i * kThreads) : -1;
  for (int digit = threadIdx.x; digit < kDigits; digit += kThreads) counts[digit] = 0;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    if (keys[i] >= 0) atomicAdd(counts + digit_of(a, keys[i]), 1u);
  }
  __syncthreads();
  for (int digit = threadIdx.x; digit < kDigits; digit += kThreads) counts_of(a, digit)[blockIdx.x] = counts[digit];
}

// One block for each digit.
extern "C" __global__ void __launch_bounds__(kThreads) scan_counts(const Arguments a) {
  unsigned* counts = counts_of(a, blockIdx.x);
  const int tiles = a.tiles, share = (tiles + kThreads - 1) / kThreads;
  const int begin = threadIdx.x * share, end = begin + share < tiles ? begin + share : tiles;
  unsigned sum = 0;
  for (int tile = begin; tile < end; ++tile) sum += counts[tile];
  sum = sum_before(sum);
  for (int tile = begin; tile < end; ++tile) {
    const unsigned count = counts[tile];
    counts[tile] = sum, sum += count;
  }
  if (threadIdx.x == kThreads - 1) counts[tiles] = sum;
}

extern "C" __global__ void __launch_bounds__(kThreads, 4) scatter(const Arguments a) {
  __shared__ unsigned short next[kWarps][kDigits];  // The place in the tile of a warp's next pair with this digit.
  __shared__ unsigned moves[kDigits];               // From a place in the tile to a place in the output.
  __shared__ Key tile_keys[kTile];
  __shared__ unsigned tile_values[kTile];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  const int start = blockIdx.x * kTile, size = a.count - start < kTile ? a.count - start : kTile;
  const int first = warp * 32 * kItems + lane;

  // Padding has the highest digit and comes last, so it stays at the end of the tile.
  Key keys[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) keys[i] = first + i * 32 < size ? __ldg(a.keys + start + first + i * 32) : -1;
  for (int digit = lane; digit < kDigits; digit += 32) next[warp][digit] = 0;
  __syncwarp();

  unsigned places[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const unsigned digit = digit_of(a, keys[i]);
    unsigned equal = kWholeWarp;
#pragma unroll
    for (int bit = 0; bit < kBits; ++bit) {
      const bool set = digit & (1 << bit);
      const unsigned lanes = __ballot_sync(kWholeWarp, set);
      equal &= set ? lanes : ~lanes;
    }
    places[i] = next[warp][digit] + __popc(equal & ((1u << lane) - 1));
    __syncwarp();
    if (equal >> lane == 1) next[warp][digit] = places[i] + 1;
    __syncwarp();
  }
  __syncthreads();

  // One scan finds where each digit starts in the tile (low half) and in the output (high half).
  unsigned long long counts[kDigitsPerThread] = {}, sum = 0;
  unsigned earlier[kDigitsPerThread] = {};
#pragma unroll
  for (int d = 0; d < kDigitsPerThread; ++d) {
    const int digit = threadIdx.x * kDigitsPerThread + d;
    earlier[d] = __ldg(counts_of(a, digit) + blockIdx.x);
    counts[d] = static_cast<unsigned long long>(__ldg(counts_of(a, digit) + a.tiles)) << 32;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) counts[d] += next[w][digit];
    sum += counts[d];
  }
  sum = sum_before(sum);
#pragma unroll
  for (int d = 0; d < kDigitsPerThread; ++d) {
    const int digit = threadIdx.x * kDigitsPerThread + d;
    unsigned place = sum;
    moves[digit] = (sum >> 32) + earlier[d] - place;
#pragma unroll
    for (int w = 0; w < kWarps; ++w) {
      const unsigned count = next[w][digit];
      next[w][digit] = place, place += count;
    }
    sum += counts[d];
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kItems; ++i) places[i] += next[warp][digit_of(a, keys[i])], tile_keys[places[i]] = keys[i];
  unsigned values[kItems];
#pragma unroll
  for (int i = 0; i < kItems; ++i) values[i] = first + i * 32 < size ? __ldg(a.values + start + first + i * 32) : 0;
#pragma unroll
  for (int i = 0; i < kItems; ++i) tile_values[places[i]] = values[i];
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kItems; ++i) {
    const int place = i * kThreads + threadIdx.x;
    if (place >= size) break;
    const unsigned target = moves[digit_of(a, tile_keys[place])] + place;
    a.sorted_keys[target] = tile_keys[place], a.sorted_values[target] = tile_values[place];
  }
}

}  // namespace rec
