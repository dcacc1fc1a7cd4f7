// Compiles the tile loop once per instruction set, and picks among them at run time.
#include "reduce.h"

#include <atomic>
#include <limits>
#include <type_traits>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

namespace ringreduce {
namespace {

// Contiguous stretches of the terms and the target.
struct Stretch {
  char* target;
  const char* const* sources;
  const Term* terms;
  size_t term_count;
  size_t bytes;
};

using Kernel = void (*)(Stretch, Reduction);

template <class T>
T scaled_integer(T value, double scale) {
  using Limits = std::numeric_limits<T>;
  using Exact = std::conditional_t<sizeof(T) == 8, long double, double>;
  return static_cast<T>(std::clamp<Exact>(static_cast<Exact>(value) * scale, Limits::min(), Limits::max()));
}

template <class T>
void multiply_complex(Stretch in, Reduction how) {
  for (size_t i = 0; i < in.bytes / sizeof(Complex<T>); ++i) {
    Complex<T> a = reinterpret_cast<const Complex<T>*>(in.sources[0])[i];
    for (size_t term = 1; term < in.term_count; ++term) {
      Complex<T> b = reinterpret_cast<const Complex<T>*>(in.sources[term])[i];
      a = {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
    }
    reinterpret_cast<Complex<T>*>(in.target)[i] = {a.real * T(how.scale), a.imag * T(how.scale)};
  }
}

namespace baseline {  // SSE2 or NEON.
#define VECTOR_BYTES 16
#include "tile.h"
#undef VECTOR_BYTES
}  // namespace baseline

#if defined(__x86_64__)
#define PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define BEGIN_TARGET(features) \
  PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define END_TARGET PRAGMA(clang attribute pop)
#else
#define BEGIN_TARGET(features) PRAGMA(GCC push_options) PRAGMA(GCC target(features))
#define END_TARGET PRAGMA(GCC pop_options)
#endif

BEGIN_TARGET("avx2,f16c")
namespace avx2 {
#define VECTOR_BYTES 32
#include "tile.h"
#undef VECTOR_BYTES
}  // namespace avx2
END_TARGET

BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl")
namespace avx512 {
#define VECTOR_BYTES 64
#include "tile.h"
#undef VECTOR_BYTES
}  // namespace avx512
END_TARGET
#endif

struct InstructionSet {
  const char* name;
  Kernel (*find)(const Reduction&);
};

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    sets.push_back({"avx512", avx512::find_kernel});
  }
  if (__builtin_cpu_supports("avx2")) sets.push_back({"avx2", avx2::find_kernel});
#endif
  sets.push_back({"baseline", baseline::find_kernel});
  return sets;
}

std::atomic<Kernel (*)(const Reduction&)> find{detect().front().find};

// Frameworks can make one thread flush subnormals to zero, which would give ranks different bits.
class KeepSubnormals {
#if defined(__x86_64__)
  static constexpr unsigned kFlushBits = 0x8040;
  unsigned saved_ = _mm_getcsr();

 public:
  KeepSubnormals() {
    if (saved_ & kFlushBits) _mm_setcsr(saved_ & ~kFlushBits);
  }
  ~KeepSubnormals() {
    if (saved_ & kFlushBits) _mm_setcsr(saved_);
  }
#endif
};

}  // namespace

size_t Reduction::element_size() const {
#define X(name, type) sizeof(type),
  static constexpr size_t kSizes[] = {RINGREDUCE_ELEMENTS(X)};
#undef X
  return kSizes[static_cast<size_t>(element)];
}

void combine(const Buffer& target, const std::vector<Term>& terms, const Reduction& how) {
  if (terms.empty()) throw std::invalid_argument("nothing to combine");
  for (const Term& term : terms) {
    if (term.values.size() < target.size()) throw std::invalid_argument("a term is shorter than the target");
  }
  if (terms.size() == 1 && terms[0].weight == how.divisor && how.scale == 1) {
    return copy(target, terms[0].values);
  }
  [[maybe_unused]] KeepSubnormals guard;
  Kernel kernel = find.load(std::memory_order_relaxed)(how);
  static thread_local std::vector<const char*> sources;
  sources.resize(terms.size());
  for (size_t at = 0; at < target.size();) {
    Run out = target.run(at);
    for (size_t i = 0; i < terms.size(); ++i) {
      Run in = terms[i].values.run(at);
      sources[i] = in.data;
      out.size = std::min(out.size, in.size);
    }
    kernel({out.data, sources.data(), terms.data(), terms.size(), out.size}, how);
    at += out.size;
  }
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : detect()) names.push_back(set.name);
  return names;
}

void use_instruction_set(const std::string& name) {
  for (const InstructionSet& set : detect()) {
    if (name == set.name) return find.store(set.find);
  }
  throw std::invalid_argument("this processor has no instruction set named " + name);
}

}  // namespace ringreduce
