// Implements fibers: each has its own stack, and one switches to another by hand.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/common_interface_defs.h>
#endif

#ifdef __x86_64__
// swapcontext would be too slow: it makes a system call, and a kernel switches at every warp
// instruction.
extern "C" void emulator_switch_stack(void** save, void* restore);
asm(R"(
  .pushsection .text
  .globl emulator_switch_stack
  .hidden emulator_switch_stack
emulator_switch_stack:
  .irp register, rbp, rbx, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbx, rbp
  pop %\register
  .endr
  ret
  .popsection
)");
#else
#include <ucontext.h>
#endif

namespace emulator {

// A fiber that was never started stands for the thread's own stack.
class Fiber {
 public:
  // `entry` must call `arrive` first, and never return. Different values of `stagger` keep the
  // stacks' tops out of each other's cache sets.
  void start(void (*entry)(), int stagger) {
    if (!stack_) stack_.reset(new char[kStackBytes]);
    bottom_ = stack_.get();
    size_ = kStackBytes - stagger % 64 * 192;
#ifdef __x86_64__
    void** top = reinterpret_cast<void**>(stack_.get() + size_);
    top[-1] = nullptr;
    top[-2] = reinterpret_cast<void*>(entry);
    saved_ = top - 8;
#else
    getcontext(&saved_);
    saved_.uc_stack = {stack_.get(), 0, size_};
    makecontext(&saved_, entry, 0);
#endif
  }

  // Returns when `other` switches back.
  void switch_to(Fiber& other) {
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_start_switch_fiber(nullptr, other.bottom_, other.size_);
#endif
#ifdef __x86_64__
    emulator_switch_stack(&saved_, other.saved_);
#else
    swapcontext(&saved_, &other.saved_);
#endif
    arrive(other);
  }

  static void arrive([[maybe_unused]] Fiber& from) {
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_finish_switch_fiber(nullptr, &from.bottom_, &from.size_);
#endif
  }

 private:
  static constexpr size_t kStackBytes = 128 << 10;

  std::unique_ptr<char[]> stack_;
  const void* bottom_ = nullptr;
  size_t size_ = 0;
#ifdef __x86_64__
  void* saved_ = nullptr;
#else
  ucontext_t saved_;
#endif
};

}  // namespace emulator
