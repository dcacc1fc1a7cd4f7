#pragma once

#include <cstdio>
#include <cstdlib>
#include <random>
#include <vector>

#include "buffer.h"

#define CHECK(condition)                                                       \
  do {                                                                         \
    if (!(condition)) {                                                        \
      std::fprintf(stderr, "%s:%d: not %s\n", __FILE__, __LINE__, #condition); \
      std::abort();                                                            \
    }                                                                          \
  } while (false)

// Bytes in several allocations of their own, so that ASan sees a step past the end of any.
class Scattered {
 public:
  Scattered(const std::vector<char>& bytes, size_t element_size, std::mt19937& random) {
    std::vector<ringreduce::Run> runs;
    for (size_t at = 0; at < bytes.size(); at += runs.back().size) {
      size_t left = (bytes.size() - at) / element_size;
      size_t size = (random() % 2 ? left : random() % (left + 1)) * element_size;
      pieces_.emplace_back(bytes.begin() + at, bytes.begin() + at + size);
      runs.push_back({pieces_.back().data(), size});
    }
    buffer = ringreduce::Buffer(runs);
  }

  std::vector<char> bytes() const {
    std::vector<char> all;
    for (const auto& piece : pieces_) all.insert(all.end(), piece.begin(), piece.end());
    return all;
  }

  ringreduce::Buffer buffer{nullptr, 0};

 private:
  std::vector<std::vector<char>> pieces_;
};

void check_buffers();
void check_kernels();
void check_shared_group();
void check_mpi_waits();
void check_pulse();
