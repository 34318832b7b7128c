// 8 GiB from the driver, and back. ../allocators/cold.rs is its twin.
#pragma once

#include <optional>

#include "allocator.h"
#include "timing.h"

// A peer gives its memory back as it is destroyed, or else as the next one is made.
template <class Device>
Measurement cold(Gpu& gpu, bool times_the_trim) {
  constexpr size_t BLOCKS = 32, BLOCK = 256 << 20;
  cudaStream_t const stream = gpu.streams(1)[0];
  Sampler grow(ROUNDS), trim(ROUNDS);
  std::optional<Device> device(Start::Empty);
  for (size_t round = 0; round < ROUNDS; round++) {
    std::vector<Block> held;
    grow([&] {
      while (held.size() < BLOCKS) held.push_back(device->allocate(stream, BLOCK));
    });
    for (auto block : held) device->free(stream, block);
    check(cudaStreamSynchronize(stream));
    trim([&] { device.emplace(Start::Empty); });
  }
  Timings timings{{}, times_the_trim ? trim.ns : grow.ns};
  for (auto ns : timings.samples) timings.rounds.push_back({ns, 1});
  return merge({timings}, 0);
}
