// The names that the adapter takes from PyTorch, and how the C library's failures reach PyTorch.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/headeronly/version.h>

#include <atomic>
#include <cstdio>
#include <mutex>

#include "../internal.h"

#define TORCH_SINCE(major, minor) \
    (TORCH_VERSION_MAJOR * 100 + TORCH_VERSION_MINOR >= (major) * 100 + (minor))

namespace stratapool {

using namespace c10::cuda::CUDACachingAllocator;
using c10::DataPtr;
using c10::DeviceIndex;
using c10::MempoolId_t;
using c10::CachingAllocator::Stat;

// A stack trace.
using Context = std::shared_ptr<c10::GatheredContext>;

constexpr MempoolId_t NO_POOL{0, 0};

// A forked child's blocks are its parent's, and a lock may be held there for ever.
inline bool is_forked = false;

// The size by which PyTorch counts a block.
inline size_t rounded(size_t size) { return (size + 511) / 512 * 512; }

inline void check(stratapool_status status) {
    // Libraries that retry with a smaller batch look for these first words.
    TORCH_CHECK_WITH(OutOfMemoryError, status != STRATAPOOL_STATUS_OUT_OF_MEMORY,
                     "CUDA out of memory. stratapool: ", stratapool_last_error());
    TORCH_CHECK(status == STRATAPOOL_STATUS_OK, "stratapool: ", stratapool_last_error());
}

// For destructors. A lost context fails every free, so only the first failure is printed.
inline void check_free(stratapool_status status) noexcept {
    static std::atomic_flag has_warned = ATOMIC_FLAG_INIT;
    if (status != STRATAPOOL_STATUS_OK && status != STRATAPOOL_STATUS_EXITING &&
        !has_warned.test_and_set()) {
        std::fprintf(stderr, "stratapool: a tensor's memory will not be reused: %s\n",
                     stratapool_last_error());
    }
}

inline stratapool_statistics statistics(int device) {
    stratapool_statistics figures;
    check(stratapool_stats(device, &figures));
    return figures;
}

inline void move_to(Stat &stat, size_t value) {
    const int64_t change = int64_t(value) - stat.current;
    change > 0 ? stat.increase(change) : stat.decrease(-change);
}

// The sum of two peaks is an upper bound, and exact while one allocator holds nothing.
inline void add(Stat &sum, const Stat &part) {
    sum.current += part.current;
    sum.peak += part.peak;
    sum.allocated += part.allocated;
    sum.freed += part.freed;
}

}  // namespace stratapool
