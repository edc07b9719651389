// Runs a list of operators in one parallel region.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <thread>
#include <vector>

namespace cpu {

// A Buffer is aligned memory that never shrinks. It loses its contents when it grows.
class Buffer {
 public:
  template <class T>
  T* reserve(size_t count) {
    if (count * sizeof(T) > size_bytes_) grow(count * sizeof(T));
    return static_cast<T*>(data_.get());
  }

 private:
  struct Free {
    void operator()(void* data) const { std::free(data); }
  };
  void grow(size_t size_bytes);

  std::unique_ptr<void, Free> data_;
  size_t size_bytes_ = 0;
};

// A Worker holds the memory that one thread keeps between tasks.
struct Worker {
  Buffer scratch;
  Buffer kept;  // a matmul's weights, restored once for several tiles, or a copy of a state
  // An operator notes here what it has left in `scratch`. It is -1 at a thread's first task of
  // each operator.
  int64_t holds = -1;
};

// Lists up to two ranges of weights that a thread is about to read. An unused start is null.
struct Reads {
  std::array<const uint8_t*, 2> starts = {};
  int64_t size_bytes = 0;  // of each range
};

// One operator with its arguments. Its tasks run in any order on any threads, after all tasks of
// the operator before it. A result must not depend on how `plan` cuts the work.
class Op {
 public:
  virtual ~Op() = default;
  // Runs alone, just before the tasks, and returns their number. `shared` is for all threads, and
  // keeps its contents into the next operator.
  virtual int plan(int threads, Buffer& shared) = 0;
  virtual void run(int task, Worker& worker) = 0;
  // Thread t starts with task `t * tasks / threads`. If an operator knows before `plan` which
  // weights that task reads, the thread prefetches them while it has to wait.
  virtual Reads first_reads(int /*thread*/, int /*threads*/) const { return {}; }
};

using Program = std::vector<std::unique_ptr<Op>>;

// Adds an operator with a fixed number of tasks, each of which calls `work(task, worker)`.
template <class Work>
void add_tasks(Program& program, int tasks, Work work) {
  class Tasks final : public Op {
   public:
    Tasks(int tasks, Work work) : tasks_(tasks), work_(work) {}
    int plan(int, Buffer&) override { return tasks_; }
    void run(int task, Worker& worker) override { work_(task, worker); }

   private:
    const int tasks_;
    const Work work_;
  };
  program.push_back(std::make_unique<Tasks>(tasks, work));
}

constexpr int ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Cuts `total` items into `parts` nearly equal ranges, and holds range number `index`.
struct Share {
  Share(int total, int parts, int index)
      : begin(int64_t{total} * index / parts), end(int64_t{total} * (index + 1) / parts) {}
  int size() const { return end - begin; }
  int begin, end;
};

// There is no barrier: threads draw numbered tickets, and whoever finishes an operator's last task
// opens the next operator. A thread that has been descheduled holds up nobody unless it is in
// the middle of a task. A ticket is good for any task, and each thread works through a share of its
// own before it helps with the others'.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();
  // The calling thread works too. Calls must not overlap.
  void run(const Program& program);

 private:
  struct Thread {
    int index = 0;
    Worker worker;
    int next_task = 0;
    Reads unfetched;
    uint64_t first_ticket = UINT64_MAX;  // of the operator that it last worked on
  };

  void work_until(const std::atomic<bool>& done, Thread& self);
  bool run_a_task(Thread& self);
  void open_next(Thread& self);
  int claim_task(Thread& self, int tasks);
  void look_ahead(Thread& self) const;
  void wait_for_change(uint32_t seen, Reads& unfetched);
  void announce();

  // Written only by the thread that opens an operator, while no task runs.
  const Program* program_ = nullptr;
  size_t next_op_ = 0;
  Op* op_ = nullptr;
  uint64_t first_ticket_ = 0;
  Buffer shared_;
  // A task is claimed if its stamp is one more than the open operator's first ticket.
  struct alignas(64) Claim {
    uint64_t stamp = 0;
  };
  std::vector<Claim> claims_;

  // Tickets count up for the life of the pool, so a late thread cannot take a stale one.
  alignas(64) std::atomic<uint64_t> issued_{0};
  std::atomic<uint64_t> drawn_{0};
  std::atomic<uint64_t> finished_{0};
  std::atomic<uint32_t> changes_{0};  // a futex
  std::atomic<int> sleepers_{0};
  std::atomic<bool> program_done_{true};
  std::atomic<bool> stopping_{false};

  alignas(64) const int thread_count_;
  Thread caller_;
  std::vector<std::thread> threads_;
};

}  // namespace cpu
