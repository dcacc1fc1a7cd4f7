// SharedGroup with threads as ranks, so that TSan sees both sides of every barrier.
#include "shared_group.h"

#include <deque>
#include <functional>
#include <thread>

#include "checks.h"
#include "wait.h"

using namespace ringreduce;

namespace {

constexpr Reduction kSum{Element::int32, Operation::sum, 1, 1};

std::vector<char> numbers(size_t count, int first, int step) {
  std::vector<int32_t> values(count);
  for (size_t i = 0; i < count; ++i) values[i] = first + step * static_cast<int>(i);
  auto bytes = reinterpret_cast<const char*>(values.data());
  return {bytes, bytes + 4 * count};
}

void on_every_rank(size_t size, size_t slot_bytes, const std::function<void(SharedGroup&, size_t)>& work) {
  std::vector<char> memory(SharedGroup::bytes_needed(size, slot_bytes));
  std::vector<std::thread> ranks;
  for (size_t rank = 0; rank < size; ++rank) {
    ranks.emplace_back([&, rank] {
      in_background = rank % 2;
      SharedGroup group(memory.data(), rank, size, slot_bytes);
      work(group, rank);
    });
  }
  for (std::thread& rank : ranks) rank.join();
}

void run_collectives(SharedGroup& group, size_t rank, size_t size, size_t count) {
  std::mt19937 random(rank);
  std::deque<Scattered> kept;
  auto make = [&](size_t n, int first, int step) -> Scattered& {
    return kept.emplace_back(numbers(n, first, step), 4, random);
  };
  int rank_sum = size * (size - 1) / 2;

  Scattered& reduced = make(count, rank, 1);
  group.allreduce(reduced.buffer, reduced.buffer, kSum);
  CHECK(reduced.bytes() == numbers(count, rank_sum, size));

  Scattered& share = make(count, 0, 0);
  group.reducescatter(make(count * size, rank, 1).buffer.split(size, 4), share.buffer, kSum);
  CHECK(share.bytes() == numbers(count, rank_sum + size * rank * count, size));

  Scattered& gathered = make(count * size, 0, 0);
  group.allgather(make(count, rank * count, 1).buffer, gathered.buffer.split(size, 4));
  CHECK(gathered.bytes() == numbers(count * size, 0, 1));

  std::vector<Buffer> outgoing, incoming;
  std::vector<Scattered*> received;
  for (size_t peer = 0; peer < size; ++peer) {
    outgoing.push_back(make(count * (rank + 2 * peer) / size, 100 * rank + peer, 1).buffer);
    received.push_back(&make(count * (peer + 2 * rank) / size, 0, 0));
    incoming.push_back(received.back()->buffer);
  }
  group.alltoall(outgoing, incoming);
  for (size_t peer = 0; peer < size; ++peer) {
    CHECK(received[peer]->bytes() == numbers(count * (peer + 2 * rank) / size, 100 * peer + rank, 1));
  }

  if (rank == count % size) std::this_thread::sleep_for(std::chrono::milliseconds(2));  // The others sleep.
  group.post(std::string(1 + count + rank, 'a' + rank));
  std::optional<std::vector<std::string>> messages;
  while (!(messages = group.collect(1e-3))) continue;
  CHECK(messages->size() == size && messages->back() == std::string(count + size, 'a' + size - 1));
}

}  // namespace

void check_shared_group() {
  for (size_t size : {1, 2, 3, 5, 8}) {
    for (size_t slot_bytes : {64 * size, size_t{8192}}) {
      on_every_rank(size, slot_bytes, [&](SharedGroup& group, size_t rank) {
        for (size_t count : {0, 1, 17, 128, 1000, 2500}) run_collectives(group, rank, size, count);
        if (rank == size - 1) return group.leave(rank);
        int culprit = -1;
        try {
          run_collectives(group, rank, size, 100);
        } catch (const PeerLeft& left) {
          culprit = left.rank;
        }
        CHECK(culprit == static_cast<int>(size) - 1);
      });
    }
  }
}
