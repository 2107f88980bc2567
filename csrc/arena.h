// A coalescing best-fit allocator over mmap'ed segments. It knows nothing of torch or of threads.

#pragma once

#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <map>
#include <set>
#include <utility>

namespace agspeed {

class Arena {
 public:
  using Address = uintptr_t;
  using Time = uint64_t;  // By any clock of the caller's.

  // Segments are `segment_bytes` long where there is room. Only the pages that get written take up memory.
  explicit Arena(size_t segment_bytes) : segment_bytes_(segment_bytes) {}

  // Returns null if the system has no more memory to give.
  void* allocate(size_t bytes) {
    const size_t size = block_size(bytes);
    auto fit = free_.lower_bound({size, 0});
    if (fit == free_.end()) {
      // Nothing that is free is of use. Giving it back before growing bounds memory when sizes keep
      // changing, and costs a steady workload nothing, since that stops growing.
      trim(kHugePage);
      if (!grow(size)) {
        return nullptr;
      }
      fit = free_.lower_bound({size, 0});
    }
    const auto [available, address] = *fit;
    Block& block = blocks_.at(address);
    if (available > size) {
      add_free_block(address + size, available - size, block.segment);
    }
    free_.erase(fit);
    block.size = size;
    block.is_free = false;
    used_bytes_ += size;
    ++used_blocks_;
    return reinterpret_cast<void*>(address);
  }

  void release(void* pointer, Time now) {
    auto block = blocks_.find(reinterpret_cast<Address>(pointer));
    used_bytes_ -= block->second.size;
    --used_blocks_;
    const Address end = block->first + block->second.size;
    for (Address page = round_down(block->first, kHugePage); page < end; page += kHugePage) {
      last_used_[page] = now;
    }
    const Address segment = block->second.segment;
    const auto can_merge = [&](auto other) { return other->second.is_free && other->second.segment == segment; };

    if (const auto next = std::next(block); next != blocks_.end() && can_merge(next)) {
      free_.erase({next->second.size, next->first});
      block->second.size += next->second.size;
      blocks_.erase(next);
    }
    if (block != blocks_.begin() && can_merge(std::prev(block))) {
      const auto previous = std::prev(block);
      free_.erase({previous->second.size, previous->first});
      previous->second.size += block->second.size;
      blocks_.erase(std::exchange(block, previous));
    }
    block->second.is_free = true;
    free_.emplace(block->second.size, block->first);
  }

  // Unmaps the empty segments, and in the others discards every whole free page of the given size.
  void trim(size_t page = sysconf(_SC_PAGESIZE)) {
    for (auto entry = free_.begin(); entry != free_.end();) {
      const auto [size, address] = *entry++;
      if (!unmap_if_whole_segment(address, size)) {
        discard(round_up(address, page), round_down(address + size, page));
      }
    }
  }

  // Like `trim`, but spares the huge pages that have been in use since `time`.
  void trim_unused_since(Time time) {
    const auto is_idle = [time](const auto& page) { return page.second < time; };
    for (auto entry = free_.lower_bound({kHugePage, 0}); entry != free_.end();) {
      const auto [size, address] = *entry++;
      const Address end = address + size;
      const auto first = last_used_.lower_bound(round_down(address, kHugePage));
      if (std::all_of(first, last_used_.lower_bound(end), is_idle) && unmap_if_whole_segment(address, size)) {
        continue;
      }
      for (auto next = last_used_.lower_bound(address); next != last_used_.end() && next->first + kHugePage <= end;) {
        if (const auto page = *next++; is_idle(page)) {
          discard(page.first, page.first + kHugePage);
        }
      }
    }
  }

  bool holds(const void* pointer) const {
    return blocks_.contains(reinterpret_cast<Address>(pointer));
  }

  size_t used_blocks() const {
    return used_blocks_;
  }

  // Roughly how much has been used and freed, and not given back since.
  size_t warm_bytes() const {
    return last_used_.size() * kHugePage;
  }

  size_t used_bytes() const {
    return used_bytes_;
  }

  size_t mapped_bytes() const {
    return mapped_bytes_;
  }

 private:
  static constexpr size_t kCacheLine = 64;
  static constexpr size_t kHugePage = 2 << 20;
  static constexpr size_t kSegmentsPerLimit = 128;
  // Addresses that agree modulo 4096 compete for one L1 set, and a load waits on a store that only looks
  // like it. Tensor sizes are often multiples of 4096, so neighbours are staggered by an odd number of
  // cache lines, which visits every set. Small blocks are not worth the padding.
  static constexpr size_t kAliasPeriod = 4096;
  static constexpr size_t kStagger = 17 * kCacheLine;
  static constexpr size_t kMinStaggeredBytes = 32 << 10;

  struct Block {
    size_t size;
    Address segment;
    bool is_free;
  };

  struct Segment {
    size_t length;    // Of the mapping.
    size_t capacity;  // Of the part that blocks cover.
  };

  static size_t round_up(size_t value, size_t multiple) {
    return (value + multiple - 1) / multiple * multiple;
  }

  static size_t round_down(size_t value, size_t multiple) {
    return value / multiple * multiple;
  }

  static size_t block_size(size_t bytes) {
    return bytes < kMinStaggeredBytes ? round_up(bytes, kCacheLine)
                                      : round_up(bytes - kStagger, kAliasPeriod) + kStagger;
  }

  void add_free_block(Address address, size_t size, Address segment) {
    blocks_.emplace(address, Block{size, segment, /*is_free=*/true});
    free_.emplace(size, address);
  }

  void discard(Address begin, Address end) {
    if (begin < end) {
      madvise(reinterpret_cast<void*>(begin), end - begin, MADV_DONTNEED);
      forget(begin, end);
    }
  }

  void forget(Address begin, Address end) {
    last_used_.erase(last_used_.lower_bound(round_down(begin, kHugePage)), last_used_.lower_bound(end));
  }

  bool unmap_if_whole_segment(Address address, size_t size) {
    const Address base = blocks_.at(address).segment;
    const Segment segment = segments_.at(base);
    if (size != segment.capacity) {
      return false;
    }
    munmap(reinterpret_cast<void*>(base), segment.length);
    forget(base, base + segment.length);
    mapped_bytes_ -= segment.length;
    segments_.erase(base);
    blocks_.erase(address);
    free_.erase({size, address});
    return true;
  }

  // Address space is free, unless `ulimit -v` or `ulimit -d` counts it.
  size_t affordable_segment_bytes() const {
    size_t bytes = segment_bytes_;
    for (const auto resource : {RLIMIT_AS, RLIMIT_DATA}) {
      if (rlimit limit; getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
        bytes = std::min<size_t>(bytes, round_up(limit.rlim_cur / kSegmentsPerLimit, kHugePage));
      }
    }
    return bytes;
  }

  bool grow(size_t size) {
    const size_t needed = round_up(size + kAliasPeriod, kHugePage), wanted = affordable_segment_bytes();
    // A whole segment may be refused where the block alone is not.
    return (needed < wanted && map_segment(wanted)) || map_segment(needed);
  }

  bool map_segment(size_t length) {
    void* base = mmap(nullptr, length, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (base == MAP_FAILED) {
      return false;
    }
#ifdef MADV_HUGEPAGE
    madvise(base, length, MADV_HUGEPAGE);
#endif
    const Address segment = reinterpret_cast<Address>(base);
    const size_t offset = segments_.size() * kStagger % kAliasPeriod;
    segments_.emplace(segment, Segment{length, length - offset});
    add_free_block(segment + offset, length - offset, segment);
    mapped_bytes_ += length;
    return true;
  }

  const size_t segment_bytes_;
  std::map<Address, Segment> segments_;
  std::map<Address, Block> blocks_;            // In address order, so neighbours are adjacent.
  std::set<std::pair<size_t, Address>> free_;  // By size, so the first that fits is the best.
  std::map<Address, Time> last_used_;          // By huge page.
  size_t used_blocks_ = 0;
  size_t used_bytes_ = 0;
  size_t mapped_bytes_ = 0;
};

}  // namespace agspeed
