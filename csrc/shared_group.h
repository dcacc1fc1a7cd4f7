// Collectives among the ranks of one host.
//
// The ranks advance in lockstep: in each step they write, meet at a barrier, and read.
//
// What all ranks read goes through slots. Each rank has two and alternates between them, so one barrier
// per step is enough: whoever has arrived at step n+1 has finished reading step n.
//
// What one rank reads goes through cells. Each pair of ranks has two and swaps them at every trade, so
// a rank writes to the cache lines that it has just read, and need not take them from its peer again.
#pragma once

#include <atomic>
#include <optional>
#include <string>
#include <vector>

#include "reduce.h"
#include "wait.h"

namespace ringreduce {

struct PeerLeft : std::runtime_error {
  explicit PeerLeft(int rank) : std::runtime_error("a rank has left"), rank(rank) {}
  int rank;
};

// One thread at a time, except for leave().
class SharedGroup {
 public:
  static size_t bytes_needed(size_t size, size_t slot_bytes);

  // `memory` is zeroed, bytes_needed() long, and mapped by all `size` ranks.
  SharedGroup(char* memory, size_t rank, size_t size, size_t slot_bytes);

  void allreduce(const Buffer& source, const Buffer& target, const Reduction& how);
  // Rank r's `target` becomes the reduction of everyone's parts[r].
  void reducescatter(const std::vector<Buffer>& parts, const Buffer& target, const Reduction& how);
  // Everyone's parts[r] becomes rank r's `source`.
  void allgather(const Buffer& source, const std::vector<Buffer>& parts);
  void alltoall(const std::vector<Buffer>& outgoing, const std::vector<Buffer>& incoming);

  // An allgather of messages in two halves, so that the wait can be left and taken up again.
  void post(std::string message);
  // The messages in rank order without repeats in a row, or nothing if time ran out.
  std::optional<std::vector<std::string>> collect(double timeout);

  // Makes every wait that can no longer end throw PeerLeft(culprit).
  void leave(int culprit);

 private:
  static constexpr size_t kLine = 128;  // Processors fetch cache lines in pairs.

  struct Header {
    std::atomic<uint32_t> arrivals;  // Over all ranks and steps; also the futex word.
    std::atomic<uint32_t> sleepers;
    std::atomic<int> culprit;  // Plus one; zero while nobody has left.
  };

  char* slot_start(size_t rank, uint32_t step) const;
  uint64_t& note(size_t rank, uint32_t step) const;  // A word that travels with the slot.
  Buffer slot(size_t rank, uint32_t step) const;
  Buffer outbox() const { return slot(rank_, step_ + 1); }
  Buffer inbox(size_t peer) const { return slot(peer, step_); }
  Buffer cell(size_t peer) const;  // The one that this rank holds now.
  size_t largest_note() const;
  void check_one_per_rank(const std::vector<Buffer>& parts) const;
  template <class From>
  void reduce(const Buffer& own, From from, const Buffer& target, const Reduction& how,
              const Buffer& next = {nullptr, 0});

  void arrive();
  bool await(Wait wait, double timeout);
  void meet();
  void trade();

  Header* header_;
  size_t rank_, size_, slot_bytes_, cell_bytes_;
  uint32_t step_ = 0, trades_ = 0;
  std::string posted_;
  std::vector<Term> terms_;
};

}  // namespace ringreduce
