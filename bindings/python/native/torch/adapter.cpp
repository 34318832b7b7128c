// Puts the pool in the place of PyTorch's caching allocators. Their interfaces change with each
// version of PyTorch, so this is built for just one. It is one unit, since PyTorch's headers are
// slow to compile.

#include <pthread.h>

#include "allocator.h"
#include "pinned.h"

// Returns false, and changes nothing, unless PyTorch's caching allocator is in use.
extern "C" [[gnu::visibility("default")]] bool stratapool_torch_install(bool keeps_segments) {
    using namespace stratapool;
    CUDAAllocator &native = *allocator.load();
    if (native.name() != "native") return false;
    // PyTorch may have enabled peer access for older tensors, and does not ask twice. A device that
    // fails here says why at its first request.
    const DeviceIndex devices = native.initialized() ? c10::cuda::device_count() : 0;
    for (DeviceIndex device = 0; devices > 1 && device < devices; device++) {
        if (native.getDeviceStats(device).reserved_bytes[0].allocated > 0) {
            stratapool_framework_open(device);
        }
    }
    pthread_atfork(nullptr, nullptr, [] { is_forked = Allocator::instance->initialized(); });
    Allocator::instance = new Allocator(native, keeps_segments);
    PinnedAllocator::instance = new PinnedAllocator(*at::getHostAllocator(c10::kCUDA));
    allocator.store(Allocator::instance);
    // A lower priority than that of PyTorch's own, which differs between versions, is ignored.
    c10::SetAllocator(c10::kCUDA, Allocator::instance, UINT8_MAX);
    at::setHostAllocator(c10::kCUDA, PinnedAllocator::instance, UINT8_MAX);
    return true;
}
