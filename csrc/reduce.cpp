// Compiles the tile loop once per instruction set, and picks among them at run time.
#include "reduce.h"

#include <atomic>

#include "tile.h"

namespace ringreduce {
namespace {

using Kernel = void (*)(Stretch, Reduction);

// `flatten` inlines the whole loop, so that it is vectorised for the enclosing function's target.
#define INSTRUCTION_SET(Name, HalfFormat, ...)                                   \
  struct Name {                                                                  \
    using Half = HalfFormat;                                                     \
    template <class Format, Operation op>                                        \
    __attribute__((__VA_ARGS__)) static void kernel(Stretch in, Reduction how) { \
      Tile<Format, op>::reduce_all(in, how);                                     \
    }                                                                            \
  };

INSTRUCTION_SET(Baseline, PortableHalf, flatten)  // SSE2 or NEON.
#if defined(__x86_64__)
INSTRUCTION_SET(Avx2, Avx2Half, flatten, target("avx2,f16c"))
INSTRUCTION_SET(Avx512, Avx512Half, flatten, target("avx512f,avx512bw,avx512dq,avx512vl"))
#endif

template <class Set, class Format>
Kernel find_operation(Operation op) {
  if (op == Operation::product) return Set::template kernel<Format, Operation::product>;
  if constexpr (std::is_arithmetic_v<typename Format::Wide>) {
    if (op == Operation::sum) return Set::template kernel<Format, Operation::sum>;
    if (op == Operation::min) return Set::template kernel<Format, Operation::min>;
    return Set::template kernel<Format, Operation::max>;
  }
  throw std::invalid_argument("complex elements have only a product; sum them as pairs of floats");
}

template <class Set>
Kernel find_kernel(const Reduction& how) {
  using Half = typename Set::Half;
  switch (how.element) {
#define X(name, format) \
  case Element::name:   \
    return find_operation<Set, format>(how.operation);
    RINGREDUCE_ELEMENTS(X)
#undef X
  }
  throw std::invalid_argument("unknown element type");
}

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
    sets.push_back({"avx512", find_kernel<Avx512>});
  }
  if (__builtin_cpu_supports("avx2")) sets.push_back({"avx2", find_kernel<Avx2>});
#endif
  sets.push_back({"baseline", find_kernel<Baseline>});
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
  using Half = PortableHalf;
#define X(name, format) sizeof(format::Stored),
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
  std::vector<const char*> sources(terms.size());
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
