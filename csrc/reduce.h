// The one arithmetic routine that every CPU transport uses.
#pragma once

#include <string>
#include <vector>

#include "buffer.h"
#include "elements.h"

namespace ringreduce {

enum class Element {
#define X(name, type) name,
  RINGREDUCE_ELEMENTS(X)
#undef X
};

enum class Operation { sum, min, max, product };

// result = scale * (operation over the terms) / divisor. A divisor above 1 makes a sum an average, which
// never overflows on the way. That of integers takes no scale, and all terms at once.
struct Reduction {
  Element element;
  Operation operation;
  double divisor;
  double scale;
  Element wire = element;  // What a transport may send in its place, where bytes are dear.

  size_t element_size() const;
};

struct Term {
  Buffer values;
  double weight = 1;  // In sums of floats: undoes the divisor of an earlier, partial average.
};

// Terms are taken in order. `target` may be one of them. `next` is what the caller will read afterwards:
// where the terms are in some cache, memory is idle, and can deliver that meanwhile.
void combine(const Buffer& target, const std::vector<Term>& terms, const Reduction& how,
             const Buffer& next = {nullptr, 0});

// Packed values are those of `how.element` in the 16 bits of `how.wire`, in contiguous memory: see packing.h.
size_t packed_size(size_t bytes, const Reduction& how);
void pack(const Buffer& packed, const Buffer& values, const Reduction& how);
void unpack(const Buffer& values, const Buffer& packed, const Reduction& how);

// Combines a term that arrived packed with a plain one, into `packed`, `plain` or both; the other is empty.
// With both, `plain` is what `packed` unpacks to.
void combine_packed(const Buffer& packed, const Buffer& plain, const Term& arrived, const Term& own,
                    const Reduction& how);

// What this processor can run, best first. All of them give the same bits.
std::vector<std::string> instruction_sets();
void use_instruction_set(const std::string& name);

}  // namespace ringreduce
