// Just enough of CUDA to run the kernels' unchanged source on the host. Blocks run one after another, and each thread
// of a block is a fiber that runs until it meets a barrier or a shuffle. It cannot show races or speed.
#pragma once

#undef _FORTIFY_SOURCE  // Its longjmp refuses to change stacks.
#include <setjmp.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static

struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct dim3 { unsigned x, y; };
static dim3 threadIdx, blockIdx, gridDim;

namespace shim {

enum Failure { kNone, kDeadlock, kMisaligned, kOutOfBounds };

struct Meeting {
  unsigned arrived, round, flags[2];
};

struct Fiber {
  jmp_buf context;
  bool started, done;
  Meeting lanes;  // Of the shuffles whose lowest lane is this thread.
  char offered[8], stack[1 << 15];
};

static Fiber fibers[REC_THREADS];
static jmp_buf scheduler;
static Meeting block;
static bool progress;
static Failure failure;
static void (*body)();

// Unlike swapcontext, this makes no system call.
inline void yield() {
  if (!_setjmp(fibers[threadIdx.x].context)) _longjmp(scheduler, 1);
}

inline void resume(Fiber& fiber) {
  if (_setjmp(scheduler)) return;
  if (fiber.started) _longjmp(fiber.context, 1);
  ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = fiber.stack, start.uc_stack.ss_size = sizeof(fiber.stack), fiber.started = true;
  makecontext(&start, [] { for (;; yield()) body(), fibers[threadIdx.x].done = progress = true; }, 0);
  setcontext(&start);
}

// Returns the union of the flags that the `count` threads brought.
inline unsigned meet(Meeting& meeting, unsigned count, unsigned flags) {
  const unsigned round = meeting.round;
  meeting.flags[round % 2] = (meeting.arrived ? meeting.flags[round % 2] : 0) | flags;
  progress = true;
  if (++meeting.arrived == count) meeting.arrived = 0, ++meeting.round;
  while (meeting.round == round) yield();
  return meeting.flags[round % 2];
}

inline Meeting& lanes_of(unsigned mask) { return fibers[threadIdx.x / 32 * 32 + __builtin_ctz(mask)].lanes; }

template <typename T>
T shuffle(unsigned mask, T value, unsigned lane) {
  Fiber* warp = fibers + threadIdx.x / 32 * 32;
  if (!(mask >> lane & 1) || !(mask >> threadIdx.x % 32 & 1)) failure = kOutOfBounds;
  memcpy(fibers[threadIdx.x].offered, &value, sizeof(T));
  meet(lanes_of(mask), __builtin_popcount(mask), 0);
  memcpy(&value, warp[lane].offered, sizeof(T));
  meet(lanes_of(mask), __builtin_popcount(mask), 0);
  return value;
}

inline void run_block() {
  block = {};
  for (Fiber& fiber : fibers) fiber.started &= fiber.done, fiber.done = false, fiber.lanes = {};
  for (int running = REC_THREADS; running && !failure;) {
    progress = false;
    for (threadIdx.x = 0; threadIdx.x < REC_THREADS; ++threadIdx.x) {
      if (fibers[threadIdx.x].done) continue;
      resume(fibers[threadIdx.x]);
      running -= fibers[threadIdx.x].done;
    }
    if (!progress) failure = kDeadlock;
  }
}

template <typename Arguments>
int launch(void (*kernel)(Arguments), unsigned x, unsigned y, const char* fields, unsigned long size) {
  static Arguments arguments;
  static void (*current)(Arguments);
  if (size != sizeof(Arguments)) return kOutOfBounds;
  memcpy(&arguments, fields, size);
  current = kernel, body = [] { current(arguments); };
  gridDim = {x, y}, failure = kNone;
  for (blockIdx.y = 0; blockIdx.y < y && !failure; ++blockIdx.y)
    for (blockIdx.x = 0; blockIdx.x < x && !failure; ++blockIdx.x) run_block();
  return failure;
}

}  // namespace shim

#define SHIM_EXPORT(kernel)                                                                                        \
  extern "C" __attribute__((visibility("default"))) int launch_##kernel(unsigned x, unsigned y, const char* fields, \
                                                                        unsigned size) {                           \
    return shim::launch(rec::kernel, x, y, fields, size);                                                          \
  }

// A GPU faults where the host would let these pass.
template <typename T>
T* aligned(T* address) {
  if (reinterpret_cast<unsigned long>(address) % sizeof(T)) shim::failure = shim::kMisaligned;
  return address;
}

template <typename T>
T __ldg(const T* address) {
  T value;
  memcpy(&value, static_cast<const void*>(aligned(address)), sizeof(T));
  return value;
}

template <typename T>
void __stcs(T* address, T value) { memcpy(static_cast<void*>(aligned(address)), &value, sizeof(T)); }

#define __ldcs __ldg

inline int __syncthreads_or(int flag) { return shim::meet(shim::block, REC_THREADS, flag != 0); }
inline void __syncthreads() { __syncthreads_or(0); }

template <typename T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return shim::shuffle(mask, value, threadIdx.x % 32 ^ distance);
}

template <typename T>
T __shfl_sync(unsigned mask, T value, int lane, int width) {
  return shim::shuffle(mask, value, threadIdx.x % 32 / width * width + lane);
}

template <typename T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance) {
  return shim::shuffle(mask, value, threadIdx.x % 32 - (threadIdx.x % 32 < distance ? 0 : distance));
}

inline unsigned __ballot_sync(unsigned mask, bool flag) {
  return shim::meet(shim::lanes_of(mask), __builtin_popcount(mask), unsigned{flag} << threadIdx.x % 32);
}

inline void __syncwarp() { __ballot_sync(0xFFFFFFFFu, false); }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline unsigned atomicAdd(unsigned* address, unsigned value) { return (*address += value) - value; }

template <typename T>
T atomicMax(T* address, T value) {
  const T old = *address;
  *address = value > old ? value : old;
  return old;
}

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __frcp_rn(float x) { return 1.0f / x; }

inline float half_to_float(unsigned short bits) {
  const unsigned sign = (bits & 0x8000u) << 16, rest = (bits & 0x7FFFu) << 13;
  if ((bits & 0x7C00) == 0x7C00) return __uint_as_float(sign | rest | 0x7F800000u);
  return __uint_as_float(sign | rest) * 0x1p112f;
}

// The kernels narrow only what fp16 holds exactly, or what overflows it.
inline unsigned short float_to_half(float x) {
  const float size = __builtin_fabsf(x);
  const unsigned rest = x != x ? 0x7E00u : size > 65504.0f ? 0x7C00u : __float_as_uint(size * 0x1p-112f) >> 13;
  return (__float_as_uint(x) >> 16 & 0x8000u) | rest;
}
