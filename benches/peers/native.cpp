// The peers that need no Python: the driver's own pools and RMM's.

#include <rmm/mr/arena_memory_resource.hpp>
#include <rmm/mr/binning_memory_resource.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pinned_host_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

#include "rows.h"

namespace {

constexpr size_t GIB = size_t{1} << 30;

// A stream-ordered pool of the driver's, told to keep what is freed. By default it keeps nothing.
template <cudaMemLocationType LOCATION>
class DriverPool {
 public:
  explicit DriverPool(Start) {
    cudaMemPoolProps properties{};
    properties.allocType = cudaMemAllocationTypePinned;
    properties.location = {LOCATION, 0};
    check(cudaMemPoolCreate(&pool_, &properties));
    uint64_t everything = UINT64_MAX;
    check(cudaMemPoolSetAttribute(pool_, cudaMemPoolAttrReleaseThreshold, &everything));
    if (LOCATION != cudaMemLocationTypeDevice) {
      cudaMemAccessDesc const device{{cudaMemLocationTypeDevice, 0},
                                     cudaMemAccessFlagsProtReadWrite};
      check(cudaMemPoolSetAccess(pool_, &device, 1));
    }
  }
  DriverPool(DriverPool const&) = delete;

  ~DriverPool() {
    cudaDeviceSynchronize();
    cudaMemPoolDestroy(pool_);
  }

  Block allocate(cudaStream_t stream, size_t size) {
    void* address;
    check(cudaMallocFromPoolAsync(&address, size, pool_, stream));
    return {address, size};
  }

  void free(cudaStream_t stream, Block block) { check(cudaFreeAsync(block.address, stream)); }

 private:
  cudaMemPool_t pool_;
};

struct Driver {
  using Device = DriverPool<cudaMemLocationTypeDevice>;
  using Pinned = DriverPool<cudaMemLocationTypeHostNuma>;
};

template <auto make>
class RmmResource {
 public:
  explicit RmmResource(Start start) : resource_(make(start)) {}

  Block allocate(cudaStream_t stream, size_t size) {
    return {resource_.allocate(cuda::stream_ref{stream}, size, 256), size};
  }

  void free(cudaStream_t stream, Block block) {
    resource_.deallocate(cuda::stream_ref{stream}, block.address, block.size, 256);
  }

 private:
  decltype(make(Start::Empty)) resource_;
};

auto pool(Start start) {
  size_t const size = start == Start::Sized ? 8 * GIB : 0;
  return rmm::mr::pool_memory_resource(rmm::mr::cuda_memory_resource{}, size);
}

// An arena cannot grow, so on a trace it takes its default, half of the free memory.
auto arena(Start start) {
  auto const size = start == Start::Sized ? std::optional(8 * GIB) : std::nullopt;
  return rmm::mr::arena_memory_resource(rmm::mr::cuda_memory_resource{}, size);
}

// A bin for each power of two from 256 B to 1 MiB, over a pool.
auto binning(Start start) { return rmm::mr::binning_memory_resource(pool(start), 8, 20); }

auto pinned_pool(Start start) {
  size_t const size = start == Start::Sized ? 2 * GIB : 0;
  return rmm::mr::pool_memory_resource(rmm::mr::pinned_host_memory_resource{}, size);
}

template <auto make_device>
struct Rmm {
  using Device = RmmResource<make_device>;
  using Pinned = RmmResource<pinned_pool>;
};

// Our own C library, which is loaded from beside this program.
template <class Function>
Function* c_function(char const* name) {
  void* const library = dlopen("libstratapool_c.so", RTLD_NOW);
  if (!library) throw std::runtime_error(dlerror());
  return reinterpret_cast<Function*>(dlsym(library, name));
}

template <bool PINNED>
class CLibrary {
 public:
  explicit CLibrary(Start) { c_function<int(size_t*)>("stratapool_trim")(nullptr); }

  Block allocate(cudaStream_t stream, size_t size) {
    void* address;
    ok(PINNED ? alloc_pinned_(&address, size, 0) : alloc_device_(&address, size, 0, stream));
    return {address, size};
  }

  void free(cudaStream_t stream, Block block) {
    ok(PINNED ? free_host_(block.address) : free_device_(block.address, stream));
  }

 private:
  static void ok(int status) {
    if (status != 0) throw std::runtime_error(c_function<char const*()>("stratapool_last_error")());
  }

  template <class Function>
  using Pointer = Function* const;
  Pointer<int(void**, size_t, int, cudaStream_t)> alloc_device_ =
      c_function<int(void**, size_t, int, cudaStream_t)>("stratapool_alloc_device");
  Pointer<int(void**, size_t, int)> alloc_pinned_ =
      c_function<int(void**, size_t, int)>("stratapool_alloc_pinned");
  Pointer<int(void*, cudaStream_t)> free_device_ =
      c_function<int(void*, cudaStream_t)>("stratapool_free_device");
  Pointer<int(void*)> free_host_ = c_function<int(void*)>("stratapool_free_host");
};

struct StratapoolC {
  using Device = CLibrary<false>;
  using Pinned = CLibrary<true>;
};

// No allocator: every request gets the same block. It shows what the launch or the copy costs
// alone.
template <cudaError_t (*reserve)(void**, size_t), cudaError_t (*release)(void*)>
class FixedBlock {
 public:
  explicit FixedBlock(Start) { check(reserve(&address_, PAIR.largest)); }
  FixedBlock(FixedBlock const&) = delete;
  ~FixedBlock() { release(address_); }

  Block allocate(cudaStream_t, size_t size) {
    if (size > PAIR.largest) throw std::runtime_error("larger than the fixed block");
    return {address_, size};
  }

  void free(cudaStream_t, Block) {}

 private:
  void* address_;
};

struct UseAlone {
  using Device = FixedBlock<cudaMalloc, cudaFree>;
  using Pinned = FixedBlock<cudaMallocHost, cudaFreeHost>;
};

}  // namespace

template <>
class Staging<UseAlone::Pinned> {
 public:
  Staging(UseAlone::Pinned& pinned, cudaStream_t) : pinned_(pinned) {}
  Block allocate(size_t size) { return pinned_.allocate(nullptr, size); }
  void free_after_copy(Block) {}

 private:
  UseAlone::Pinned& pinned_;
};

int main(int argc, char** argv) {
  std::vector<std::string> const arguments(argv + 1, argv + argc);
  std::string const peer = arguments.size() > 3 ? arguments[0] : "";
  if (peer == "driver") run_rows<Driver>(arguments);
  if (peer == "rmm-pool") run_rows<Rmm<pool>>(arguments);
  if (peer == "rmm-arena") run_rows<Rmm<arena>>(arguments);
  if (peer == "rmm-binning") run_rows<Rmm<binning>>(arguments);
  if (peer == "use-alone") run_rows<UseAlone>(arguments);
  if (peer == "stratapool-c") run_rows<StratapoolC>(arguments);
  std::fputs("usage: native PEER INPUTS ROUND_MS ROW...\n", stderr);
  return 2;
}
