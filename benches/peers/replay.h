// Warm replay of a trace that `allocators --export` wrote. ../allocators/replay.rs is its twin.
#pragma once

#include <cstdlib>
#include <fstream>
#include <optional>
#include <string>

#include "workloads.h"

// One line of the file: `a|f d|p|h SLOT SIZE STREAM`, where `h` is pageable host memory. No two
// live blocks share a slot.
struct Event {
  char action;
  char residency;
  // A free on a stream other than the one that allocated.
  bool abroad;
  uint32_t slot;
  uint32_t stream;
  size_t size;
};

struct Trace {
  explicit Trace(std::string const& path) {
    std::ifstream file(path);
    for (Event e{}; file >> e.action >> e.residency >> e.slot >> e.size >> e.stream;) {
      if (e.action == 'a') {
        last_in_slot.resize(std::max<size_t>(last_in_slot.size(), e.slot + 1));
        last_in_slot[e.slot] = e;
        allocations++;
      }
      e.abroad = e.stream != last_in_slot.at(e.slot).stream;
      events.push_back(e);
      streams = std::max<size_t>(streams, e.stream + 1);
      checksum = mix(mix(mix(mix(checksum, e.residency), e.slot), e.size), e.stream);
    }
    if (!file.eof() || events.size() == allocations)
      throw std::runtime_error("cannot replay " + path);
  }

  bool uses(char residency) const {
    return std::any_of(events.begin(), events.end(),
                       [&](Event const& event) { return event.residency == residency; });
  }

  std::vector<Event> events;
  // The last allocation in each slot.
  std::vector<Event> last_in_slot;
  size_t allocations = 0;
  size_t streams = 0;
  uint32_t checksum = 0;
};

template <class Peer>
class Replayer {
 public:
  Replayer(Trace const& trace, Gpu& gpu)
      : trace_(trace), streams_(gpu.streams(trace.streams)), held_(trace.last_in_slot.size()) {
    if (trace.uses('d')) device_.emplace(Start::Empty);
    if (trace.uses('p')) pinned_.emplace(Start::Empty);
  }

  // Whole replays, until together they have taken `time_ns`.
  Round round(int64_t time_ns) {
    Untimed untimed;
    Round sum{0, 0};
    do {
      auto const [ns, operations] = pass(untimed);
      sum = {sum.ns + ns, sum.operations + operations};
    } while (sum.ns < time_ns);
    return sum;
  }

  // The blocks that the trace leaves live are freed off the clock.
  template <class Probe>
  Round pass(Probe& probe) {
    int64_t const start = now_ns();
    for (auto const& event : trace_.events) {
      probe([&] { event.action == 'a' ? allocate(event) : free(event); });
    }
    Round const round{now_ns() - start, trace_.allocations};
    for (auto const& event : trace_.last_in_slot) {
      if (event.action == 'a' && held_[event.slot].address) free(event);
    }
    check(cudaDeviceSynchronize());
    return round;
  }

 private:
  void allocate(Event const& event) {
    cudaStream_t const stream = streams_[event.stream];
    Block& block = held_[event.slot];
    if (event.residency == 'd') {
      block = device_->allocate(stream, event.size);
    } else if (event.residency == 'p') {
      block = pinned_->allocate(stream, event.size);
    } else {
      block = {std::malloc(event.size), event.size};
      if (!block.address) throw std::bad_alloc();
    }
  }

  void free(Event const& event) {
    cudaStream_t const stream = streams_[event.stream];
    Block const block = std::exchange(held_[event.slot], {});
    if (event.residency == 'd') {
      event.abroad ? free_abroad(*device_, stream, block) : device_->free(stream, block);
    } else if (event.residency == 'p') {
      pinned_->free(stream, block);
    } else {
      std::free(block.address);
    }
  }

  Trace const& trace_;
  std::vector<cudaStream_t> streams_;
  std::vector<Block> held_;
  std::optional<typename Peer::Device> device_;
  std::optional<typename Peer::Pinned> pinned_;
};

template <class Peer>
Measurement replay(Trace const& trace, Gpu& gpu, int64_t round_ns) {
  // An allocator that outlives its rows lets go of the last one's memory as it is made.
  { typename Peer::Device const emptied(Start::Empty); }
  size_t const before = Gpu::bytes_in_use();
  Replayer<Peer> replayer(trace, gpu);
  Untimed untimed;
  Round const first = replayer.pass(untimed);
  size_t const held = std::max(Gpu::bytes_in_use(), before) - before;
  replayer.round(2 * round_ns);
  Timings timings;
  while (timings.rounds.size() < ROUNDS) timings.rounds.push_back(replayer.round(round_ns));

  Sampler sampler(trace.events.size());
  replayer.pass(sampler);
  std::vector<int64_t> allocating(trace.last_in_slot.size());
  for (size_t i = 0; i < trace.events.size(); i++) {
    int64_t& allocated_in = allocating[trace.events[i].slot];
    if (trace.events[i].action == 'a') {
      allocated_in = sampler.ns[i];
    } else {
      timings.samples.push_back(allocated_in + sampler.ns[i]);
    }
  }
  Measurement measurement = merge({timings}, trace.checksum);
  measurement.first_ns = double(first.ns) / first.operations;
  measurement.held_bytes = held;
  return measurement;
}
