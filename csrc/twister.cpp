// Draws a Bernoulli mask from torch's Mersenne Twister, with vector instructions.
//
// ATen takes two 32-bit words for each element, in memory order. The element is true if the low 53 bits of
// `first << 32 | second`, over 2^53, are below p.

#include "twister.h"

#include <algorithm>
#include <cmath>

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

}  // namespace

void draw_bernoulli(uint8_t* mask, int64_t count, double probability, at::mt19937_data_pod& engine) {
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

}  // namespace agspeed
