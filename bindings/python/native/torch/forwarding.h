// The parts of the interface that PyTorch's own allocator goes on answering alone.
#pragma once

#include "common.h"

namespace stratapool {

class Forwarding : public CUDAAllocator {
  public:
    explicit Forwarding(CUDAAllocator &native) : native_(native) {}

    void init(int devices) override { native_.init(devices); }
    bool initialized() override { return native_.initialized(); }
    void enable(bool value) override { native_.enable(value); }
    bool isEnabled() const override { return native_.isEnabled(); }
    bool isHistoryEnabled() override { return native_.isHistoryEnabled(); }
    std::string getUserMetadata() override { return native_.getUserMetadata(); }

    double getMemoryFraction(DeviceIndex device) override {
        return native_.getMemoryFraction(device);
    }
    std::vector<StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override {
        return native_.getExpandableSegmentSizes(device);
    }
    int getPoolUseCount(DeviceIndex device, MempoolId_t id) override {
        return native_.getPoolUseCount(device, id);
    }
    void recordAnnotation(const std::vector<std::pair<std::string, std::string>> &notes) override {
        native_.recordAnnotation(notes);
    }
    void copy_data(void *to, const void *from, size_t size) const override {
        native_.copy_data(to, from, size);
    }
    // The pools of devices that can be peers make themselves so.
    void enablePeerAccess(DeviceIndex device, DeviceIndex peer) override {
        native_.enablePeerAccess(device, peer);
        for (const DeviceIndex each : {device, peer}) check(stratapool_framework_open(each));
    }

#if TORCH_SINCE(2, 12)
    void attachOomRejectionObserver(OomRejectionObserver observer) override {
        native_.attachOomRejectionObserver(std::move(observer));
    }
#endif
#if TORCH_SINCE(2, 13)
    void markCaptureBegin(DeviceIndex device) override { native_.markCaptureBegin(device); }
    void markCaptureEnd(DeviceIndex device) override { native_.markCaptureEnd(device); }
#endif
#if TORCH_SINCE(2, 14)
    bool supportsUserMetadata() override { return true; }
#endif
#if TORCH_SINCE(2, 16)
    bool isCaptureContext(DeviceIndex device) override { return native_.isCaptureContext(device); }
#endif

  protected:
    // It also keeps the blocks that it had when this allocator took its place.
    CUDAAllocator &native_;
};

}  // namespace stratapool
