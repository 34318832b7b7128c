// What the workloads ask of a peer.
//
// A peer is a struct with two member types, `Device` and `Pinned`. Each is built from a `Start` and
// has `Block allocate(cudaStream_t, size_t)` and `void free(cudaStream_t, Block)`. Failures throw.
#pragma once

#include <deque>
#include <utility>
#include <vector>

#include "gpu.h"

struct Block {
  void* address = nullptr;
  size_t size = 0;
  // Whatever else the peer needs to free it.
  void* context = nullptr;
};

// Synthetic rows let a pool take its memory up front. On a trace it grows as it would in a program.
enum class Start { Sized, Empty };

// Frees a device block on a stream other than the one it was allocated on. A stream-ordered
// allocator needs nothing more; a peer that does overloads this.
template <class Device>
void free_abroad(Device& device, cudaStream_t stream, Block block) {
  device.free(stream, block);
}

// One thread's source of pinned blocks that the CPU may write at once.
//
// A stream-ordered pool hands a freed block straight back, while a queued copy still reads it. So
// the block is held behind an event and freed when that has passed, which is cheaper than waiting
// for the stream. A peer that tracks copies itself specialises this.
template <class Pinned>
class Staging {
 public:
  Staging(Pinned& pinned, cudaStream_t stream) : pinned_(pinned), stream_(stream) {}
  Staging(Staging const&) = delete;

  ~Staging() {
    cudaStreamSynchronize(stream_);
    while (!in_flight_.empty()) free_oldest();
    for (auto event : spare_) cudaEventDestroy(event);
  }

  Block allocate(size_t size) {
    while (!in_flight_.empty() && cudaEventQuery(in_flight_.front().first) == cudaSuccess) {
      free_oldest();
    }
    return pinned_.allocate(stream_, size);
  }

  void free_after_copy(Block block) {
    if (spare_.empty()) {
      check(cudaEventCreateWithFlags(&spare_.emplace_back(), cudaEventDisableTiming));
    }
    check(cudaEventRecord(spare_.back(), stream_));
    in_flight_.emplace_back(spare_.back(), block);
    spare_.pop_back();
  }

 private:
  void free_oldest() {
    auto const [event, block] = in_flight_.front();
    in_flight_.pop_front();
    spare_.push_back(event);
    pinned_.free(stream_, block);
  }

  Pinned& pinned_;
  cudaStream_t stream_;
  std::deque<std::pair<cudaEvent_t, Block>> in_flight_;
  std::vector<cudaEvent_t> spare_;
};
