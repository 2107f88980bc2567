// The process's pool of CPU buffers.
//
// malloc returns a large block to the system when it is freed, so every training step faults the same pages
// in again, which can cost more than the kernel that fills them. The pool keeps them until they have lain
// idle for many steps. It serves `pooled_empty`, and ATen while that runs an instruction of our programs or
// the loss between them. All else stays with torch's own allocator, and malloc's settings are left alone.

#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <torch/library.h>

#include <mutex>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "arena.h"
#include "pool.h"

namespace agspeed {
namespace {

class Pool final : public c10::Allocator {
 public:
  // Never destroyed, because tensors can outlive static destructors.
  static Pool& instance() {
    static Pool* const pool = new Pool;
    return *pool;
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (bytes == 0) {
      return {nullptr, at::kCPU};
    }
    return bytes <= kMaxSmallBytes ? allocate_from<&Pool::small_>(bytes) : allocate_from<&Pool::large_>(bytes);
  }

  void copy_data(void* destination, const void* source, size_t bytes) const override {
    default_copy_data(destination, source, bytes);
  }

  static bool owns(const at::Tensor& tensor) {
    const c10::DeleterFnPtr deleter = tensor.storage().data_ptr().get_deleter();
    return deleter == &release_to<&Pool::small_> || deleter == &release_to<&Pool::large_>;
  }

  // Null if the memory is not the pool's.
  c10::DeleterFnPtr deleter_of(const void* data) {
    const std::lock_guard lock(mutex_);
    return small_.holds(data) ? &release_to<&Pool::small_> : large_.holds(data) ? &release_to<&Pool::large_> : nullptr;
  }

  void trim() {
    const std::lock_guard lock(mutex_);
    small_.trim();
    large_.trim();
    last_return_ = {};
    patience_ = kFirstPatience;
    most_blocks_ = kFewestBlocks;
    used_at_malloc_trim_ = 0;
  }

  c10::Dict<std::string, int64_t> stats() {
    const std::lock_guard lock(mutex_);
    c10::Dict<std::string, int64_t> stats;
    stats.insert("used_bytes", used_bytes());
    stats.insert("peak_used_bytes", peak_used_bytes_);
    stats.insert("mapped_bytes", mapped_bytes());
    return stats;
  }

  // Holding the lock across a fork keeps the child from inheriting an arena in mid-update.
  void guard_forks() {
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

 private:
  static constexpr size_t kMaxSmallBytes = 256 << 10;
  static constexpr Arena::Time kFirstPatience = 64;  // Allocations for each block.
  static constexpr size_t kFewestBlocks = 4;
  static constexpr size_t kSweepsPerWait = 4;
  static constexpr size_t kWaitsUntilForgotten = 16;
  static constexpr int64_t kLeastGrowthBytes = 4 << 20;

  struct Return {
    Arena::Time time = 0;
    size_t bytes = 0;
    size_t bytes_kept = 0;
  };

  // The pool cannot see steps. Its clock counts allocations, of which a training step makes a few for each
  // block that it holds at its peak. If that guess is short, what we give back is soon taken again, and we
  // wait twice as long from then on. So no steady workload keeps faulting.
  void give_back_idle_memory() {
    most_blocks_ = std::max(most_blocks_, large_.used_blocks());
    const Arena::Time wait = patience_ * most_blocks_;
    if (++now_ - last_sweep_ < wait / kSweepsPerWait || now_ < wait) {
      return;
    }
    last_sweep_ = now_;
    most_blocks_ = kFewestBlocks;
    const size_t before = warm_bytes();
    const bool is_recent = last_return_.bytes && now_ - last_return_.time < kWaitsUntilForgotten * wait;
    if (is_recent && before > last_return_.bytes_kept + last_return_.bytes / 2) {
      patience_ *= 2;
      last_return_ = {};
      return;
    }
    small_.trim_unused_since(now_ - wait);
    large_.trim_unused_since(now_ - wait);
    if (const size_t after = warm_bytes(); after < before) {
      last_return_ = {now_, before - after, after};
      used_at_malloc_trim_ = 0;
    }
  }

  // malloc keeps much of what eager steps have freed, and the pool cannot use that. So before the pool grows
  // by a quarter, malloc gives it back. A steady step does not grow, and never gets here.
  void trim_malloc_if_growing() {
    if (used_bytes() > used_at_malloc_trim_ + used_at_malloc_trim_ / 4 + kLeastGrowthBytes) {
      used_at_malloc_trim_ = used_bytes();
#ifdef __GLIBC__
      malloc_trim(0);
#endif
    }
  }

  template <Arena Pool::*arena>
  c10::DataPtr allocate_from(size_t bytes) {
    std::unique_lock lock(mutex_);
    const int64_t used_before = used_bytes();
    void* data = (this->*arena).allocate(bytes);
    TORCH_CHECK_WITH(OutOfMemoryError, data, "out of memory: could not allocate ", bytes, " bytes on the CPU");
    peak_used_bytes_ = std::max(peak_used_bytes_, used_bytes());
    give_back_idle_memory();
    trim_malloc_if_growing();
    unlock_and_report(lock, data, used_before);
    return {data, data, &release_to<arena>, at::kCPU};
  }

  template <Arena Pool::*arena>
  static void release_to(void* data) {
    Pool& pool = instance();
    std::unique_lock lock(pool.mutex_);
    const int64_t used_before = pool.used_bytes();
    (pool.*arena).release(data, pool.now_);
    pool.unlock_and_report(lock, data, used_before);
  }

  // Lets torch.profiler's memory view see pooled tensors. The profiler has locks of its own.
  void unlock_and_report(std::unique_lock<std::mutex>& lock, void* data, int64_t used_before) {
    const int64_t used = used_bytes(), mapped = mapped_bytes();
    lock.unlock();
    if (c10::memoryProfilingEnabled()) {
      c10::reportMemoryUsageToProfiler(data, used - used_before, used, mapped, at::kCPU);
    }
  }

  int64_t used_bytes() const {
    return small_.used_bytes() + large_.used_bytes();
  }

  int64_t mapped_bytes() const {
    return small_.mapped_bytes() + large_.mapped_bytes();
  }

  size_t warm_bytes() const {
    return small_.warm_bytes() + large_.warm_bytes();
  }

  std::mutex mutex_;
  // Small tensors are the ones that scripts keep (a list of losses, say). Among the activations, each would
  // split a large free block in two for good.
  Arena small_{4 << 20};
  // One large segment, because free blocks cannot merge across two. It is address space, not memory.
  Arena large_{size_t{4} << 30};
  int64_t peak_used_bytes_ = 0;
  int64_t used_at_malloc_trim_ = 0;  // Zero once the pool has shrunk, since it may then grow again.
  Arena::Time now_ = 0;
  Arena::Time last_sweep_ = 0;
  Arena::Time patience_ = kFirstPatience;
  size_t most_blocks_ = kFewestBlocks;  // In use at once, since the last sweep.
  Return last_return_;
};

thread_local bool serves_aten = false;

// ATen has one CPU allocator for all threads, so this one stands in front of it. It stays there for good,
// since oneDNN frees raw memory through whichever is in place by then.
class Switch final : public c10::Allocator {
 public:
  static void install() {
    stock_ = c10::GetCPUAllocator();
    if (stock_->raw_deleter()) {
      c10::SetCPUAllocator(new Switch);
    }
  }

  c10::DataPtr allocate(size_t bytes) override {
    return serves_aten && bytes >= kPooledFromBytes ? Pool::instance().allocate(bytes) : stock_->allocate(bytes);
  }

  c10::DeleterFnPtr raw_deleter() const override {
    return [](void* data) {
      const c10::DeleterFnPtr pooled = Pool::instance().deleter_of(data);
      (pooled ? pooled : stock_->raw_deleter())(data);
    };
  }

  void copy_data(void* destination, const void* source, size_t bytes) const override {
    stock_->copy_data(destination, source, bytes);
  }

 private:
  static constexpr size_t kPooledFromBytes = 64 << 10;  // As in `_targets/cpu/memory.py`.
  static inline c10::Allocator* stock_ = nullptr;
};

}  // namespace

bool pool_serves_aten(bool serves) {
  if (serves) {
    static std::once_flag installed;
    std::call_once(installed, Switch::install);
  }
  return std::exchange(serves_aten, serves);
}

at::Tensor pooled_empty(at::IntArrayRef size, at::IntArrayRef stride, at::ScalarType dtype) {
  TORCH_CHECK(
      std::all_of(stride.begin(), stride.end(), [](int64_t step) { return step >= 0; }),
      "agspeed::pooled_empty takes no negative strides, but got ", stride);
  constexpr c10::DispatchKeySet cpu(c10::DispatchKey::CPU);
  return at::detail::empty_strided_generic(size, stride, &Pool::instance(), cpu, dtype);
}

TORCH_LIBRARY_FRAGMENT(agspeed, m) {
  Pool::instance().guard_forks();
  m.def("pooled_empty(int[] size, int[] stride, ScalarType dtype) -> Tensor", &pooled_empty);
  m.def("pool_owns(Tensor tensor) -> bool", &Pool::owns);
  m.def("pool_serves_aten(bool serves) -> bool", &pool_serves_aten);
  m.def("pool_trim() -> ()", [] { Pool::instance().trim(); });
  m.def("pool_stats() -> Dict(str, int)", [] { return Pool::instance().stats(); });
}

}  // namespace agspeed
