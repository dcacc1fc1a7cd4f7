// Compiles the loops over elements once per instruction set, and picks among them at run time.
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
  const char* next = nullptr;  // What to fetch into the cache meanwhile, at the same pace.
};

using Kernel = void (*)(Stretch, Reduction);

// The values that share an exponent. More would save under 0.2% of the bytes, and let an outlier push
// more of its neighbours out of float16's range.
constexpr size_t kPackedBlock = 512;
using Exponent = int16_t;

struct Packer {
  void (*pack)(char* packed, const char* from, size_t count);
  void (*unpack)(char* to, const char* packed, size_t count);
};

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
#include "lanes.h"
#include "packing.h"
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
#include "lanes.h"
#include "packing.h"
#include "tile.h"
#undef VECTOR_BYTES
}  // namespace avx2
END_TARGET

BEGIN_TARGET("avx512f,avx512bw,avx512dq,avx512vl")
namespace avx512 {
#define VECTOR_BYTES 64
#include "lanes.h"
#include "packing.h"
#include "tile.h"
#undef VECTOR_BYTES
}  // namespace avx512
END_TARGET
#endif

struct InstructionSet {
  const char* name;
  Kernel (*find_kernel)(const Reduction&);
  Packer (*find_packer)(const Reduction&);
};

std::vector<InstructionSet> detect() {
  std::vector<InstructionSet> sets;
#if defined(__x86_64__)
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    sets.push_back({"avx512", avx512::find_kernel, avx512::find_packer});
  }
  if (__builtin_cpu_supports("avx2")) sets.push_back({"avx2", avx2::find_kernel, avx2::find_packer});
#endif
  sets.push_back({"baseline", baseline::find_kernel, baseline::find_packer});
  return sets;
}

const std::vector<InstructionSet>& available = *new auto(detect());  // Threads may outlive destructors.
std::atomic<const InstructionSet*> in_use{&available.front()};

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

// Walks through plain values and their packed form, a block at a time, so that the work stays in L1.
class BlockWalk {
 public:
  BlockWalk(size_t bytes, const Reduction& how)
      : how_(how), packer_(in_use.load(std::memory_order_relaxed)->find_packer(how)), bytes_(bytes) {}

  bool done() const { return at_ >= bytes_; }
  void next() { at_ += kPackedBlock * element_size_; }
  size_t size() const { return std::min(kPackedBlock * element_size_, bytes_ - at_); }

  char* start_of(const Buffer& packed) const {
    if (!packed.contiguous() || packed.size() != packed_size(bytes_, how_)) {
      throw std::invalid_argument("packed values must be contiguous, and of the size that packed_size gives");
    }
    return packed.size() ? packed.run(0).data : nullptr;
  }

  // This block of the values: where it lies, or a copy if it is scattered.
  const char* gather(const Buffer& values) {
    if (Run run = values.run(at_); run.size >= size()) return run.data;
    copy({spare_, size()}, values.slice(at_, size()));
    return spare_;
  }

  void scatter(const Buffer& values, char* block) const { copy(values.slice(at_, size()), {block, size()}); }

  void pack(char* packed, const char* block) const { packer_.pack(packed + offset(), block, count()); }
  void unpack(char* block, const char* packed) const { packer_.unpack(block, packed + offset(), count()); }

  void unpack(const Buffer& values, const char* packed) {
    if (Run run = values.run(at_); run.size >= size()) return unpack(run.data, packed);
    unpack(spare_, packed);
    scatter(values, spare_);
  }

 private:
  size_t count() const { return size() / element_size_; }
  size_t offset() const { return packed_size(at_, how_); }

  KeepSubnormals guard_;
  Reduction how_;
  Packer packer_;
  size_t bytes_, element_size_ = how_.element_size(), at_ = 0;
  alignas(64) char spare_[kPackedBlock * sizeof(double)];
};

}  // namespace

size_t Reduction::element_size() const {
#define X(name, type) sizeof(type),
  static constexpr size_t kSizes[] = {RINGREDUCE_ELEMENTS(X)};
#undef X
  return kSizes[static_cast<size_t>(element)];
}

void combine(const Buffer& target, const std::vector<Term>& terms, const Reduction& how, const Buffer& next) {
  if (terms.empty()) throw std::invalid_argument("nothing to combine");
  for (const Term& term : terms) {
    if (term.values.size() < target.size()) throw std::invalid_argument("a term is shorter than the target");
  }
  if (terms.size() == 1 && terms[0].weight == how.divisor && how.scale == 1) {
    return copy(target, terms[0].values);
  }
  [[maybe_unused]] KeepSubnormals guard;
  Kernel kernel = in_use.load(std::memory_order_relaxed)->find_kernel(how);
  static thread_local std::vector<const char*> sources;
  sources.resize(terms.size());
  for (size_t at = 0; at < target.size();) {
    Run out = target.run(at);
    for (size_t i = 0; i < terms.size(); ++i) {
      Run in = terms[i].values.run(at);
      sources[i] = in.data;
      out.size = std::min(out.size, in.size);
    }
    const char* ahead = at < next.size() ? next.run(at).data : nullptr;
    kernel({out.data, sources.data(), terms.data(), terms.size(), out.size, ahead}, how);
    at += out.size;
  }
}

size_t packed_size(size_t bytes, const Reduction& how) {
  size_t count = bytes / how.element_size();
  return count * sizeof(Half) + (count + kPackedBlock - 1) / kPackedBlock * sizeof(Exponent);
}

void pack(const Buffer& packed, const Buffer& values, const Reduction& how) {
  BlockWalk walk(values.size(), how);
  for (char* to = walk.start_of(packed); !walk.done(); walk.next()) walk.pack(to, walk.gather(values));
}

void unpack(const Buffer& values, const Buffer& packed, const Reduction& how) {
  BlockWalk walk(values.size(), how);
  for (const char* from = walk.start_of(packed); !walk.done(); walk.next()) walk.unpack(values, from);
}

void combine_packed(const Buffer& packed, const Buffer& plain, const Term& arrived, const Term& own,
                    const Reduction& how) {
  if (plain.size() && plain.size() != own.values.size()) throw std::invalid_argument("the sizes differ");
  BlockWalk walk(own.values.size(), how);
  const char* from = walk.start_of(arrived.values);
  char* to = plain.size() && !packed.size() ? nullptr : walk.start_of(packed);
  Kernel kernel = in_use.load(std::memory_order_relaxed)->find_kernel(how);
  const Term terms[] = {arrived, own};
  alignas(64) char block[kPackedBlock * sizeof(double)];
  for (; !walk.done(); walk.next()) {
    walk.unpack(block, from);
    const char* sources[] = {block, walk.gather(own.values)};
    kernel({block, sources, terms, 2, walk.size()}, how);
    if (!to) {
      walk.scatter(plain, block);
      continue;
    }
    walk.pack(to, block);
    if (plain.size()) walk.unpack(plain, to);
  }
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const InstructionSet& set : available) names.push_back(set.name);
  return names;
}

void use_instruction_set(const std::string& name) {
  for (const InstructionSet& set : available) {
    if (name == set.name) return in_use.store(&set);
  }
  throw std::invalid_argument("this processor has no instruction set named " + name);
}

}  // namespace ringreduce
