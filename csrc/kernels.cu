// Packs, scales and reduces many tensors in one launch, with the arithmetic of tile.h.
//
// CuPy compiles this file at run time, where there may be no headers. The tests also compile it for the CPU.

using Word = unsigned long long;

// ringreduce/transports/cuda/memory.py has the same constants and the same Job.
constexpr int kMostPieces = 120;  // A kernel's arguments hold 4 KiB.
constexpr Word kTileBytes = 16 << 10;

enum Operation : Word { kSum, kMin, kMax, kProduct };

// Contiguous memory. Each block of threads works on one tile of one piece.
struct Piece {
  Word target, source, bytes, first_tile;
};

// target = scale * (operation over weight * term) / divisor. Term t lies t * stride bytes after the source.
struct Job {
  Piece pieces[kMostPieces];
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
#endif

INLINE bool less(double a, double b) { return a < b; }

struct Tile {
  char* target;
  const char* source;
  unsigned bytes;
};

INLINE Tile own_tile(const Job& job) {
  int low = 0, high = job.piece_count;
  while (high - low > 1) {
    int middle = (low + high) / 2;
    (job.pieces[middle].first_tile <= blockIdx.x ? low : high) = middle;
  }
  Piece piece = job.pieces[low];
  Word at = (blockIdx.x - piece.first_tile) * kTileBytes, left = piece.bytes - at;
  return {(char*)(piece.target + at), (const char*)(piece.source + at),
          unsigned(left < kTileBytes ? left : kTileBytes)};
}

template <class Unit>
INLINE void copy_in_units(Tile tile) {
  unsigned units = tile.bytes / sizeof(Unit);
  for (unsigned i = threadIdx.x; i < units; i += blockDim.x) {
    ((Unit*)tile.target)[i] = ((const Unit*)tile.source)[i];
  }
  for (unsigned i = units * sizeof(Unit) + threadIdx.x; i < tile.bytes; i += blockDim.x) {
    tile.target[i] = tile.source[i];
  }
}

struct alignas(16) Vector {
  Word low, high;
};

extern "C" __global__ void copy_pieces(const Job job) {
  Tile tile = own_tile(job);
  Word both = (Word)tile.target | (Word)tile.source;
  if (both % 16 == 0) {
    copy_in_units<Vector>(tile);
  } else if (both % 4 == 0) {
    copy_in_units<unsigned>(tile);
  } else {
    copy_in_units<char>(tile);
  }
}

template <class T>
INLINE T term(const char* first, const Job& job, Word index) {
  return *(const T*)(first + index * job.stride);
}

template <class T>
struct Integer {
  using Stored = T;
  static constexpr bool kSigned = T(-1) < T(1);
  static constexpr Word kLargest = ~Word{0} >> (64 - 8 * sizeof(T) + kSigned);

  static INLINE T reduce(const char* first, const Job& job) {
    T a = term<T>(first, job, 0);
    for (Word index = 1; index < job.terms; ++index) {
      T b = term<T>(first, job, index);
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

template <class Format>
struct Float {
  using Stored = typename Format::Stored;
  using Wide = typename Format::Wide;

  static INLINE Stored reduce(const char* first, const Job& job) {
    Wide result = accumulate(first, job, job.weight);
    if (job.divisor != 1) {
      result = over(result, Wide(job.divisor));
      if (!fits(result)) result = rescue(first, job);
    }
    return Format::store(job.scale == 1 ? result : times(result, Wide(job.scale)));
  }

  static INLINE bool fits(Wide value) { return -Format::kLargest <= value && value <= Format::kLargest; }

  static INLINE Wide accumulate(const char* first, const Job& job, Wide weight) {
    Wide a = times(Format::load(term<Stored>(first, job, 0)), weight);
    for (Word index = 1; index < job.terms; ++index) {
      Wide b = times(Format::load(term<Stored>(first, job, index)), weight);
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
  static INLINE Wide rescue(const char* first, const Job& job) {
    Wide small = accumulate(first, job, job.weight * 0x1p-32);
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

  static INLINE Stored reduce(const char* first, const Job& job) {
    Stored a = term<Stored>(first, job, 0);
    for (Word index = 1; index < job.terms; ++index) {
      Stored b = term<Stored>(first, job, index);
      a = {plus(times(a.real, b.real), times(a.imag, times(b.imag, T(-1)))),
           plus(times(a.real, b.imag), times(a.imag, b.real))};
    }
    return {times(a.real, T(job.scale)), times(a.imag, T(job.scale))};
  }
};

#define COMBINE(name, Kind)                                                            \
  extern "C" __global__ void combine_##name(const Job job) {                           \
    using Stored = Kind::Stored;                                                       \
    Tile tile = own_tile(job);                                                         \
    for (unsigned i = threadIdx.x; i < tile.bytes / sizeof(Stored); i += blockDim.x) { \
      ((Stored*)tile.target)[i] = Kind::reduce(tile.source + i * sizeof(Stored), job); \
    }                                                                                  \
  }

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
