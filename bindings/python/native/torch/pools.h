// Which private pool, if any, serves a request. PyTorch's own allocator is told of every pool too:
// it counts their users, and must know of captures for the sake of the blocks that it still has.
#pragma once

#include <algorithm>
#include <map>

#include "common.h"

namespace stratapool {

struct Pool {
    Pool(DeviceIndex device, MempoolId_t id) : device(device), id(id) {
        check(stratapool_private_new(&memory, device));
    }
    Pool(const Pool &) = delete;
    ~Pool() { stratapool_private_delete(memory); }

    const DeviceIndex device;
    const MempoolId_t id;
    stratapool_private *memory = nullptr;
    // Whether a graph or a MemPool has it, so that its free memory must stay.
    std::atomic<bool> is_in_use = false;
    // Whether PyTorch's own allocator serves it, as it does a MemPool with an allocator or an
    // option.
    std::atomic<bool> is_native = false;
    // MemPool's `use_on_oom`.
    std::atomic<bool> lends = false;
};

class Pools {
  public:
    using Filter = std::function<bool(cudaStream_t)>;

    explicit Pools(CUDAAllocator &native) : native_(native) {}

    // PyTorch's allocator has just counted one more user.
    std::shared_ptr<Pool> on_retained(DeviceIndex device, MempoolId_t id) {
        const std::lock_guard lock(mutex_);
        auto pool = find(device, id);
        if (!pool) {
            pool = pools_[{device, id}] = std::make_shared<Pool>(device, id);
            // It is older than this allocator.
            pool->is_native = id != NO_POOL && native_.getPoolUseCount(device, id) > 1;
        }
        pool->is_in_use = id != NO_POOL;
        return pool;
    }

    void begin(DeviceIndex device, MempoolId_t id, Filter filter) {
        const std::lock_guard lock(mutex_);
        native_.beginAllocateToPool(device, id, filter);
        routes_.push_back({on_retained(device, id), std::move(filter)});
        is_routing_ = true;
        stratapool_framework_capture_begins();
    }

    void end(DeviceIndex device, MempoolId_t id) {
        const std::lock_guard lock(mutex_);
        const auto route = std::find_if(routes_.begin(), routes_.end(), [&](const Route &it) {
            return it.pool->device == device && it.pool->id == id;
        });
        if (route != routes_.end()) {
            const auto pool = route->pool;
            routes_.erase(route);
            is_routing_ = !routes_.empty();
            stratapool_framework_capture_ended();
            check_free(stratapool_private_fence(pool->memory));
        }
        native_.endAllocateToPool(device, id);
    }

    void release(DeviceIndex device, MempoolId_t id) {
        const std::lock_guard lock(mutex_);
        const bool is_last = native_.getPoolUseCount(device, id) == 1;
        native_.releasePool(device, id);
        if (const auto pool = find(device, id); pool && is_last) pool->is_in_use = false;
    }

    // Whether a capture may be under way.
    bool is_routing() const { return is_routing_; }

    // The innermost pool that wants the stream's requests.
    std::shared_ptr<Pool> route(DeviceIndex device, cudaStream_t stream) {
        if (!is_routing_) return nullptr;
        const std::lock_guard lock(mutex_);
        for (auto it = routes_.rbegin(); it != routes_.rend(); ++it) {
            if (it->pool->device == device && it->filter(stream)) return it->pool;
        }
        return nullptr;
    }

    std::shared_ptr<Pool> find(DeviceIndex device, MempoolId_t id) {
        const std::lock_guard lock(mutex_);
        const auto found = pools_.find({device, id});
        return found == pools_.end() ? nullptr : found->second;
    }

    std::vector<std::shared_ptr<Pool>> all() {
        const std::lock_guard lock(mutex_);
        std::vector<std::shared_ptr<Pool>> all;
        for (const auto &[_, pool] : pools_) all.push_back(pool);
        return all;
    }

    // Passes each chunk that no block or graph needs to `free`, and forgets the pools that are then
    // empty. `only` picks one pool.
    void shrink(MempoolId_t only, const std::function<void(const Pool &, void *)> &free) {
        const std::lock_guard lock(mutex_);
        for (auto it = pools_.begin(); it != pools_.end();) {
            const auto &pool = it->second;
            // A capture may have used what was freed outside any private pool.
            const bool is_needed = pool->is_in_use || (pool->id == NO_POOL && is_routing_);
            if (is_needed || (only != NO_POOL && only != pool->id)) {
                ++it;
                continue;
            }
            // Each live block has a reference.
            const bool is_empty = pool.use_count() == 1;
            void *chunk = nullptr;
            while (check(stratapool_private_detach_chunk(pool->memory, &chunk)), chunk) {
                free(*pool, chunk);
            }
            it = is_empty ? pools_.erase(it) : std::next(it);
        }
    }

  private:
    struct Route {
        std::shared_ptr<Pool> pool;
        Filter filter;
    };

    CUDAAllocator &native_;
    // It is taken before the ledger's.
    std::recursive_mutex mutex_;
    std::map<std::pair<DeviceIndex, MempoolId_t>, std::shared_ptr<Pool>> pools_;
    std::vector<Route> routes_;
    std::atomic<bool> is_routing_ = false;
};

}  // namespace stratapool
