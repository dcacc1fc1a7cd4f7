// Loads and stores one register of elements. reduce.cpp includes it once for each VECTOR_BYTES.

template <class T, size_t lanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(lanes * sizeof(T))));
};

template <class T, size_t lanes = VECTOR_BYTES / sizeof(T)>
using Vector = typename VectorOf<T, lanes>::Type;

template <class V>
inline V read(const void* from) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
inline void write(void* to, V value) {
  std::memcpy(to, &value, sizeof value);
}

// Whether a comparison was true in any lane.
template <class Mask>
inline bool any(Mask mask) {
#if VECTOR_BYTES == 64
  return _mm512_test_epi64_mask((__m512i)mask, (__m512i)mask);
#elif VECTOR_BYTES == 32
  return _mm256_movemask_epi8((__m256i)mask);
#else
  auto halves = (Vector<uint64_t>)mask;
  return halves[0] | halves[1];
#endif
}

template <class T>
struct Lanes {
  using Wide = T;  // The type in which the arithmetic is done.
  static constexpr Wide kLargest = std::numeric_limits<T>::max();

  static Vector<T> load(const T* from) { return read<Vector<T>>(from); }
  static void store(T* to, Vector<T> values) { write(to, values); }
};

using Floats = Vector<float>;
using Words = Vector<uint32_t>;
using Shorts = Vector<uint16_t, VECTOR_BYTES / 4>;

inline Words widen(const void* from) {
#if VECTOR_BYTES == 64
  return (Words)_mm512_maskz_cvtepu16_epi32(0xffff, read<__m256i>(from));
#elif VECTOR_BYTES == 32
  return (Words)_mm256_cvtepu16_epi32(read<__m128i>(from));
#else
  return __builtin_convertvector(read<Shorts>(from), Words);
#endif
}

template <>
struct Lanes<BrainFloat> {
  using Wide = float;
  static constexpr Wide kLargest = 0x1.fep127f;

  static Floats load(const BrainFloat* from) { return (Floats)(widen(from) << 16); }
  static void store(BrainFloat* to, Floats values) {
    Words bits = (Words)values, nearest_even = bits + 0x7fff + (bits >> 16 & 1);
    write(to, __builtin_convertvector((values != values ? bits | 0x400000 : nearest_even) >> 16, Shorts));
  }
};

template <>
struct Lanes<Half> {
  using Wide = float;
  static constexpr Wide kLargest = 65504;

#if VECTOR_BYTES == 64
  static Floats load(const Half* from) { return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(from)); }
  static void store(Half* to, Floats values) { write(to, _mm512_maskz_cvtps_ph(0xffff, values, 0)); }
#elif VECTOR_BYTES == 32
  static Floats load(const Half* from) { return _mm256_cvtph_ps(read<__m128i>(from)); }
  static void store(Half* to, Floats values) { write(to, _mm256_cvtps_ph(values, 0)); }
#else
  static Floats load(const Half* from) {
    Words bits = widen(from), shifted = (bits & 0x7fff) << 13;
    Words rebiased = (Words)((Floats)shifted * 0x1p112f);
    return (Floats)((bits & 0x8000) << 16 | (shifted >= 0x0f800000 ? shifted | 0x7f800000 : rebiased));
  }
  static void store(Half* to, Floats values) {
    Words bits = (Words)values, size = bits & 0x7fffffff;
    // Adding 0.5 leaves exactly float16's subnormal precision, rounded by the hardware.
    Words subnormal = (Words)((Floats)size + 0.5f) - 0x3f000000;
    Words normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
    Words beyond = size > 0x7f800000 ? 0x7e00 | (size >> 13 & 0x3ff) : Words{} + 0x7c00;
    Words unsigned_half = size >= 0x477ff000 ? beyond : size < 0x38800000 ? subnormal : normal;
    write(to, __builtin_convertvector((bits >> 16 & 0x8000) | unsigned_half, Shorts));
  }
#endif
};
