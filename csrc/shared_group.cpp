#include "shared_group.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

#include "wait.h"

namespace ringreduce {
namespace {

constexpr size_t kNoteBytes = 64;
constexpr size_t kAlignment = 64;  // A cache line, and a multiple of every element size.

// Up to this many bytes over all ranks, each rank reducing everything is cheaper than a second step.
constexpr size_t kRedundantBytes = 64 << 10;

void futex(std::atomic<uint32_t>& word, int operation, uint32_t value, const timespec* timeout = nullptr) {
  syscall(SYS_futex, &word, operation, value, timeout, nullptr, 0);
}

size_t longest(const std::vector<Buffer>& parts) {
  size_t size = 0;
  for (const Buffer& part : parts) size = std::max(size, part.size());
  return size;
}

Buffer view(std::string& text) { return {text.data(), text.size()}; }

}  // namespace

size_t SharedGroup::bytes_needed(size_t size, size_t slot_bytes) {
  return kLine + 2 * size * (kNoteBytes + slot_bytes);
}

SharedGroup::SharedGroup(char* memory, size_t rank, size_t size, size_t slot_bytes)
    : header_(reinterpret_cast<Header*>(memory)), rank_(rank), size_(size), slot_bytes_(slot_bytes) {
  if (rank >= size || slot_bytes % kAlignment || slot_bytes < size * kAlignment) {
    throw std::invalid_argument("a slot holds a whole number of cache lines, and at least one per rank");
  }
}

void SharedGroup::allreduce(const Buffer& source, const Buffer& target, const Reduction& how) {
  if (size_ == 1) return combine(target, {{source}}, how);
  // Between two ranks the same bytes cross either way, and this way takes one pass.
  if (size_ == 2 || source.size() * size_ <= std::min(kRedundantBytes, slot_bytes_)) {
    for (size_t at = 0; at < source.size(); at += slot_bytes_) {
      Buffer own = source.slice(at, slot_bytes_);
      copy(outbox(), own);
      meet();
      reduce_inboxes(own, 0, target.slice(at, slot_bytes_), how);
    }
    return;
  }
  size_t block = share_of_slot(size_) * size_ * size_;
  for (size_t at = 0; at < source.size(); at += block) {
    std::vector<Buffer> results = target.slice(at, block).split(size_, how.element_size());
    reducescatter(source.slice(at, block).split(size_, how.element_size()), results[rank_], how);
    allgather(results[rank_], results);
  }
}

void SharedGroup::reducescatter(const std::vector<Buffer>& parts, const Buffer& target,
                                const Reduction& how) {
  check_one_per_rank(parts);
  if (size_ == 1) return combine(target, {{parts[0]}}, how);
  size_t owners = size_;
  while (owners > 1 && !parts[owners - 1].size()) --owners;
  size_t share = share_of_slot(owners);
  for (size_t at = 0, end = longest(parts); at < end; at += share) {
    for (size_t owner = 0; owner < owners; ++owner) {
      if (owner != rank_) copy(outbox().slice(owner * share, share), parts[owner].slice(at, share));
    }
    meet();
    reduce_inboxes(parts[rank_].slice(at, share), rank_ * share, target.slice(at, share), how);
  }
}

void SharedGroup::allgather(const Buffer& source, const std::vector<Buffer>& parts) {
  check_one_per_rank(parts);
  if (size_ == 1) return copy(parts[0], source);
  for (size_t at = 0, end = longest(parts); at < end; at += slot_bytes_) {
    Buffer own = source.slice(at, slot_bytes_);
    copy(outbox(), own);
    arrive();
    copy(parts[rank_].slice(at, slot_bytes_), own);
    await(kForever);
    for (size_t peer = 0; peer < size_; ++peer) {
      if (peer != rank_) copy(parts[peer].slice(at, slot_bytes_), inbox(peer));
    }
  }
}

void SharedGroup::alltoall(const std::vector<Buffer>& outgoing, const std::vector<Buffer>& incoming) {
  check_one_per_rank(outgoing);
  check_one_per_rank(incoming);
  size_t share = share_of_slot(size_), at = 0;
  do {
    note(rank_, step_ + 1) = longest(outgoing);  // No rank knows the sizes between two others.
    for (size_t peer = 0; peer < size_; ++peer) {
      Buffer target = peer == rank_ ? incoming[peer].slice(at, share) : outbox().slice(peer * share, share);
      copy(target, outgoing[peer].slice(at, share));
    }
    meet();
    for (size_t peer = 0; peer < size_; ++peer) {
      if (peer != rank_) copy(incoming[peer].slice(at, share), inbox(peer).slice(rank_ * share, share));
    }
  } while ((at += share) < largest_note());
}

void SharedGroup::post(std::string message) {
  posted_ = std::move(message);
  note(rank_, step_ + 1) = posted_.size();
  copy(outbox(), view(posted_));
  arrive();
}

std::optional<std::vector<std::string>> SharedGroup::collect(double timeout) {
  if (!await(timeout)) return std::nullopt;
  std::vector<std::string> messages(size_);
  for (size_t peer = 0; peer < size_; ++peer) {
    messages[peer].resize(note(peer, step_));
    copy(view(messages[peer]), inbox(peer));
  }
  if (largest_note() > slot_bytes_) {
    std::vector<Buffer> tails;
    for (std::string& message : messages) tails.push_back(view(message).slice(slot_bytes_, SIZE_MAX));
    allgather(view(posted_).slice(slot_bytes_, SIZE_MAX), tails);
  }
  messages.erase(std::unique(messages.begin(), messages.end()), messages.end());
  return messages;
}

void SharedGroup::leave(int culprit) {
  int nobody = 0;
  header_->culprit.compare_exchange_strong(nobody, culprit + 1);
  futex(header_->arrivals, FUTEX_WAKE, INT_MAX);
}

char* SharedGroup::slot_start(size_t rank, uint32_t step) const {
  return reinterpret_cast<char*>(header_) + kLine + (2 * rank + step % 2) * (kNoteBytes + slot_bytes_);
}

uint64_t& SharedGroup::note(size_t rank, uint32_t step) const {
  return *reinterpret_cast<uint64_t*>(slot_start(rank, step));
}

Buffer SharedGroup::slot(size_t rank, uint32_t step) const {
  return {slot_start(rank, step) + kNoteBytes, slot_bytes_};
}

size_t SharedGroup::share_of_slot(size_t ways) const { return slot_bytes_ / ways / kAlignment * kAlignment; }

size_t SharedGroup::largest_note() const {
  size_t largest = 0;
  for (size_t peer = 0; peer < size_; ++peer) largest = std::max<size_t>(largest, note(peer, step_));
  return largest;
}

void SharedGroup::check_one_per_rank(const std::vector<Buffer>& parts) const {
  if (parts.size() != size_) throw std::invalid_argument("expected one part per rank");
}

void SharedGroup::reduce_inboxes(const Buffer& own, size_t offset, const Buffer& target,
                                 const Reduction& how) {
  terms_.clear();
  for (size_t peer = 0; peer < size_; ++peer) {
    terms_.push_back({peer == rank_ ? own : inbox(peer).slice(offset, own.size())});
  }
  combine(target, terms_, how);
}

void SharedGroup::arrive() {
  uint32_t complete = ++step_ * static_cast<uint32_t>(size_);
  if (++header_->arrivals == complete && header_->sleepers) futex(header_->arrivals, FUTEX_WAKE, INT_MAX);
}

bool SharedGroup::await(double timeout) {
  uint32_t complete = step_ * static_cast<uint32_t>(size_);
  auto reached = [=](uint32_t arrivals) { return static_cast<int32_t>(arrivals - complete) >= 0; };
  if (reached(header_->arrivals)) return true;
  for (Wait wait; !reached(header_->arrivals);) {
    if (wait.spin()) continue;
    // In this order: a rank may complete the step and then leave.
    if (int culprit = header_->culprit; culprit && !reached(header_->arrivals)) throw PeerLeft(culprit - 1);
    double left = timeout - wait.elapsed();
    if (left <= 0) return false;
    timespec nap{0, static_cast<long>(std::min(left, Wait::kSlice) * 1e9)};
    ++header_->sleepers;
    if (uint32_t seen = header_->arrivals; !reached(seen)) futex(header_->arrivals, FUTEX_WAIT, seen, &nap);
    --header_->sleepers;
    if (timeout == kForever) wait.after_sleep();
  }
  return true;
}

void SharedGroup::meet() {
  arrive();
  await(kForever);
}

}  // namespace ringreduce
