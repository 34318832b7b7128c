// The parts of the interface that describe memory. Each joins the ledger's answer to that of
// PyTorch's own allocator.
#pragma once

#include "forwarding.h"
#include "memory.h"

namespace stratapool {

class Reporting : public Forwarding {
  public:
    Reporting(CUDAAllocator &native, bool keeps_segments)
        : Forwarding(native), memory_(native, keeps_segments), keeps_segments_(keeps_segments) {}

    DeviceStats getDeviceStats(DeviceIndex device) override {
        DeviceStats sum = native_.getDeviceStats(device);
        memory_.ledger.with_stats(device, [&](const DeviceStats &own) {
            for (const auto array : ARRAYS) {
                for (size_t kind = 0; kind < (sum.*array).size(); kind++) {
                    add((sum.*array)[kind], (own.*array)[kind]);
                }
            }
            for (const auto counter : COUNTERS) sum.*counter += own.*counter;
#if TORCH_SINCE(2, 13)
            for (const auto &[pool, bytes] : own.reserved_bytes_by_private_pools) {
                sum.reserved_bytes_by_private_pools[pool] = bytes;
            }
#endif
        });
        return sum;
    }

    void resetAccumulatedStats(DeviceIndex device) override {
        native_.resetAccumulatedStats(device);
        reset(device, &Stat::reset_accumulated);
        memory_.ledger.with_stats(device, [](DeviceStats &stats) {
            for (const auto counter : COUNTERS) stats.*counter = 0;
        });
    }

    void resetPeakStats(DeviceIndex device) override {
        native_.resetPeakStats(device);
        reset(device, &Stat::reset_peak);
    }

    // cuDNN tries no workspace larger than this. Idle pages can move, so they all count.
    void cacheInfo(DeviceIndex device, size_t *largest) override {
        native_.cacheInfo(device, largest);
        *largest += statistics(device).device.cached_bytes;
    }

    SnapshotInfo snapshot(MempoolId_t pool, bool with_traces) override {
        SnapshotInfo all = native_.snapshot(pool, with_traces);
        for (SegmentInfo &segment : memory_.ledger.segments(pool)) {
            // NCCL would register it, and its pages can move.
            if (keeps_segments_ && segment.is_expandable) continue;
            all.segments.push_back(std::move(segment));
        }
        std::sort(all.segments.begin(), all.segments.end(), [](auto &a, auto &b) {
            return std::pair(a.device, a.address) < std::pair(b.device, b.address);
        });
        memory_.ledger.with_history([&](History &history) {
            if (with_traces) history.merge_into(all.device_traces);
        });
        return all;
    }

    void recordHistory(bool is_on, CreateContextFn recorder, size_t capacity, RecordContext when,
                       bool clear, const std::vector<std::string> &skipped) override {
        native_.recordHistory(is_on, recorder, capacity, when, clear, skipped);
        memory_.ledger.with_history([&](History &history) {
            history.configure(is_on, recorder, capacity, when, clear, skipped);
        });
    }

    void attachAllocatorTraceTracker(AllocatorTraceTracker tracker) override {
        native_.attachAllocatorTraceTracker(tracker);
        memory_.ledger.with_history([&](History &history) { history.attach(tracker); });
    }

    void attachOutOfMemoryObserver(OutOfMemoryObserver observer) override {
        native_.attachOutOfMemoryObserver(observer);
        memory_.attach(std::move(observer));
    }

    void pushCompileContext(std::string &name) override {
        native_.pushCompileContext(name);
        History::compile_contexts.push_back(name);
    }

    void popCompileContext() override {
        native_.popCompileContext();
        if (!History::compile_contexts.empty()) History::compile_contexts.pop_back();
    }

    void setUserMetadata(const std::string &metadata) override {
        native_.setUserMetadata(metadata);
        History::user_metadata = metadata;
    }

#if TORCH_SINCE(2, 12)
    Context getContextForPointer(const void *pointer) override {
        Context context;
        const auto read = [&](const Block &block) { context = block.context; };
        return memory_.ledger.visit(pointer, read) ? context
                                                   : native_.getContextForPointer(pointer);
    }
#endif
#if TORCH_SINCE(2, 14)
    void annotateMemory(const void *pointer, const std::string &metadata) override {
        const Context here = memory_.ledger.gather(RecordContext::ALLOC);
        const bool is_known = memory_.ledger.visit(pointer, [&](const Block &block) {
            memory_.ledger.with_history([&](History &history) {
                history.note(TraceEntry::ANNOTATE, block.place(), here, &metadata);
            });
        });
        if (!is_known) native_.annotateMemory(pointer, metadata);
    }
#endif

  protected:
    Memory memory_;

  private:
    static constexpr std::array ARRAYS{&DeviceStats::allocation,     &DeviceStats::segment,
                                       &DeviceStats::active,         &DeviceStats::allocated_bytes,
                                       &DeviceStats::reserved_bytes, &DeviceStats::active_bytes,
                                       &DeviceStats::requested_bytes};
    static constexpr std::array COUNTERS{&DeviceStats::num_alloc_retries, &DeviceStats::num_ooms,
                                         &DeviceStats::num_device_alloc,
                                         &DeviceStats::num_device_free};

    void reset(DeviceIndex device, void (Stat::*how)()) {
        memory_.ledger.with_stats(device, [&](DeviceStats &stats) {
            for (const auto array : ARRAYS) {
                for (Stat &stat : stats.*array) (stat.*how)();
            }
#if TORCH_SINCE(2, 13)
            for (auto &[_, bytes] : stats.reserved_bytes_by_private_pools) {
                for (Stat &stat : bytes) (stat.*how)();
            }
#endif
        });
    }

    const bool keeps_segments_;
};

}  // namespace stratapool
