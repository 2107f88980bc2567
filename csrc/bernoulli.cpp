// The mask that `Tensor.bernoulli_(p)` draws on a CPU, from the same generator, with vector instructions.
//
// ATen takes two 32-bit words of the Mersenne Twister for each element, in memory order. The element is true if the
// low 53 bits of `first << 32 | second`, over 2^53, are below p. Other builds of torch draw from MKL, so each kind of
// mask is compared with ATen's before its first use, and is left to ATen if it differs.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_permuted.h>
#include <torch/library.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>

#include "generator.h"

#if defined(__x86_64__)
#define AG_FOR_EACH_INSTRUCTION_SET __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define AG_FOR_EACH_INSTRUCTION_SET
#endif

namespace agspeed {
namespace {

constexpr int kWords = at::MERSENNE_STATE_N, kReach = at::MERSENNE_STATE_M;
constexpr int kLanes = 16;  // Every loop's length is a multiple of this, so none has a scalar tail.
constexpr int kMostElements = 320;  // One state gives 312.
constexpr uint32_t kDecisiveBits = (1 << 21) - 1;  // They are the first word's share of the 53.

inline uint32_t twisted(uint32_t word, uint32_t next, uint32_t distant) {
  return distant ^ (((word & at::UMASK) | (next & at::LMASK)) >> 1) ^ (-(next & 1) & at::MATRIX_A);
}

inline uint32_t tempered(uint32_t word) {
  word ^= word >> 11;
  word ^= (word << 7) & 0x9d2c5680;
  word ^= (word << 15) & 0xefc60000;
  return word ^ (word >> 18);
}

// `state` has room for kLanes more words. They mirror the first new ones, so that no vector wraps around.
AG_FOR_EACH_INSTRUCTION_SET void twist(uint32_t* state) {
  constexpr int kWrapped = (kWords - kReach + kLanes - 1) / kLanes * kLanes;
  for (int n = 0; n < kLanes; ++n) {
    state[kWords + n] = twisted(state[n], state[n + 1], state[n + kReach]);
  }
  for (int n = 0; n < kWrapped; ++n) {
    state[n] = twisted(state[n], state[n + 1], state[n + kReach]);
  }
  for (int n = kWrapped; n < kWords; ++n) {
    state[n] = twisted(state[n], state[n + 1], state[n + kReach - kWords]);
  }
}

// Decides kMostElements elements by their first words alone. Returns whether one of them needs its second.
AG_FOR_EACH_INSTRUCTION_SET bool decide(const uint32_t* words, uint32_t threshold, uint8_t* __restrict mask) {
  uint32_t margins[kMostElements], least = -1;
  for (int n = 0; n < kMostElements; ++n) {
    margins[n] = (tempered(words[2 * n]) & kDecisiveBits) - threshold;
    least = std::min(least, margins[n]);
  }
  for (int n = 0; n < kMostElements; ++n) {
    mask[n] = margins[n] >> 31;
  }
  return least == 0;
}

void draw(uint8_t* mask, int64_t count, double probability, at::mt19937_data_pod& engine) {
  const auto threshold = static_cast<uint64_t>(std::ceil(std::ldexp(probability, 53)));
  alignas(64) uint32_t state[kWords + 2 * kMostElements + kLanes] = {};
  std::ranges::copy(engine.state_, state);
  int next = kWords + 1 - engine.left_;
  const auto twist_if = [&](bool is_used_up) {
    if (is_used_up) {
      twist(state);
      next -= kWords;
    }
  };
  while (count) {
    twist_if(next >= kWords);
    const int elements = std::min<int64_t>(count, (kWords + 1 - next) / 2);
    uint8_t last[kMostElements];
    uint8_t* const decided = count < kMostElements ? last : mask;
    if (decide(state + next, threshold >> 32, decided)) {
      state[kWords] = twisted(state[0], state[1], state[kReach]);  // The last pair may end in the next state.
      for (int n = 0; n < elements; ++n) {
        const uint64_t first = tempered(state[next + 2 * n]) & kDecisiveBits;
        decided[n] = (first << 32 | tempered(state[next + 2 * n + 1])) < threshold;
      }
    }
    if (decided == last) {
      std::copy_n(last, elements, mask);
    }
    mask += elements, count -= elements, next += 2 * elements;
  }
  twist_if(next > kWords);
  std::copy_n(state, kWords, engine.state_.begin());
  engine.next_ = next, engine.left_ = kWords + 1 - next;
}

// `order` lists the dimensions from the outermost in memory to the innermost.
at::Tensor by_us(at::IntArrayRef size, at::IntArrayRef order, double probability, at::Generator generator) {
  const at::Tensor mask = at::empty_permuted(size, order, at::kBool);
  if (mask.numel()) {
    const std::scoped_lock lock(generator.mutex());
    auto* const source = generator.get<at::CPUGeneratorImpl>();
    at::mt19937 engine = source->engine();
    at::mt19937_data_pod data = engine.data();
    draw(static_cast<uint8_t*>(mask.mutable_data_ptr()), mask.numel(), probability, data);
    engine.set_data(data);
    source->set_engine(engine);
  }
  return mask;
}

at::Tensor by_aten(
    at::IntArrayRef size, at::IntArrayRef order, double probability, at::ScalarType dtype, at::Generator generator) {
  return at::empty_permuted(size, order, dtype).bernoulli_(probability, generator).to(at::kBool);
}

// The masks go from one element to more than ATen would give a single thread, and begin at odd and even words.
bool agrees_with_aten(at::ScalarType dtype, bool is_contiguous) {
  const at::Generator ours = at::detail::createCPUGenerator(1), theirs = at::detail::createCPUGenerator(1);
  const int64_t order[] = {!is_contiguous, is_contiguous};
  return std::ranges::all_of(std::array<int64_t, 4>{1, 3, 30, 200}, [&](int64_t side) {
    ours.get<at::CPUGeneratorImpl>()->random(), theirs.get<at::CPUGeneratorImpl>()->random();
    return by_us({side, side}, order, 0.7, ours).equal(by_aten({side, side}, order, 0.7, dtype, theirs)) &&
           ours.get_state().equal(theirs.get_state());
  });
}

bool is_checked(at::ScalarType dtype, bool is_contiguous) {
  thread_local std::map<std::pair<at::ScalarType, bool>, bool> verdicts;  // A fork could leave a shared lock held.
  const auto known = verdicts.find({dtype, is_contiguous});
  return known != verdicts.end() ? known->second
                                 : verdicts[{dtype, is_contiguous}] = agrees_with_aten(dtype, is_contiguous);
}

at::Tensor bernoulli_mask(
    at::IntArrayRef size, at::IntArrayRef order, double probability, at::ScalarType dtype, at::Device) {
  return is_checked(dtype, std::ranges::is_sorted(order))
             ? by_us(size, order, probability, current_generator())
             : by_aten(size, order, probability, dtype, current_generator());
}

}  // namespace

// `_ops/dropout.py` defines the op.
TORCH_LIBRARY_IMPL(agspeed_graph, CompositeExplicitAutograd, m) {
  m.impl("bernoulli_mask", TORCH_FN(bernoulli_mask));
}

TORCH_LIBRARY_FRAGMENT(agspeed, m) {
  m.def("generates_masks(ScalarType dtype, bool is_contiguous) -> bool", is_checked);
}

}  // namespace agspeed
