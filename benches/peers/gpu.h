// The streams, and the work that is queued on them between an allocate and its free.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>
#include <vector>

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

inline void check(CUresult status) {
  if (status != CUDA_SUCCESS) throw std::runtime_error("driver error " + std::to_string(status));
}

// The driver is loaded at run time, so that this builds on a machine with none.
template <class Function>
Function* driver_function(char const* name) {
  void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  void* const function = driver ? dlsym(driver, name) : nullptr;
  if (!function) throw std::runtime_error(std::string("no CUDA driver with ") + name);
  return reinterpret_cast<Function*>(function);
}

// Work goes straight to the driver, as it does on the Rust side, so the runtime's own overhead is
// not charged to a peer.
class Gpu {
 public:
  explicit Gpu(std::string const& ptx_path) {
    bind();
    CUmodule module;
    check(driver_function<decltype(cuModuleLoad)>("cuModuleLoad")(&module, ptx_path.c_str()));
    auto* const get_function =
        driver_function<decltype(cuModuleGetFunction)>("cuModuleGetFunction");
    check(get_function(&touch_, module, "touch"));
  }

  static void bind() { check(cudaSetDevice(0)); }

  static size_t bytes_in_use() {
    size_t free, total;
    check(cudaMemGetInfo(&free, &total));
    return total - free;
  }

  // At least `count` streams. They last as long as the process, since some peers hold on to them.
  std::vector<cudaStream_t> const& streams(size_t count) {
    while (streams_.size() < count) {
      cudaStream_t stream;
      check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
      streams_.push_back(stream);
    }
    return streams_;
  }

  void touch(cudaStream_t stream, void* device) const {
    void* arguments[] = {&device};
    check(launch_(touch_, 1, 1, 1, 1, 1, 1, 0, stream, arguments, nullptr));
  }

  void upload(cudaStream_t stream, void* device, void const* host, size_t size) const {
    check(copy_(CUdeviceptr(device), host, size, stream));
  }

 private:
  decltype(cuLaunchKernel)* launch_ = driver_function<decltype(cuLaunchKernel)>("cuLaunchKernel");
  decltype(cuMemcpyHtoDAsync)* copy_ =
      driver_function<decltype(cuMemcpyHtoDAsync)>("cuMemcpyHtoDAsync_v2");
  CUfunction touch_;
  std::vector<cudaStream_t> streams_;
};
