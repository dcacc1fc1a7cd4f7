#include "shared_group.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace ringreduce {
namespace {

constexpr size_t kNoteBytes = 64;
constexpr size_t kAlignment = 64;  // A cache line, and a multiple of every element size.

// Up to this many bytes over all ranks, each rank reducing everything is cheaper than a second step.
constexpr size_t kRedundantBytes = 64 << 10;

// Ranks end a step some milliseconds apart. A core that sleeps meanwhile wakes late and with cold caches,
// and its rank is then the one that the others wait for.
constexpr double kSpinForMessages = 3e-3;

void futex(std::atomic<uint32_t>& word, int operation, uint32_t value, const timespec* timeout = nullptr) {
  syscall(SYS_futex, &word, operation, value, timeout, nullptr, 0);
}

size_t longest(const std::vector<Buffer>& parts) {
  size_t size = 0;
  for (const Buffer& part : parts) size = std::max(size, part.size());
  return size;
}

size_t cell_size(size_t size, size_t slot_bytes) {
  return slot_bytes / std::max<size_t>(size - 1, 1) / kAlignment * kAlignment;
}

Buffer view(std::string& text) { return {text.data(), text.size()}; }

}  // namespace

size_t SharedGroup::bytes_needed(size_t size, size_t slot_bytes) {
  return kLine + 2 * size * (kNoteBytes + slot_bytes) + size * (size - 1) * cell_size(size, slot_bytes);
}

SharedGroup::SharedGroup(char* memory, size_t rank, size_t size, size_t slot_bytes)
    : header_(reinterpret_cast<Header*>(memory)),
      rank_(rank),
      size_(size),
      slot_bytes_(slot_bytes),
      cell_bytes_(cell_size(size, slot_bytes)) {
  if (rank >= size || slot_bytes % kAlignment || slot_bytes < size * kAlignment) {
    throw std::invalid_argument("a slot holds a whole number of cache lines, and at least one per rank");
  }
}

template <class From>
void SharedGroup::reduce(const Buffer& own, From from, const Buffer& target, const Reduction& how,
                         const Buffer& next) {
  terms_.clear();
  for (size_t peer = 0; peer < size_; ++peer) terms_.push_back({peer == rank_ ? own : from(peer)});
  combine(target.slice(0, own.size()), terms_, how, next);
}

void SharedGroup::allreduce(const Buffer& source, const Buffer& target, const Reduction& how) {
  // Between two ranks the same bytes cross either way, and this way takes one pass.
  if (size_ <= 2) return reducescatter(std::vector<Buffer>(size_, source), target, how);
  if (source.size() * size_ <= std::min(kRedundantBytes, slot_bytes_)) {
    copy(outbox(), source);
    meet();
    return reduce(source, [&](size_t peer) { return inbox(peer); }, target, how);
  }
  size_t block = slot_bytes_ / cell_bytes_ * cell_bytes_ * size_;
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
  for (size_t at = 0, end = longest(parts); at < end; at += cell_bytes_) {
    for (size_t peer = 0; peer < size_; ++peer) {
      if (peer != rank_) copy(cell(peer), parts[peer].slice(at, cell_bytes_));
    }
    trade();
    auto from = [&](size_t peer) { return cell(peer); };
    Buffer next = parts[(rank_ + 1) % size_].slice(at + cell_bytes_, cell_bytes_);
    reduce(parts[rank_].slice(at, cell_bytes_), from, target.slice(at, cell_bytes_), how, next);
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
    await(Wait(), kForever);
    for (size_t peer = 0; peer < size_; ++peer) {
      if (peer != rank_) copy(parts[peer].slice(at, slot_bytes_), inbox(peer));
    }
  }
}

void SharedGroup::alltoall(const std::vector<Buffer>& outgoing, const std::vector<Buffer>& incoming) {
  check_one_per_rank(outgoing);
  check_one_per_rank(incoming);
  if (size_ == 1) return copy(incoming[0], outgoing[0]);
  size_t at = 0;
  do {
    note(rank_, step_ + 1) = longest(outgoing);  // No rank knows the sizes between two others.
    for (size_t peer = 0; peer < size_; ++peer) {
      copy(peer == rank_ ? incoming[peer].slice(at, cell_bytes_) : cell(peer),
           outgoing[peer].slice(at, cell_bytes_));
    }
    trade();
    for (size_t peer = 0; peer < size_; ++peer) {
      if (peer != rank_) copy(incoming[peer].slice(at, cell_bytes_), cell(peer));
    }
  } while ((at += cell_bytes_) < largest_note());
}

void SharedGroup::post(std::string message) {
  posted_ = std::move(message);
  note(rank_, step_ + 1) = posted_.size();
  copy(outbox(), view(posted_));
  arrive();
}

std::optional<std::vector<std::string>> SharedGroup::collect(double timeout) {
  if (!await(Wait(kSpinForMessages), timeout)) return std::nullopt;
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

Buffer SharedGroup::cell(size_t peer) const {
  size_t low = std::min(rank_, peer), high = std::max(rank_, peer);
  size_t index = high * (high - 1) + 2 * low + (trades_ + (rank_ == high)) % 2;
  return {slot_start(size_, 0) + index * cell_bytes_, cell_bytes_};
}

size_t SharedGroup::largest_note() const {
  size_t largest = 0;
  for (size_t peer = 0; peer < size_; ++peer) largest = std::max<size_t>(largest, note(peer, step_));
  return largest;
}

void SharedGroup::check_one_per_rank(const std::vector<Buffer>& parts) const {
  if (parts.size() != size_) throw std::invalid_argument("expected one part per rank");
}

void SharedGroup::arrive() {
  uint32_t complete = ++step_ * static_cast<uint32_t>(size_);
  if (++header_->arrivals == complete && header_->sleepers) futex(header_->arrivals, FUTEX_WAKE, INT_MAX);
}

bool SharedGroup::await(Wait wait, double timeout) {
  uint32_t complete = step_ * static_cast<uint32_t>(size_);
  auto reached = [=](uint32_t arrivals) { return static_cast<int32_t>(arrivals - complete) >= 0; };
  while (!reached(header_->arrivals)) {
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
  await(Wait(), kForever);
}

void SharedGroup::trade() {
  meet();
  ++trades_;
}

}  // namespace ringreduce
