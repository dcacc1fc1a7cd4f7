// Reduces a tile at a time: a few registers, past which the terms stream. reduce.cpp includes it once
// for each VECTOR_BYTES.

template <class T, Operation op>
class Tiles {
  using Wide = typename Lanes<T>::Wide;
  using V = Vector<Wide>;
  static constexpr size_t kLanes = VECTOR_BYTES / sizeof(Wide), kRegisters = 4, kLength = kRegisters * kLanes;
  static constexpr size_t kCacheLine = 64;
  static constexpr bool kFloat = std::is_floating_point_v<Wide>;
  static constexpr Wide kLargest = Lanes<T>::kLargest;

  struct Tile {
    V at[kRegisters];
  };

 public:
  static void reduce(Stretch in, Reduction how) {
    Tiles tiles(in, how);
    T* target = reinterpret_cast<T*>(in.target);
    size_t count = in.bytes / sizeof(T), at = 0;
    for (; at + kLength <= count; at += kLength) {
      for (size_t line = 0; in.next && line < kLength * sizeof(T); line += kCacheLine) {
        __builtin_prefetch(in.next + at * sizeof(T) + line, 0, 2);
      }
      store(target + at, tiles.template result<true>(at, kLength));
    }
    if (at < count) {
      T padded[kLength];
      store(padded, tiles.template result<false>(at, count - at));
      std::memcpy(target + at, padded, (count - at) * sizeof(T));
    }
    if constexpr (!kFloat) {
      for (size_t i = 0; how.scale != 1 && i < count; ++i) target[i] = scaled_integer(target[i], how.scale);
    }
  }

 private:
  Tiles(const Stretch& in, const Reduction& how) : in_(in), divisor_(how.divisor), scale_(how.scale) {}

  template <bool whole>
  __attribute__((always_inline)) Tile result(size_t at, size_t length) const {
    Tile tile = accumulate<whole>(at, length, 1);
    if constexpr (kFloat) {
      if (op == Operation::sum && divisor_ != 1) {
        // A power of two has an exact reciprocal.
        bool exact = (read<uint64_t>(&divisor_) << 12) == 0;
        auto overflowed = V{} != V{};
        for (V& values : tile.at) {
          values = exact ? values * Wide(1 / divisor_) : values / Wide(divisor_);
          overflowed |= ~fits(values);
        }
        if (__builtin_expect(any(overflowed), 0)) tile = rescue<whole>(tile, at, length);
      }
      if (scale_ != 1) {
        for (V& values : tile.at) values *= Wide(scale_);
      }
    }
    return tile;
  }

  // Sums again with smaller terms. Doing so from the start would cost subnormal values their last bits.
  template <bool whole>
  __attribute__((always_inline)) Tile rescue(Tile tile, size_t at, size_t length) const {
    constexpr double kShrink = 0x1p-32;
    Tile small = accumulate<whole>(at, length, kShrink);
    for (size_t i = 0; i < kRegisters; ++i) {
      V average = small.at[i] / Wide(divisor_ * kShrink), largest = V{} + kLargest;
      // An average of finite terms can pass the largest value only by rounding.
      V limited = average > largest ? largest : average < -largest ? -largest : average;
      tile.at[i] = fits(tile.at[i]) ? tile.at[i] : fits(small.at[i]) ? limited : average;
    }
    return tile;
  }

  template <bool whole>
  __attribute__((always_inline)) Tile accumulate(size_t at, size_t length, double shrink) const {
    Tile tile = load<whole>(0, at, length, shrink);
    for (size_t term = 1; term < in_.term_count; ++term) {
      Tile next = load<whole>(term, at, length, shrink);
      for (size_t i = 0; i < kRegisters; ++i) tile.at[i] = apply(tile.at[i], next.at[i]);
    }
    return tile;
  }

  template <bool whole>
  __attribute__((always_inline)) Tile load(size_t term, size_t at, size_t length, double shrink) const {
    const T* from = reinterpret_cast<const T*>(in_.sources[term]) + at;
    [[maybe_unused]] T padded[kLength];
    if constexpr (!whole) {
      std::memset(padded, 0, sizeof padded);
      from = static_cast<T*>(std::memcpy(padded, from, length * sizeof(T)));
    }
    Tile tile;
    for (size_t i = 0; i < kRegisters; ++i) {
      tile.at[i] = Lanes<T>::load(from + i * kLanes);
      if constexpr (kFloat && op == Operation::sum) tile.at[i] *= Wide(in_.terms[term].weight * shrink);
    }
    return tile;
  }

  __attribute__((always_inline)) static void store(T* to, Tile tile) {
    for (size_t i = 0; i < kRegisters; ++i) Lanes<T>::store(to + i * kLanes, tile.at[i]);
  }

  static auto fits(V values) { return (values <= kLargest) & (values >= -kLargest); }

  static V apply(V a, V b) {
    if constexpr (op == Operation::min) {
      return ((b < a) | (b != b)) ? b : a;  // NaN wins, as in NumPy and PyTorch.
    } else if constexpr (op == Operation::max) {
      return ((b > a) | (b != b)) ? b : a;
    } else if constexpr (kFloat) {
      return op == Operation::sum ? a + b : a * b;
    } else {
      using Wrapping = Vector<std::make_unsigned_t<Wide>>;
      return (V)(op == Operation::sum ? (Wrapping)a + (Wrapping)b : (Wrapping)a * (Wrapping)b);
    }
  }

  Stretch in_;
  double divisor_, scale_;
};

// Exact, and truncated toward zero. Doubles hold the sums and quotients of all but the largest integers.
template <class T>
void average_integers(Stretch in, Reduction how) {
  constexpr size_t kLength = 256;
  constexpr double kLargest = 0x1p51;
  for (size_t at = 0, count = in.bytes / sizeof(T); at < count; at += kLength) {
    size_t length = std::min(kLength, count - at);
    auto term = [&](size_t index) { return reinterpret_cast<const T*>(in.sources[index]) + at; };
    T* target = reinterpret_cast<T*>(in.target) + at;
    double sums[kLength] = {};
    std::make_unsigned_t<T> bits = 0;
    for (size_t index = 0; index < in.term_count; ++index) {
      const T* values = term(index);
      for (size_t i = 0; i < length; ++i) {
        sums[i] += values[i];
        bits |= values[i] < 0 ? ~values[i] : values[i];
      }
    }
    if (bits * how.divisor < kLargest) {
      for (size_t i = 0; i < length; ++i) target[i] = sums[i] / how.divisor;
      continue;
    }
    for (size_t i = 0; i < length; ++i) {
      __int128 sum = 0;
      for (size_t index = 0; index < in.term_count; ++index) sum += term(index)[i];
      target[i] = sum / static_cast<int64_t>(how.divisor);
    }
  }
}

template <class T>
Kernel find_operation(T*, const Reduction& how) {
  Operation op = how.operation;
  if constexpr (std::is_integral_v<T>) {
    if (how.divisor != 1) return average_integers<T>;
  }
  if (op == Operation::sum) return Tiles<T, Operation::sum>::reduce;
  if (op == Operation::min) return Tiles<T, Operation::min>::reduce;
  if (op == Operation::max) return Tiles<T, Operation::max>::reduce;
  return Tiles<T, Operation::product>::reduce;
}

template <class T>
Kernel find_operation(Complex<T>*, const Reduction& how) {
  if (how.operation == Operation::product) return multiply_complex<T>;
  throw std::invalid_argument("complex elements have only a product; sum them as pairs of floats");
}

Kernel find_kernel(const Reduction& how) {
  switch (how.element) {
#define X(name, type) \
  case Element::name: \
    return find_operation(static_cast<type*>(nullptr), how);
    RINGREDUCE_ELEMENTS(X)
#undef X
  }
  throw std::invalid_argument("unknown element type");
}
