// Packs, scales and reduces many tensors in one launch, with the arithmetic of tile.h.
//
// CuPy compiles this file at run time, where there may be no headers. The tests also compile it for the CPU.

using Word = unsigned long long;

// ringreduce/transports/cuda/memory.py has the same constants and the same Job.
constexpr int kMostPieces = 120;  // A kernel's arguments hold 4 KiB.
constexpr int kMostListedTerms = 16;
constexpr Word kTileBytes = 16 << 10;
constexpr unsigned kLoadsAhead = 4;  // With fewer in flight, a thread leaves the memory idle.

enum Operation : Word { kSum, kMin, kMax, kProduct };

// target = scale * (operation over weight * term) / divisor.
//
// A piece is contiguous memory, and each block of threads works on one tile of one piece. Term t lies
// t * stride bytes after the source, or offsets[t] if there is no stride.
struct Job {
  Word targets[kMostPieces], sources[kMostPieces], bytes[kMostPieces], first_tiles[kMostPieces];
  Word offsets[kMostListedTerms];
  unsigned* peak;  // Where there is float16 on the wire: the bits of the largest finite magnitude.
  Word piece_count, terms, stride;
  Operation operation;
  double weight, divisor, scale;
};

#ifdef __CUDACC__
#define INLINE __device__ __forceinline__

// CuPy compiles with -ftz=true. Spelling the instructions out keeps subnormals, and prevents fused
// multiply-adds.
#define INSTRUCTION(name, text)                          \
  INLINE float name(float a, float b) {                  \
    asm(text " %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b)); \
    return a;                                            \
  }
INSTRUCTION(plus, "add.rn.f32")
INSTRUCTION(times, "mul.rn.f32")
INSTRUCTION(over, "div.rn.f32")
INLINE double plus(double a, double b) { return __dadd_rn(a, b); }
INLINE double times(double a, double b) { return __dmul_rn(a, b); }
INLINE double over(double a, double b) { return __ddiv_rn(a, b); }

INLINE bool less(float a, float b) {
  unsigned result;
  asm("set.lt.u32.f32 %0, %1, %2;" : "=r"(result) : "f"(a), "f"(b));
  return result;
}
INLINE float from_half(unsigned short half) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
  return value;
}
INLINE unsigned short to_half(float value) {
  unsigned short half;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
  return half;
}
INLINE unsigned largest_in_warp(unsigned value) {
  for (int distance = 16; distance; distance /= 2) value = max(value, __shfl_xor_sync(~0u, value, distance));
  return value;
}
#endif

INLINE bool less(double a, double b) { return a < b; }

struct Tile {
  Word target, source;
  unsigned bytes;
};

INLINE Tile own_tile(const Job& job) {
  int low = 0, high = job.piece_count;
  while (high - low > 1) {
    int middle = (low + high) / 2;
    (job.first_tiles[middle] <= blockIdx.x ? low : high) = middle;
  }
  Word at = (blockIdx.x - job.first_tiles[low]) * kTileBytes, left = job.bytes[low] - at;
  return {job.targets[low] + at, job.sources[low] + at, unsigned(left < kTileBytes ? left : kTileBytes)};
}

template <class T, unsigned kCount>
struct alignas(kCount * sizeof(T)) Vector {
  T values[kCount];
};

// Maps elements kCount at a time, and returns how many it has done. The addresses must be aligned for that.
template <unsigned kCount, class To, class From, class Function>
INLINE unsigned map_vectors(To* target, const From* source, unsigned count, Function function) {
  unsigned vectors = count / kCount;
  for (unsigned first = threadIdx.x; first < vectors; first += kLoadsAhead * blockDim.x) {
    Vector<From, kCount> loaded[kLoadsAhead] = {};
#pragma unroll
    for (unsigned ahead = 0; ahead < kLoadsAhead; ++ahead) {
      unsigned at = first + ahead * blockDim.x;
      if (at < vectors) loaded[ahead] = ((const Vector<From, kCount>*)source)[at];
    }
#pragma unroll
    for (unsigned ahead = 0; ahead < kLoadsAhead; ++ahead) {
      unsigned at = first + ahead * blockDim.x;
      Vector<To, kCount> mapped;
#pragma unroll
      for (unsigned i = 0; i < kCount; ++i) mapped.values[i] = function(loaded[ahead].values[i]);
      if (at < vectors) ((Vector<To, kCount>*)target)[at] = mapped;
    }
  }
  return vectors * kCount;
}

template <class To, class From, class Function>
INLINE void map(To* target, const From* source, unsigned count, Function function) {
  constexpr unsigned kCount = 16 / (sizeof(To) > sizeof(From) ? sizeof(To) : sizeof(From));
  bool aligned = Word(target) % (kCount * sizeof(To)) == 0 && Word(source) % (kCount * sizeof(From)) == 0;
  unsigned done = aligned ? map_vectors<kCount>(target, source, count, function) : 0;
  map_vectors<1>(target + done, source + done, count - done, function);
}

struct Same {
  template <class T>
  INLINE T operator()(T value) const {
    return value;
  }
};

extern "C" __global__ void copy_pieces(const Job job) {
  Tile tile = own_tile(job);
  unsigned words = (tile.target | tile.source) % 4 ? 0 : tile.bytes / 4, done = 4 * words;
  if (words) map((unsigned*)tile.target, (const unsigned*)tile.source, words, Same{});
  map_vectors<1>((char*)tile.target + done, (const char*)tile.source + done, tile.bytes - done, Same{});
}

// The terms of one element: in memory, or a single one that is already loaded.
template <class T>
struct Terms {
  Word first;
  const Job& job;
  INLINE Word count() const { return job.terms; }
  INLINE T operator[](Word index) const {
    return *(const T*)(first + (job.stride ? index * job.stride : job.offsets[index]));
  }
};

template <class T>
struct OneTerm {
  T value;
  INLINE Word count() const { return 1; }
  INLINE T operator[](Word) const { return value; }
};

template <class T>
struct Integer {
  using Stored = T;
  static constexpr bool kSigned = T(-1) < T(1);
  static constexpr Word kLargest = ~Word{0} >> (64 - 8 * sizeof(T) + kSigned);

  static INLINE T reduce(Terms<T> terms, const Job& job) {
    T a = terms[0];
    for (Word index = 1; index < terms.count(); ++index) {
      T b = terms[index];
      if (job.operation == kSum) a = T(Word(a) + Word(b));
      if (job.operation == kProduct) a = T(Word(a) * Word(b));
      if (job.operation == kMin ? b < a : job.operation == kMax && a < b) a = b;
    }
    return job.scale == 1 ? a : scaled(a, job.scale);
  }

  // Truncated toward zero, and held at the type's limits.
  static INLINE T scaled(T value, double scale) {
    if constexpr (sizeof(T) < 8) {
      double product = times(double(value), scale), highest = kLargest, lowest = kSigned ? -highest - 1 : 0;
      return T(product < lowest ? lowest : product > highest ? highest : product);
    } else {  // A double cannot hold the value, so multiply by the factor's digits, and shift.
      using Long = unsigned __int128;
      bool below_zero = kSigned && Word(value) >> 63, negative = below_zero != (scale < 0);
      Word bits = __double_as_longlong(scale), digits = (bits & ~Word{0} >> 12) | Word{1} << 52;
      int shift = int(bits >> 52 & 0x7ff) - 1075;
      Long size = Long(below_zero ? -Word(value) : Word(value)) * digits;
      if (size == 0 || shift <= -128) return 0;
      size = shift < 0 ? size >> -shift : (size >> 64) || shift >= 64 ? ~Long{0} : size << shift;
      Word limit = !negative ? kLargest : kSigned ? kLargest + 1 : 0;
      Word held = size < limit ? Word(size) : limit;
      return T(negative ? -held : held);
    }
  }
};

template <class T>
struct Plain {
  using Stored = T;
  using Wide = T;
  static constexpr T kLargest = T(sizeof(T) == 4 ? 0x1.fffffep127 : 0x1.fffffffffffffp1023);
  static INLINE T load(T stored) { return stored; }
  static INLINE T store(T value) { return value; }
};

struct Half {
  using Stored = unsigned short;
  using Wide = float;
  static constexpr float kLargest = 65504;
  static INLINE float load(Stored stored) { return from_half(stored); }
  static INLINE Stored store(float value) { return to_half(value); }
};

struct BrainFloat {
  using Stored = unsigned short;
  using Wide = float;
  static constexpr float kLargest = 0x1.fep127f;
  static INLINE float load(Stored stored) { return __uint_as_float(unsigned(stored) << 16); }
  static INLINE Stored store(float value) {
    unsigned bits = __float_as_uint(value);
    return (value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};

template <class Format, class TermFormat = Format>
struct Float {
  using Stored = typename Format::Stored;
  using Wide = typename Format::Wide;

  template <class Several>
  static INLINE Stored reduce(Several terms, const Job& job) {
    Wide result = accumulate(terms, job, job.weight);
    if (job.divisor != 1) {
      result = over(result, Wide(job.divisor));
      if (!fits(result)) result = rescue(terms, job);
    }
    return Format::store(job.scale == 1 ? result : times(result, Wide(job.scale)));
  }

  static INLINE bool fits(Wide value) { return -Format::kLargest <= value && value <= Format::kLargest; }

  template <class Several>
  static INLINE Wide accumulate(Several terms, const Job& job, Wide weight) {
    Wide a = times(TermFormat::load(terms[0]), weight);
    for (Word index = 1; index < terms.count(); ++index) {
      Wide b = times(TermFormat::load(terms[index]), weight);
      if (job.operation == kSum) {
        a = plus(a, b);
      } else if (job.operation == kProduct) {
        a = times(a, b);
      } else if (b != b || (job.operation == kMin ? less(b, a) : less(a, b))) {
        a = b;
      }
    }
    return a;
  }

  // Sums again with smaller terms. An average of finite terms can pass the largest value only by rounding.
  template <class Several>
  static INLINE Wide rescue(Several terms, const Job& job) {
    Wide small = accumulate(terms, job, job.weight * 0x1p-32);
    Wide average = over(small, Wide(job.divisor * 0x1p-32));
    if (fits(average) || !fits(small)) return average;
    return average < 0 ? -Format::kLargest : +Format::kLargest;
  }
};

// Only products: sums of complex numbers are sums of floats.
template <class T>
struct Complex {
  struct Stored {
    T real, imag;
  };

  static INLINE Stored reduce(Terms<Stored> terms, const Job& job) {
    Stored a = terms[0];
    for (Word index = 1; index < terms.count(); ++index) {
      Stored b = terms[index];
      a = {plus(times(a.real, b.real), times(a.imag, times(b.imag, T(-1)))),
           plus(times(a.real, b.imag), times(a.imag, b.real))};
    }
    return {times(a.real, T(job.scale)), times(a.imag, T(job.scale))};
  }
};

template <class Kind>
INLINE void combine(const Job& job) {
  using Stored = typename Kind::Stored;
  Tile tile = own_tile(job);
  for (unsigned i = threadIdx.x; i < tile.bytes / sizeof(Stored); i += blockDim.x) {
    ((Stored*)tile.target)[i] = Kind::reduce(Terms<Stored>{tile.source + i * sizeof(Stored), job}, job);
  }
}

#define COMBINE(name, Kind) \
  extern "C" __global__ void combine_##name(const Job job) { combine<Kind>(job); }

COMBINE(int8, Integer<signed char>)
COMBINE(int16, Integer<short>)
COMBINE(int32, Integer<int>)
COMBINE(int64, Integer<long long>)
COMBINE(uint8, Integer<unsigned char>)
COMBINE(uint16, Integer<unsigned short>)
COMBINE(uint32, Integer<unsigned>)
COMBINE(uint64, Integer<Word>)
COMBINE(float16, Float<Half>)
COMBINE(bfloat16, Float<BrainFloat>)
COMBINE(float32, Float<Plain<float>>)
COMBINE(float64, Float<Plain<double>>)
COMBINE(complex64, Complex<float>)
COMBINE(complex128, Complex<double>)

extern "C" __global__ void find_peak(const Job job) {
  Tile tile = own_tile(job);
  unsigned peak = 0;
#pragma unroll 8
  for (unsigned i = threadIdx.x; i < tile.bytes / 4; i += blockDim.x) {
    unsigned magnitude = ((const unsigned*)tile.source)[i] & 0x7fffffff;
    if (peak < magnitude && magnitude < 0x7f800000) peak = magnitude;
  }
  peak = largest_in_warp(peak);
  if (peak > *(volatile unsigned*)job.peak) atomicMax(job.peak, peak);
}

// The power of two that takes the peak to just below 2^16, or with a `direction` of -1, back again.
INLINE float shift_for_float16(const Job& job, int direction) {
  int exponent = 142 - int(*job.peak >> 23);
  return __uint_as_float(unsigned(127 + direction * (exponent < 126 ? exponent : 126)) << 23);
}

template <class To, class From, int kDirection>
struct Scaling {
  const Job& job;
  float shift;
  INLINE typename To::Stored operator()(typename From::Stored stored) const {
    using Wide = typename From::Wide;
    Wide value = kDirection ? times(From::load(stored), Wide(shift)) : From::load(stored);
    return Float<To, Plain<Wide>>::reduce(OneTerm<Wide>{value}, job);
  }
};

// One term of floats, as fast as a copy. Where one side's elements are half as wide, the job has twice its
// addresses, so that a piece has one size on both sides.
template <class To, class From, int kDirection = 0>
INLINE void scale(const Job& job) {
  using Target = typename To::Stored;
  using Source = typename From::Stored;
  constexpr Word kWider = sizeof(Target) > sizeof(Source) ? sizeof(Target) : sizeof(Source);
  Tile tile = own_tile(job);
  Word target = tile.target / (kWider / sizeof(Target)), source = tile.source / (kWider / sizeof(Source));
  Scaling<To, From, kDirection> scaling{job, kDirection ? shift_for_float16(job, kDirection) : 1};
  map((Target*)target, (const Source*)source, tile.bytes / kWider, scaling);
}

#define SCALE(name, ...) \
  extern "C" __global__ void name(const Job job) { scale<__VA_ARGS__>(job); }

SCALE(scale_float16, Half, Half)
SCALE(scale_bfloat16, BrainFloat, BrainFloat)
SCALE(scale_float32, Plain<float>, Plain<float>)
SCALE(scale_float64, Plain<double>, Plain<double>)
SCALE(to_bfloat16, BrainFloat, Plain<float>)
SCALE(from_bfloat16, Plain<float>, BrainFloat)
SCALE(to_float16, Half, Plain<float>, 1)
SCALE(from_float16, Plain<float>, Half, -1)
