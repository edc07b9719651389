// Hands tasks to the pool's threads, and lets idle threads prefetch or sleep.
#include "pool.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <new>

#include "vec.h"

namespace cpu {
namespace {

// Spinning has to outlast the scheduler's work between two decode steps. After it a thread sleeps,
// which frees its core for whichever thread it was waiting for.
constexpr std::chrono::microseconds kSpinTime{300};
constexpr int kSpinsPerClockRead = 32;
constexpr int kLookaheadOps = 4;
constexpr int64_t kMaxPrefetchBytes = 128 << 10;  // for each range, so that they stay in L2
constexpr int kPrefetchLinesPerSpin = 4;

void prefetch_some(Reads& reads) {
  for (const uint8_t*& start : reads.starts) {
    for (int line = 0; start && line < kPrefetchLinesPerSpin; ++line, start += kCacheLine) {
      __builtin_prefetch(start, 0, 2);
    }
  }
  reads.size_bytes -= kPrefetchLinesPerSpin * kCacheLine;
}

}  // namespace

void Buffer::grow(size_t size_bytes) {
  size_bytes_ = (size_bytes + size_bytes / 4 + kCacheLine) / kCacheLine * kCacheLine;
  data_.reset(std::aligned_alloc(kCacheLine, size_bytes_));
  if (!data_) throw std::bad_alloc();
}

Pool::Pool(int threads) : thread_count_(threads) {
  for (int index = 1; index < threads; ++index) {
    threads_.emplace_back([this, index] {
      Thread self{.index = index};
      work_until(stopping_, self);
    });
  }
}

Pool::~Pool() {
  stopping_ = true;
  announce();
  for (std::thread& thread : threads_) thread.join();
}

void Pool::run(const Program& program) {
  program_ = &program;
  next_op_ = 0;
  program_done_ = false;
  open_next(caller_);
  work_until(program_done_, caller_);
}

void Pool::work_until(const std::atomic<bool>& done, Thread& self) {
  for (;;) {
    const uint32_t seen = changes_;
    if (done) return;
    if (!run_a_task(self)) wait_for_change(seen, self.unfetched);
  }
}

bool Pool::run_a_task(Thread& self) {
  uint64_t ticket = drawn_;
  do {
    if (ticket >= issued_) return false;
  } while (!drawn_.compare_exchange_weak(ticket, ticket + 1));
  // The operator stays open until this task is counted as finished.
  const uint64_t last = issued_;
  const int tasks = last - first_ticket_;
  if (self.first_ticket != first_ticket_) {
    self.first_ticket = first_ticket_;
    self.worker.holds = -1;
    self.next_task = Share(tasks, thread_count_, self.index).begin;
    look_ahead(self);
  }
  op_->run(claim_task(self, tasks), self.worker);
  if (++finished_ == last) open_next(self);
  return true;
}

// There are as many tasks as tickets, so a thread with a ticket always finds an unclaimed task.
int Pool::claim_task(Thread& self, int tasks) {
  const uint64_t stamp = first_ticket_ + 1;
  for (;;) {
    const int task = self.next_task++ % tasks;
    if (std::atomic_ref(claims_[task].stamp).exchange(stamp) != stamp) return task;
  }
}

void Pool::look_ahead(Thread& self) const {
  self.unfetched = {};
  const size_t end = std::min(next_op_ + kLookaheadOps, program_->size());
  for (size_t index = next_op_; index < end && !self.unfetched.size_bytes; ++index) {
    self.unfetched = (*program_)[index]->first_reads(self.index, thread_count_);
  }
  self.unfetched.size_bytes = std::min(self.unfetched.size_bytes, kMaxPrefetchBytes);
}

void Pool::open_next(Thread& self) {
  while (next_op_ < program_->size()) {
    op_ = (*program_)[next_op_++].get();
    const int tasks = op_->plan(thread_count_, shared_);
    if (tasks == 1) {
      self.worker.holds = -1;
      op_->run(0, self.worker);
    } else if (tasks > 1) {
      if (claims_.size() < size_t(tasks)) claims_.resize(tasks);
      first_ticket_ = issued_;
      issued_ = first_ticket_ + tasks;
      return announce();
    }
  }
  program_done_ = true;
  announce();
}

void Pool::wait_for_change(uint32_t seen, Reads& unfetched) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int spin = 0; spin < kSpinsPerClockRead; ++spin) {
      if (changes_.load(std::memory_order_relaxed) != seen) return;
      unfetched.size_bytes > 0 ? prefetch_some(unfetched) : relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  ++sleepers_;
  syscall(SYS_futex, &changes_, FUTEX_WAIT_PRIVATE, seen, nullptr, nullptr, 0);
  --sleepers_;
}

void Pool::announce() {
  ++changes_;
  if (sleepers_ > 0)
    syscall(SYS_futex, &changes_, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0);
}

}  // namespace cpu
