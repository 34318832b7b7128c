// The synthetic workloads, as ../README.md defines them. ../allocators/workloads.rs is its twin.
#pragma once

#include <memory>

#include "allocator.h"
#include "sequence.h"
#include "timing.h"

struct Setup {
  Gpu& gpu;
  size_t threads;
  int64_t round_ns;
};

enum class Streams { OnePerThread, Shared, PerThreadDefault };

// Each step frees the block in one slot and allocates another in its place.
template <class Allocator>
Measurement replace(Allocator& allocator, Setup setup, Shape shape, Streams sharing) {
  auto const sequences = draw(shape, setup.threads);
  auto const& streams = setup.gpu.streams(setup.threads);
  auto const work = [&](Team& team, size_t thread) {
    Gpu::bind();
    auto const& steps = sequences[thread];
    cudaStream_t const stream = sharing == Streams::PerThreadDefault ? cudaStreamPerThread
                                : sharing == Streams::Shared         ? streams[0]
                                                                     : streams[thread];
    std::vector<Block> held;
    auto const replace_one = [&](Step step) {
      allocator.free(stream, held[step.slot]);
      held[step.slot] = allocator.allocate(stream, step.size);
    };
    {
      // Every step runs once, however long that takes, so that a pool has done its growing.
      std::lock_guard const alone(team.turn);
      for (size_t slot = 0; slot < shape.slots; slot++) {
        held.push_back(allocator.allocate(stream, steps[slot].size));
      }
      for (auto step : steps) replace_one(step);
    }
    auto timings = time_passes(team, setup.round_ns, [&](Bound bound, auto& probe) {
      return repeat(steps, bound, [&](Step step) { probe([&] { replace_one(step); }); });
    });
    for (auto block : held) allocator.free(stream, block);
    return timings;
  };
  return merge(on_threads(setup.threads, work), checksum(sequences));
}

// Carries blocks to the freeing thread in batches, so that its own cost is next to nothing.
class alignas(128) Mailbox {
 public:
  static constexpr size_t BATCH = 64;

  // Takes the contents of `batch`. An empty one ends the pass.
  void send(Team const& team, std::vector<Block>& batch) { exchange(team, batch, false); }
  void receive(Team const& team, std::vector<Block>& empty) { exchange(team, empty, true); }

 private:
  void exchange(Team const& team, std::vector<Block>& batch, bool when_full) {
    team.wait_until([&] { return full_.load(std::memory_order_acquire) == when_full; });
    batch_.swap(batch);
    full_.store(!when_full, std::memory_order_release);
  }

  std::atomic<bool> full_{false};
  std::vector<Block> batch_;
};

// Even threads allocate, and the odd thread after each frees, on the allocating stream.
template <class Allocator>
Measurement handoff(Allocator& allocator, Setup setup) {
  size_t const couples = setup.threads / 2;
  auto const sequences = draw(CHURN, couples);
  auto const& streams = setup.gpu.streams(couples);
  std::vector<Mailbox> mailboxes(couples);
  auto const work = [&](Team& team, size_t thread) {
    Gpu::bind();
    cudaStream_t const stream = streams[thread / 2];
    Mailbox& mailbox = mailboxes[thread / 2];
    std::vector<Block> batch;
    auto const produce = [&](Bound bound, auto& probe) {
      size_t const done = repeat(sequences[thread / 2], bound, [&](Step step) {
        probe([&] { batch.push_back(allocator.allocate(stream, step.size)); });
        if (batch.size() == Mailbox::BATCH) mailbox.send(team, batch);
      });
      if (!batch.empty()) mailbox.send(team, batch);
      mailbox.send(team, batch);
      return done;
    };
    auto const consume = [&](Bound, auto& probe) {
      for (size_t done = 0;; batch.clear()) {
        mailbox.receive(team, batch);
        if (batch.empty()) return done;
        for (auto block : batch) probe([&] { allocator.free(stream, block); });
        done += batch.size();
      }
    };
    return thread % 2 == 0 ? time_passes(team, setup.round_ns, produce)
                           : time_passes(team, setup.round_ns, consume);
  };
  auto threads = on_threads(setup.threads, work);
  std::vector<Timings> per_block;
  for (size_t thread = 0; thread < threads.size(); thread += 2) {
    auto& freeing = threads[thread + 1];
    for (size_t i = 0; i < freeing.samples.size(); i++) {
      freeing.samples[i] += threads[thread].samples[i];
    }
    per_block.push_back(std::move(freeing));
  }
  return merge(per_block, checksum(sequences));
}

// Times `operation`, which queues work on `stream`. A pass lasts until that work is done.
template <class Operation>
Timings time_queued(Team& team, Setup setup, std::vector<Step> const& steps, cudaStream_t stream,
                    Operation operation) {
  return time_passes(team, setup.round_ns, [&](Bound bound, auto& probe) {
    size_t const done = repeat(steps, bound, [&](Step step) { probe([&] { operation(step); }); });
    check(cudaStreamSynchronize(stream));
    return done;
  });
}

// Allocate, launch a kernel that writes the block, free.
template <class Device>
Measurement kernel(Device& device, Setup setup) {
  auto const sequences = draw(PAIR, setup.threads);
  auto const& streams = setup.gpu.streams(setup.threads);
  auto const work = [&](Team& team, size_t thread) {
    Gpu::bind();
    cudaStream_t const stream = streams[thread];
    return time_queued(team, setup, sequences[thread], stream, [&](Step step) {
      Block const block = device.allocate(stream, step.size);
      setup.gpu.touch(stream, block.address);
      device.free(stream, block);
    });
  };
  return merge(on_threads(setup.threads, work), checksum(sequences));
}

// Allocate, write a byte on the CPU, queue a copy to the device, free.
template <class Pinned>
Measurement upload(Pinned& pinned, Setup setup) {
  auto const sequences = draw(PAIR, setup.threads);
  auto const& streams = setup.gpu.streams(setup.threads);
  void* targets;
  check(cudaMalloc(&targets, setup.threads * PAIR.largest));
  std::unique_ptr<void, decltype(&cudaFree)> const owner(targets, cudaFree);
  auto const work = [&](Team& team, size_t thread) {
    Gpu::bind();
    cudaStream_t const stream = streams[thread];
    void* const target = static_cast<char*>(targets) + thread * PAIR.largest;
    Staging<Pinned> staging(pinned, stream);
    return time_queued(team, setup, sequences[thread], stream, [&](Step step) {
      Block const block = staging.allocate(step.size);
      *static_cast<char*>(block.address) = 1;
      setup.gpu.upload(stream, target, block.address, step.size);
      staging.free_after_copy(block);
    });
  };
  return merge(on_threads(setup.threads, work), checksum(sequences));
}
