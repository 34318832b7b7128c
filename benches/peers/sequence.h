// The sizes and slots that a thread draws. ../allocators/sequence.rs is its twin: every result
// carries a checksum of its steps, and compare.py refuses results whose checksums differ.
#pragma once

#include <cmath>
#include <cstdint>
#include <vector>

struct Step {
  uint32_t slot;
  uint32_t size;
};

// Sizes are log-uniform from `smallest` to `largest`, and slots uniform below `slots`.
struct Shape {
  uint32_t smallest;
  uint32_t largest;
  uint32_t slots;
};

constexpr Shape PAIR{4096, 4096, 1};
constexpr Shape CHURN{256, 1 << 20, 1000};
constexpr Shape WIDE{256, 16 << 20, 48};

// The high half of Knuth's 64-bit linear congruential generator.
inline uint32_t next_random(uint64_t& state) {
  state = state * 6364136223846793005u + 1442695040888963407u;
  return state >> 32;
}

// One sequence for each of `threads` threads.
inline std::vector<std::vector<Step>> draw(Shape shape, size_t threads) {
  std::vector<std::vector<Step>> sequences(threads, std::vector<Step>(threads == 1 ? 40000 : 8000));
  double const spread = double(shape.largest) / shape.smallest;
  uint64_t state = 1;
  for (auto& steps : sequences) {
    for (auto& step : steps) {
      step.size = uint32_t(shape.smallest * std::pow(spread, next_random(state) / 4294967296.0));
      step.slot = next_random(state) % shape.slots;
    }
  }
  return sequences;
}

inline uint32_t mix(uint32_t checksum, uint64_t value) {
  return (checksum ^ uint32_t(value)) * 16777619u + 1;
}

inline uint32_t checksum(std::vector<std::vector<Step>> const& sequences) {
  uint32_t sum = 0;
  for (auto const& steps : sequences) {
    for (auto step : steps) sum = mix(mix(sum, step.slot), step.size);
  }
  return sum;
}
