// PyTorch's device and pinned caching allocators, called from C++ with no tensor in between.
// load_pytorch.py starts PyTorch and then calls `run`.

#include <ATen/core/CachingHostAllocator.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include "rows.h"

namespace {

namespace caching = c10::cuda::CUDACachingAllocator;

struct PyTorch {
  struct Device {
    explicit Device(Start) { caching::emptyCache(); }

    Block allocate(cudaStream_t stream, size_t size) {
      return {caching::raw_alloc_with_stream(size, stream), size};
    }

    void free(cudaStream_t, Block block) { caching::raw_delete(block.address); }
  };

  struct Pinned {
    explicit Pinned(Start) {}

    Block allocate(cudaStream_t, size_t size) {
      auto data = allocator->allocate(size);
      void* const address = data.get();
      return {address, size, data.release_context()};
    }

    void free(cudaStream_t, Block block) { deleter(block.context); }

    at::HostAllocator* allocator = at::getHostAllocator(at::kCUDA);
    c10::DeleterFnPtr deleter = allocator->allocate(1).get_deleter();
  };
};

// PyTorch returns a block to the stream that allocated it, and must be told of any other.
void free_abroad(PyTorch::Device&, cudaStream_t stream, Block block) {
  c10::DataPtr const owner(block.address, block.address, caching::get()->raw_deleter(),
                           c10::Device(c10::kCUDA, 0));
  caching::recordStream(owner, c10::cuda::getStreamFromExternal(stream, 0));
}

}  // namespace

// What `copy_(non_blocking=True)` does.
template <>
class Staging<PyTorch::Pinned> {
 public:
  Staging(PyTorch::Pinned& pinned, cudaStream_t stream)
      : pinned_(pinned), stream_(c10::cuda::getStreamFromExternal(stream, 0)) {}

  Block allocate(size_t size) { return pinned_.allocate(nullptr, size); }

  void free_after_copy(Block block) {
    if (!pinned_.allocator->record_event(block.address, block.context, stream_)) {
      throw std::runtime_error("PyTorch did not record the copy");
    }
    pinned_.free(nullptr, block);
  }

 private:
  PyTorch::Pinned& pinned_;
  c10::Stream stream_;
};

extern "C" void run(int count, char const** arguments) {
  run_rows<PyTorch>({arguments, arguments + count});
}
