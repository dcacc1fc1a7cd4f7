// The element types. csrc/lanes.h says how each is loaded for arithmetic.
#pragma once

#include <cstdint>

// X(name, stored type)
#define RINGREDUCE_ELEMENTS(X) \
  X(int8, int8_t)              \
  X(int16, int16_t)            \
  X(int32, int32_t)            \
  X(int64, int64_t)            \
  X(uint8, uint8_t)            \
  X(uint16, uint16_t)          \
  X(uint32, uint32_t)          \
  X(uint64, uint64_t)          \
  X(float16, Half)             \
  X(bfloat16, BrainFloat)      \
  X(float32, float)            \
  X(float64, double)           \
  X(complex64, Complex<float>) \
  X(complex128, Complex<double>)

namespace ringreduce {

enum class Half : uint16_t {};
enum class BrainFloat : uint16_t {};

template <class T>
struct Complex {
  T real, imag;
};

}  // namespace ringreduce
