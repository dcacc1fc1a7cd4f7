// Turns a block of floats into 16 bits each, and back. reduce.cpp includes it once for each VECTOR_BYTES.
//
// A packed block is an exponent, and its values times two to that power. The power brings the largest
// finite value just below 2^15, so float16 can neither overflow nor lose a block of tiny values.

template <class T, class Narrow>
class Blocks {
  using Bits = std::conditional_t<sizeof(T) == 4, int32_t, int64_t>;
  using Limits = std::numeric_limits<T>;
  static constexpr size_t kLanes = VECTOR_BYTES / sizeof(float);
  static constexpr int kFraction = Limits::digits - 1, kBias = Limits::max_exponent - 1, kTop = 14;

 public:
  static void pack(char* packed, const char* from, size_t count) {
    Bits largest = 0;
    for (size_t i = 0; i < count; ++i) {
      Bits size = read<Bits>(from + i * sizeof(T)) & std::numeric_limits<Bits>::max();
      Bits finite = -Bits(size < Bits(2 * kBias + 1) << kFraction);
      largest = std::max<Bits>(largest, size & finite);
    }
    Exponent exponent = std::min(kTop + kBias - int(largest >> kFraction), kBias - 1);
    write(packed, exponent);

    T factor = power_of_two(exponent);
    float scaled[kPackedBlock];
    Narrow narrow[kPackedBlock];
    for (size_t i = 0; i < count; ++i) scaled[i] = float(read<T>(from + i * sizeof(T)) * factor);
    std::fill(scaled + count, scaled + kPackedBlock, 0);
    for (size_t i = 0; i < count; i += kLanes) Lanes<Narrow>::store(narrow + i, read<Floats>(scaled + i));
    std::memcpy(packed + sizeof exponent, narrow, count * sizeof(Narrow));
  }

  static void unpack(char* to, const char* packed, size_t count) {
    Exponent exponent = read<Exponent>(packed);
    const Narrow* narrow = reinterpret_cast<const Narrow*>(packed + sizeof exponent);
    Narrow padded[kPackedBlock];
    if (count % kLanes) {
      std::memset(padded, 0, sizeof padded);
      narrow = static_cast<Narrow*>(std::memcpy(padded, narrow, count * sizeof(Narrow)));
    }
    float scaled[kPackedBlock];
    for (size_t i = 0; i < count; i += kLanes) write(scaled + i, Lanes<Narrow>::load(narrow + i));

    T factor = power_of_two(-exponent);
    for (size_t i = 0; i < count; ++i) write(to + i * sizeof(T), scaled[i] * factor);
    // Only the largest values of all can have been rounded up to infinity.
    for (size_t i = 0; exponent == kTop - kBias && i < count; ++i) {
      if (scaled[i] == 2 << kTop) write(to + i * sizeof(T), Limits::max());
      if (scaled[i] == -(2 << kTop)) write(to + i * sizeof(T), Limits::lowest());
    }
  }

 private:
  static T power_of_two(int exponent) {
    Bits bits = Bits(exponent + kBias) << kFraction;
    return read<T>(&bits);
  }
};

template <class T>
Packer find_narrow(Element wire) {
  if (wire == Element::float16) return {Blocks<T, Half>::pack, Blocks<T, Half>::unpack};
  if (wire == Element::bfloat16) return {Blocks<T, BrainFloat>::pack, Blocks<T, BrainFloat>::unpack};
  throw std::invalid_argument("values are packed as float16 or bfloat16");
}

Packer find_packer(const Reduction& how) {
  if (how.element == Element::float32) return find_narrow<float>(how.wire);
  if (how.element == Element::float64) return find_narrow<double>(how.wire);
  throw std::invalid_argument("only float32 and float64 can be packed");
}
