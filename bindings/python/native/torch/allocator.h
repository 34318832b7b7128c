// The allocator of device memory that PyTorch sees.
#pragma once

#include "reporting.h"

namespace stratapool {

class Allocator final : public Reporting {
  public:
    using Reporting::Reporting;

    // A deleter is a plain function. The allocator is never destroyed, since tensors outlive
    // statics.
    static inline Allocator *instance = nullptr;

    std::string name() override { return "stratapool"; }

    DataPtr allocate(size_t size) override {
        if (!native_.isEnabled()) return native_.allocate(size);
        const DeviceIndex device = c10::cuda::current_device();
        return own(memory_.allocate(size, device, c10::cuda::getCurrentCUDAStream(device)), device);
    }

    void *raw_alloc(size_t size) override {
        return raw_alloc_with_stream(size, c10::cuda::getCurrentCUDAStream());
    }

    void *raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
        return memory_.allocate(size, c10::cuda::current_device(), stream);
    }

    void raw_delete(void *pointer) override {
        if (pointer && !is_forked && !memory_.free(pointer)) native_.raw_delete(pointer);
    }

    c10::DeleterFnPtr raw_deleter() const override { return &release; }

    using Reporting::recordStream;
    void recordStream(const DataPtr &data, c10::cuda::CUDAStream stream) override {
        if (data.get_deleter() != &release) return native_.recordStream(data, stream);
        if (!data.get() || memory_.record(data.get(), stream)) return;
        // PyTorch's allocator knows its blocks by their deleter.
        DataPtr alias(data.get(), nullptr, native_.raw_deleter(), data.device());
        native_.recordStream(alias, stream);
    }

    void emptyCache(MempoolId_t pool) override { memory_.empty_cache(pool); }

    void setMemoryFraction(double fraction, DeviceIndex device) override {
        native_.setMemoryFraction(fraction, device);
        memory_.on_fraction_changed(device);
    }

    // Between devices that are not peers, only this call copies mapped pages correctly.
    cudaError_t memcpyAsync(void *to, int to_device, const void *from, int from_device, size_t size,
                            cudaStream_t stream, bool are_peers) override {
        return are_peers || to_device == from_device
                   ? cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream)
                   : cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
    }

    // Private pools.

    void createOrIncrefPool(DeviceIndex device, MempoolId_t id,
                            std::shared_ptr<CUDAAllocator> source) override {
        native_.createOrIncrefPool(device, id, source);
        const auto pool = memory_.pools.on_retained(device, id);
        if (source) pool->is_native = true;
    }

    void setUseOnOOM(DeviceIndex device, MempoolId_t id, bool lends) override {
        native_.setUseOnOOM(device, id, lends);
        if (const auto pool = memory_.pools.find(device, id)) {
            pool->lends = lends;
            if (lends) pool->is_native = true;
        }
    }

    void setNoSplit(DeviceIndex device, MempoolId_t id) override {
        native_.setNoSplit(device, id);
        if (const auto pool = memory_.pools.find(device, id)) pool->is_native = true;
    }

    void beginAllocateToPool(DeviceIndex device, MempoolId_t id, Pools::Filter filter) override {
        memory_.pools.begin(device, id, std::move(filter));
    }

    void endAllocateToPool(DeviceIndex device, MempoolId_t id) override {
        memory_.pools.end(device, id);
    }

    void releasePool(DeviceIndex device, MempoolId_t id) override {
        memory_.pools.release(device, id);
    }

    bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t id,
                                  const std::unordered_set<void *> &expected) override {
        const auto pool = own_pool(device, id);
        if (!pool) return native_.checkPoolLiveAllocations(device, id, expected);
        std::unordered_set<void *> live;
        for (const Block &block : memory_.ledger.blocks_of(*pool)) live.insert(block.pointer);
        return live == expected;
    }

    std::shared_ptr<AllocatorState> getCheckpointState(DeviceIndex device,
                                                       MempoolId_t id) override {
        const auto pool = own_pool(device, id);
        if (!pool) return native_.getCheckpointState(device, id);
        TORCH_CHECK(pool->is_in_use, "a private pool that nothing uses cannot have a checkpoint");
        const auto checkpoint = std::make_shared<Checkpoint>();
        checkpoint->pool = pool;
        checkpoint->blocks = memory_.ledger.blocks_of(*pool);
        return checkpoint;
    }

    // PyTorch then takes the deleters off the freed blocks' storages, and gives the new ones to
    // others.
    CheckpointDelta setCheckpointPoolState(DeviceIndex device,
                                           std::shared_ptr<AllocatorState> state) override {
        const auto *checkpoint = dynamic_cast<Checkpoint *>(state.get());
        CheckpointDelta delta;
        if (!checkpoint) {
            delta = native_.setCheckpointPoolState(device, state);
            for (DataPtr &data : delta.dataptrs_allocd) data = own(data.release_context(), device);
            return delta;
        }
        TORCH_CHECK(checkpoint->pool->is_in_use, "the checkpoint's private pool has been released");
        for (const Block &block : memory_.ledger.blocks_of(*checkpoint->pool)) {
            memory_.free(block.pointer);
            delta.ptrs_freed.push_back(block.pointer);
        }
        for (const Block &block : checkpoint->blocks) {
            memory_.claim(block);
            delta.dataptrs_allocd.push_back(own(block.pointer, device));
        }
        return delta;
    }

#if TORCH_SINCE(2, 13)
    DataPtr allocateWithAddress(size_t size, void *pointer) override {
        const DeviceIndex device = c10::cuda::current_device();
        const cudaStream_t stream = c10::cuda::getCurrentCUDAStream(device);
        const auto pool = memory_.pools.route(device, stream);
        if (!pool || pool->is_native) return native_.allocateWithAddress(size, pointer);
        memory_.claim(
            {pointer, size, device, stream, pool, memory_.ledger.gather(RecordContext::STATE)});
        return own(pointer, device);
    }
#endif

    // Other processes.

    void *getBaseAllocation(void *pointer, size_t *size) override {
        stratapool_allocation block;
        if (stratapool_locate(pointer, &block) != STRATAPOOL_STATUS_OK) {
            return native_.getBaseAllocation(pointer, size);
        }
        if (size) *size = block.requested_bytes;
        return reinterpret_cast<void *>(block.address);
    }

    ShareableHandle shareIpcHandle(void *pointer) override {
        cudaIpcMemHandle_t handle;
        size_t offset = 0;
        const auto status = stratapool_framework_share(pointer, handle.reserved, &offset);
        if (status == STRATAPOOL_STATUS_UNKNOWN_POINTER) return native_.shareIpcHandle(pointer);
        if (status == STRATAPOOL_STATUS_UNSUPPORTED) {
            C10_CUDA_CHECK(cudaIpcGetMemHandle(&handle, static_cast<char *>(pointer) - offset));
        } else {
            check(status);
        }
        return {ptrdiff_t(offset), std::string(handle.reserved, sizeof handle.reserved)};
    }

    std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
        if (handle.size() != sizeof(cudaIpcMemHandle_t)) return native_.getIpcDevPtr(handle);
        void *pointer = nullptr;
        const auto status =
            stratapool_framework_open_shared(handle.data(), c10::cuda::current_device(), &pointer);
        if (status == STRATAPOOL_STATUS_UNSUPPORTED) return native_.getIpcDevPtr(handle);
        check(status);
        return {pointer, [](void *it) { check_free(stratapool_framework_close_shared(it)); }};
    }

  private:
    struct Checkpoint : AllocatorState {
        std::shared_ptr<Pool> pool;
        std::vector<Block> blocks;
    };

    static void release(void *pointer) { instance->raw_delete(pointer); }

    // Graph trees swap deleters, and expect the context to be the pointer.
    static DataPtr own(void *pointer, DeviceIndex device) {
        return {pointer, pointer, &release, c10::Device(c10::kCUDA, device)};
    }

    std::shared_ptr<Pool> own_pool(DeviceIndex device, MempoolId_t id) {
        const auto pool = memory_.pools.find(device, id);
        return pool && !pool->is_native ? pool : nullptr;
    }
};

}  // namespace stratapool
