// Reduces one tile: few enough elements to stay in vector registers while the terms stream past.
#pragma once

#include <cmath>
#include <type_traits>

#include "reduce.h"

namespace ringreduce {

// Contiguous stretches of the terms and the target.
struct Stretch {
  char* target;
  const char* const* sources;
  const Term* terms;
  size_t term_count;
  size_t bytes;
};

template <Operation op, class T>
inline T apply(T a, T b) {
  if constexpr (op == Operation::min) {
    return (b < a) | (b != b) ? b : a;  // NaN wins, as in NumPy and PyTorch.
  } else if constexpr (op == Operation::max) {
    return (b > a) | (b != b) ? b : a;
  } else if constexpr (std::is_integral_v<T>) {
    using Wrapping = std::common_type_t<unsigned, std::make_unsigned_t<T>>;
    return static_cast<T>(op == Operation::sum ? Wrapping(a) + Wrapping(b) : Wrapping(a) * Wrapping(b));
  } else if constexpr (op == Operation::sum) {
    return a + b;
  } else {
    return a * b;
  }
}

template <class T>
inline T scaled(T value, double scale) {
  if constexpr (std::is_integral_v<T>) {
    using Limits = std::numeric_limits<T>;
    using Exact = std::conditional_t<sizeof(T) == 8, long double, double>;
    return static_cast<T>(std::clamp<Exact>(static_cast<Exact>(value) * scale, Limits::min(), Limits::max()));
  } else if constexpr (std::is_floating_point_v<T>) {
    return value * static_cast<T>(scale);
  } else {
    return {scaled(value.real, scale), scaled(value.imag, scale)};
  }
}

template <class Format, Operation op>
class Tile {
  using Stored = typename Format::Stored;
  using Wide = typename Format::Wide;
  static constexpr size_t kLength = 256 / sizeof(Wide);
  static constexpr bool kFloatSum = op == Operation::sum && std::is_floating_point_v<Wide>;

 public:
  static void reduce_all(Stretch in, Reduction how) {
    size_t count = in.bytes / sizeof(Stored), at = 0;
    for (; at + kLength <= count; at += kLength) reduce(in, how, at, kLength);
    if (at < count) reduce(in, how, at, count - at);
  }

 private:
  static void reduce(const Stretch& in, const Reduction& how, size_t at, size_t n) {
    Wide result[kLength];
    accumulate(in, at, n, 1, result);
    if constexpr (kFloatSum) {
      if (how.divisor != 1 && !divide(result, n, how.divisor)) rescue(in, at, n, how.divisor, result);
    }
    if (how.scale != 1) {
      for (size_t i = 0; i < n; ++i) result[i] = scaled(result[i], how.scale);
    }
    Format::store(result, reinterpret_cast<Stored*>(in.target) + at, n);
  }

  static void load(const Stretch& in, size_t term, size_t at, size_t n, double shrink, Wide* values) {
    Format::load(reinterpret_cast<const Stored*>(in.sources[term]) + at, values, n);
    if constexpr (kFloatSum) {
      Wide weight = static_cast<Wide>(in.terms[term].weight * shrink);
      for (size_t i = 0; i < n; ++i) values[i] *= weight;
    }
  }

  static void accumulate(const Stretch& in, size_t at, size_t n, double shrink, Wide* result) {
    load(in, 0, at, n, shrink, result);
    for (size_t term = 1; term < in.term_count; ++term) {
      Wide values[kLength];
      load(in, term, at, n, shrink, values);
      for (size_t i = 0; i < n; ++i) result[i] = apply<op>(result[i], values[i]);
    }
  }

  // Whether every quotient is finite once stored.
  static bool divide(Wide* values, size_t n, double divisor) {
    if (reinterpret<uint64_t>(divisor) << 12 == 0) {  // A power of two has an exact reciprocal.
      for (size_t i = 0; i < n; ++i) values[i] *= static_cast<Wide>(1 / divisor);
    } else {
      for (size_t i = 0; i < n; ++i) values[i] /= static_cast<Wide>(divisor);
    }
    int overflowed = 0;
    for (size_t i = 0; i < n; ++i) overflowed |= !(std::abs(values[i]) <= Format::kLargest);
    return !overflowed;
  }

  // Sums again with smaller terms. Doing so from the start would cost subnormal values their last bits.
  static void rescue(const Stretch& in, size_t at, size_t n, double divisor, Wide* result) {
    constexpr double kShrink = 0x1p-32;
    Wide small[kLength];
    accumulate(in, at, n, kShrink, small);
    for (size_t i = 0; i < n; ++i) {
      Wide average = small[i] / static_cast<Wide>(divisor * kShrink);
      // An average of finite terms can pass the largest value only by rounding.
      Wide limited = std::min(std::max(average, -Format::kLargest), Format::kLargest);
      Wide rescued = std::abs(small[i]) <= Format::kLargest ? limited : average;
      result[i] = std::abs(result[i]) <= Format::kLargest ? result[i] : rescued;
    }
  }
};

}  // namespace ringreduce
