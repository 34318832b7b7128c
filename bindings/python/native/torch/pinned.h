// The allocator of pinned memory that PyTorch sees.
#pragma once

#include <ATen/core/CachingHostAllocator.h>

#include "common.h"

namespace stratapool {

class PinnedAllocator final : public at::HostAllocator {
  public:
    explicit PinnedAllocator(at::HostAllocator &native) : native_(native) {}

    static inline PinnedAllocator *instance = nullptr;

    DataPtr allocate(size_t size) override {
        // What is pinned for a private pool must last as long as that does.
        if (routes_ > 0 || size == 0) return native_.allocate(size);
        // A thread that only pins must not start a context on the first device.
        const auto started = c10::cuda::getDeviceIndexWithPrimaryContext();
        void *pointer = nullptr;
        check(stratapool_alloc_pinned(&pointer, size,
                                      started ? *started : c10::cuda::current_device()));
        const std::lock_guard lock(mutex_);
        sizes_.emplace(pointer, size);
        requests_.increase(1);
        bytes_.increase(size);
        return {pointer, pointer, &release, c10::kCPU};
    }

    // This follows every copy that does not block, so the memory may be anyone's.
    bool record_event(void *pointer, void *context, c10::Stream stream) override {
        std::unique_lock lock(mutex_);
        void *block = sizes_.count(context) ? context : sizes_.count(pointer) ? pointer : nullptr;
        lock.unlock();
        if (!block) return native_.record_event(pointer, context, stream);
        check(stratapool_framework_record(block, c10::cuda::CUDAStream(stream),
                                          stream.device_index()));
        return true;
    }

    void copy_data(void *to, const void *from, size_t size) const override {
        default_copy_data(to, from, size);
    }

    void empty_cache() override {
        native_.empty_cache();
        if (statistics(STRATAPOOL_ALL_DEVICES).pinned.reserved_bytes == 0) return;
        observe();
        for (int device = 0; device < c10::cuda::device_count(); device++) {
            check(stratapool_trim_pinned_to(device, 0, nullptr));
        }
        observe();
    }

    at::HostStats get_stats() override {
        at::HostStats sum = native_.get_stats();
        observe();
        const std::lock_guard lock(mutex_);
        add(sum.active_requests, requests_);
        add(sum.allocations, requests_);
        add(sum.active_bytes, bytes_);
        add(sum.allocated_bytes, reserved_);
        return sum;
    }

    void reset_accumulated_stats() override {
        native_.reset_accumulated_stats();
        reset(&Stat::reset_accumulated);
    }

    void reset_peak_stats() override {
        native_.reset_peak_stats();
        reset(&Stat::reset_peak);
    }

    void begin_allocate_to_pool(MempoolId_t id, std::function<bool(c10::Stream)> filter) override {
        native_.begin_allocate_to_pool(id, std::move(filter));
        routes_++;
    }

    void end_allocate_to_pool(MempoolId_t id) override {
        native_.end_allocate_to_pool(id);
        on_route_ended();
    }

    void release_pool(MempoolId_t id) override { native_.release_pool(id); }

#if TORCH_SINCE(2, 14)
    void record_history(bool is_on, CreateContextFn recorder, size_t capacity, RecordContext when,
                        bool clear) override {
        native_.record_history(is_on, recorder, capacity, when, clear);
    }
    bool is_history_enabled() const override { return native_.is_history_enabled(); }
    std::vector<TraceEntry> get_traces() override { return native_.get_traces(); }
    std::vector<c10::CachingDeviceAllocator::HostSegmentInfo> get_segments() override {
        return native_.get_segments();
    }
    void record_external_register(void *pointer, size_t size) override {
        native_.record_external_register(pointer, size);
    }
    void record_external_unregister(void *pointer) override {
        native_.record_external_unregister(pointer);
    }
#endif
#if TORCH_SINCE(2, 16)
    void begin_allocate_current_thread_to_pool(MempoolId_t id) override {
        native_.begin_allocate_current_thread_to_pool(id);
        routes_++;
    }
    void end_allocate_current_thread_to_pool(MempoolId_t id) override {
        native_.end_allocate_current_thread_to_pool(id);
        on_route_ended();
    }
    void create_pool(MempoolId_t id) override { native_.create_pool(id); }
    int get_pool_use_count(MempoolId_t id) override { return native_.get_pool_use_count(id); }
    bool retain_pool(MempoolId_t id) override { return native_.retain_pool(id); }
    bool is_host_mem_pool(MempoolId_t id) override { return native_.is_host_mem_pool(id); }
#endif

  private:
    static void release(void *pointer) {
        if (is_forked) return;
        std::unique_lock lock(instance->mutex_);
        instance->requests_.decrease(1);
        instance->bytes_.decrease(instance->sizes_.extract(pointer).mapped());
        lock.unlock();
        check_free(stratapool_free_host(pointer));
    }

    // It may have begun before this allocator was installed.
    void on_route_ended() {
        if (routes_-- == 0) routes_++;
    }

    void observe() {
        const size_t reserved = statistics(STRATAPOOL_ALL_DEVICES).pinned.reserved_bytes;
        const std::lock_guard lock(mutex_);
        move_to(reserved_, reserved);
    }

    void reset(void (Stat::*how)()) {
        observe();
        const std::lock_guard lock(mutex_);
        for (Stat *stat : {&requests_, &bytes_, &reserved_}) (stat->*how)();
    }

    at::HostAllocator &native_;
    // How many captures and host pools are taking requests.
    std::atomic<int> routes_ = 0;
    std::mutex mutex_;
    std::unordered_map<void *, size_t> sizes_;
    Stat requests_, bytes_, reserved_;
};

}  // namespace stratapool
