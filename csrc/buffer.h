// A sequence of bytes that may lie in many places: fused tensors are one Buffer without being copied.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <memory>
#include <stdexcept>
#include <vector>

namespace ringreduce {

// Contiguous memory.
struct Run {
  char* data;
  size_t size;
};

// A view: whoever makes a Buffer keeps its memory alive.
class Buffer {
 public:
  Buffer(char* data, size_t size) : data_(data), size_(size) {}

  explicit Buffer(const std::vector<Run>& runs) {
    if (runs.size() == 1) {
      *this = Buffer(runs[0].data, runs[0].size);
      return;
    }
    auto pieces = std::make_shared<std::vector<Piece>>();
    pieces->reserve(runs.size());
    for (const Run& run : runs) {
      if (run.size) pieces->push_back({run, size_ += run.size});
    }
    pieces_ = std::move(pieces);
    *this = slice(0, size_);
  }

  size_t size() const { return size_; }
  bool contiguous() const { return !pieces_; }

  // The longest run that starts at byte `at`, which must be below size().
  Run run(size_t at) const {
    if (!pieces_) return {data_ + at, size_ - at};
    size_t position = start_ + at;
    auto piece = std::partition_point(pieces_->begin(), pieces_->end(),
                                      [=](const Piece& p) { return p.end <= position; });
    size_t left = piece->end - position;
    return {piece->run.data + piece->run.size - left, std::min(left, size_ - at)};
  }

  // Clamped to the end, like a Python slice.
  Buffer slice(size_t at, size_t size) const {
    if (at >= size_) return {nullptr, 0};
    size = std::min(size, size_ - at);
    Run first = run(at);
    if (first.size >= size) return {first.data, size};
    Buffer view = *this;
    view.start_ += at;
    view.size_ = size;
    return view;
  }

  // Consecutive parts that differ by at most one element, the longer ones first.
  std::vector<Buffer> split(size_t parts, size_t element_size) const {
    std::vector<Buffer> result;
    size_t count = size_ / element_size;
    for (size_t part = 0, at = 0; part < parts; ++part) {
      size_t size = (count / parts + (part < count % parts)) * element_size;
      result.push_back(slice(at, size));
      at += size;
    }
    return result;
  }

  void append_runs(std::vector<Run>& runs) const {
    for (size_t at = 0; at < size_; at += runs.back().size) runs.push_back(run(at));
  }

  bool overlaps_itself() const {
    std::vector<Run> runs;
    append_runs(runs);
    std::sort(runs.begin(), runs.end(), [](Run a, Run b) { return a.data < b.data; });
    auto overlap = [](Run a, Run b) { return a.data + a.size > b.data; };
    return std::adjacent_find(runs.begin(), runs.end(), overlap) != runs.end();
  }

 private:
  struct Piece {
    Run run;
    size_t end;  // Bytes in this piece and all before it.
  };

  std::shared_ptr<const std::vector<Piece>> pieces_;  // Null when contiguous.
  char* data_ = nullptr;
  size_t start_ = 0;
  size_t size_ = 0;
};

// Copies as many bytes as the shorter of the two holds.
inline void copy(const Buffer& target, const Buffer& source) {
  size_t size = std::min(target.size(), source.size());
  for (size_t at = 0; at < size;) {
    Run to = target.run(at), from = source.run(at);
    size_t step = std::min(to.size, from.size);
    if (to.data != from.data) std::memcpy(to.data, from.data, step);
    at += step;
  }
}

}  // namespace ringreduce
