// Buffers and reductions, on random bits: NaNs, infinities, subnormals and overflows all occur.
#include <deque>

#include "checks.h"
#include "reduce.h"

using namespace ringreduce;

namespace {

std::vector<char> noise(size_t size, std::mt19937& random) {
  std::vector<char> bytes(size);
  for (char& byte : bytes) byte = static_cast<char>(random());
  return bytes;
}

// However the memory is cut up, and in place or not, the bits are the same.
void check_reduction(const Reduction& how, size_t count, size_t term_count, bool wild, std::mt19937& random) {
  size_t element = how.element_size();
  std::deque<Scattered> inputs;
  std::vector<Term> terms;
  for (size_t i = 0; i < term_count; ++i) {
    std::vector<char> bytes = noise(count * element, random);
    for (char& byte : bytes)
      byte &= wild ? 0xff : 0xbf;  // Without its exponent's top bit, a float is finite.
    terms.push_back({inputs.emplace_back(bytes, element, random).buffer});
  }
  Scattered result(noise(count * element, random), element, random);
  combine(result.buffer, terms, how);
  combine(terms[0].values, terms, how);
  bool nan_payloads_may_differ = wild && how.element >= Element::float16;
  CHECK(nan_payloads_may_differ || result.bytes() == inputs[0].bytes());
}

// Each buffer has exactly the size that it needs, so that the sanitizer sees a step beyond it.
void check_packing(const Reduction& how, size_t count, std::mt19937& random) {
  size_t element = how.element_size();
  Scattered own(noise(count * element, random), element, random), other(own.bytes(), element, random);
  std::vector<char> in(packed_size(count * element, how)), out(in.size());
  Buffer arrived(in.data(), in.size()), leaving(out.data(), out.size());
  pack(arrived, own.buffer, how);
  combine_packed(leaving, own.buffer, {arrived}, {own.buffer}, how);
  unpack(other.buffer, leaving, how);
  CHECK(own.bytes() == other.bytes());
}

}  // namespace

void check_buffers() {
  std::mt19937 random(1);
  for (int round = 0; round < 2000; ++round) {
    std::vector<char> bytes = noise(random() % 200, random);
    Scattered source(bytes, 1, random), target(noise(bytes.size(), random), 1, random);
    CHECK(!source.buffer.overlaps_itself());
    size_t ways = 1 + random() % 9;
    std::vector<Buffer> from = source.buffer.split(ways, 1), to = target.buffer.split(ways, 1);
    for (size_t i = 0; i < ways; ++i) copy(to[i], from[i]);
    CHECK(target.bytes() == bytes);

    size_t at = random() % 220, size = random() % 2 ? SIZE_MAX : random() % 220;
    Buffer slice = source.buffer.slice(at, size);
    CHECK(slice.size() == (at < bytes.size() ? std::min(size, bytes.size() - at) : 0));
    std::vector<char> flat(slice.size());
    copy({flat.data(), flat.size()}, slice);
    CHECK(std::equal(flat.begin(), flat.end(), bytes.begin() + std::min(at, bytes.size())));
  }
}

void check_kernels() {
  std::mt19937 random(2);
#define X(name, format) Element::name,
  const Element elements[] = {RINGREDUCE_ELEMENTS(X)};
#undef X
  for (const std::string& set : instruction_sets()) {
    use_instruction_set(set);
    for (Element element : {Element::float32, Element::float64}) {
      for (Element wire : {Element::float16, Element::bfloat16}) {
        for (size_t count : {0, 1, 15, 512, 1300}) {
          check_packing({element, Operation::sum, 2, 1, wire}, count, random);
        }
      }
    }
    for (Element element : elements) {
      for (Operation op : {Operation::sum, Operation::min, Operation::max, Operation::product}) {
        if (element >= Element::complex64 && op != Operation::product) continue;
        bool averages = op == Operation::sum && element >= Element::float16;
        for (size_t count : {0, 1, 15, 64, 257, 700}) {
          for (double scale : {1.0, -0.3, 1e30}) {
            size_t terms = 1 + random() % 4;
            Reduction how{element, op, averages ? double(terms) : 1, scale};
            for (bool wild : {false, true}) check_reduction(how, count, terms, wild, random);
          }
        }
      }
    }
  }
}
