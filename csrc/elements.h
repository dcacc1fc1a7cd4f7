// How each element type is stored, and the type in which its arithmetic is done.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

// X(name, format). `Half` is whichever float16 format suits the instruction set.
#define RINGREDUCE_ELEMENTS(X)        \
  X(int8, Plain<int8_t>)              \
  X(int16, Plain<int16_t>)            \
  X(int32, Plain<int32_t>)            \
  X(int64, Plain<int64_t>)            \
  X(uint8, Plain<uint8_t>)            \
  X(uint16, Plain<uint16_t>)          \
  X(uint32, Plain<uint32_t>)          \
  X(uint64, Plain<uint64_t>)          \
  X(float16, Half)                    \
  X(bfloat16, BrainFloat)             \
  X(float32, Plain<float>)            \
  X(float64, Plain<double>)           \
  X(complex64, Plain<Complex<float>>) \
  X(complex128, Plain<Complex<double>>)

namespace ringreduce {

// Not std::complex, whose product calls into the runtime and does not vectorise.
template <class T>
struct Complex {
  using Real = T;
  T real, imag;

  Complex operator*(Complex b) const {
    return {real * b.real - imag * b.imag, real * b.imag + imag * b.real};
  }
};

template <class To, class From>
inline To reinterpret(From value) {
  To result;
  std::memcpy(&result, &value, sizeof result);
  return result;
}

template <class T>
struct Plain {
  using Stored = T;
  using Wide = T;
  static constexpr Wide kLargest = std::numeric_limits<T>::max();

  static void load(const T* from, T* to, size_t n) {
    for (size_t i = 0; i < n; ++i) to[i] = from[i];
  }
  static void store(const T* from, T* to, size_t n) { load(from, to, n); }
};

struct BrainFloat {
  using Stored = uint16_t;
  using Wide = float;
  static constexpr Wide kLargest = 0x1.fep127f;

  static void load(const uint16_t* from, float* to, size_t n) {
    for (size_t i = 0; i < n; ++i) to[i] = reinterpret<float>(uint32_t{from[i]} << 16);
  }
  static void store(const float* from, uint16_t* to, size_t n) {
    for (size_t i = 0; i < n; ++i) {
      uint32_t bits = reinterpret<uint32_t>(from[i]);
      uint32_t nearest_even = bits + 0x7fff + (bits >> 16 & 1);
      to[i] = (from[i] != from[i] ? bits | 0x400000 : nearest_even) >> 16;
    }
  }
};

struct PortableHalf {
  using Stored = uint16_t;
  using Wide = float;
  static constexpr Wide kLargest = 65504;

  static void load(const uint16_t* from, float* to, size_t n) {
    for (size_t i = 0; i < n; ++i) {
      uint32_t sign = uint32_t{from[i] & 0x8000u} << 16, shifted = uint32_t{from[i] & 0x7fffu} << 13;
      uint32_t rebiased = reinterpret<uint32_t>(reinterpret<float>(shifted) * 0x1p112f);
      to[i] = reinterpret<float>(sign | (shifted >= 0x0f800000 ? shifted | 0x7f800000 : rebiased));
    }
  }
  static void store(const float* from, uint16_t* to, size_t n) {
    for (size_t i = 0; i < n; ++i) {
      uint32_t bits = reinterpret<uint32_t>(from[i]), size = bits & 0x7fffffff;
      // Adding 0.5 leaves exactly float16's subnormal precision, rounded by the hardware.
      uint32_t subnormal = reinterpret<uint32_t>(reinterpret<float>(size) + 0.5f) - 0x3f000000;
      uint32_t normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
      uint32_t beyond = size > 0x7f800000 ? 0x7e00 | (size >> 13 & 0x3ff) : 0x7c00;
      to[i] = (bits >> 16 & 0x8000) | (size >= 0x477ff000 ? beyond : size < 0x38800000 ? subnormal : normal);
    }
  }
};

#if defined(__x86_64__)
struct Avx2Half : PortableHalf {
  __attribute__((target("avx2,f16c"))) static void load(const uint16_t* from, float* to, size_t n) {
    size_t i = 0;
    for (; i + 8 <= n; i += 8) {
      _mm256_storeu_ps(to + i, _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from + i))));
    }
    PortableHalf::load(from + i, to + i, n - i);
  }
  __attribute__((target("avx2,f16c"))) static void store(const float* from, uint16_t* to, size_t n) {
    size_t i = 0;
    for (; i + 8 <= n; i += 8) {
      __m128i halves = _mm256_cvtps_ph(_mm256_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
      _mm_storeu_si128(reinterpret_cast<__m128i*>(to + i), halves);
    }
    PortableHalf::store(from + i, to + i, n - i);
  }
};

struct Avx512Half : PortableHalf {
  __attribute__((target("avx512f"))) static void load(const uint16_t* from, float* to, size_t n) {
    size_t i = 0;
    for (; i + 16 <= n; i += 16) {
      __m256i halves = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from + i));
      _mm512_storeu_ps(to + i, _mm512_maskz_cvtph_ps(0xffff, halves));
    }
    PortableHalf::load(from + i, to + i, n - i);
  }
  __attribute__((target("avx512f"))) static void store(const float* from, uint16_t* to, size_t n) {
    size_t i = 0;
    for (; i + 16 <= n; i += 16) {
      __m256i halves = _mm512_maskz_cvtps_ph(0xffff, _mm512_loadu_ps(from + i), _MM_FROUND_TO_NEAREST_INT);
      _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + i), halves);
    }
    PortableHalf::store(from + i, to + i, n - i);
  }
};
#endif

}  // namespace ringreduce
