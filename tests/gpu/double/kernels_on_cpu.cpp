// Runs csrc/kernels.cu on the CPU, one thread after another.
#include <cstdint>
#include <cstring>

#define __global__
#define INLINE inline

static struct {
  unsigned x;
} blockIdx, blockDim, threadIdx;

template <class T>
T plus(T a, T b) {
  return a + b;
}
template <class T>
T times(T a, T b) {
  return a * b;
}
template <class T>
T over(T a, T b) {
  return a / b;
}
template <class To, class From>
To reinterpret(From value) {
  To result;
  std::memcpy(&result, &value, sizeof result);
  return result;
}
float from_half(uint16_t half) { return reinterpret<_Float16>(half); }
uint16_t to_half(float value) { return reinterpret<uint16_t>(static_cast<_Float16>(value)); }
unsigned largest_in_warp(unsigned value) { return value; }
void atomicMax(unsigned* place, unsigned value) { *place = *place < value ? value : *place; }
constexpr auto __float_as_uint = reinterpret<unsigned, float>;
constexpr auto __uint_as_float = reinterpret<float, unsigned>;
constexpr auto __double_as_longlong = reinterpret<long long, double>;

#include "../../../csrc/kernels.cu"

extern "C" size_t job_bytes() { return sizeof(Job); }

extern "C" void launch(void (*kernel)(Job), unsigned blocks, unsigned threads, const Job* job) {
  blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) kernel(*job);
  }
}
