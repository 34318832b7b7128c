// The events behind torch.cuda.memory._record_memory_history, and those who listen to them.
#pragma once

#include <algorithm>
#include <chrono>
#include <deque>
#include <map>

#include "common.h"

namespace stratapool {

// A block or a segment, as an event names it.
struct Place {
    DeviceIndex device;
    size_t address, size;
    cudaStream_t stream = nullptr;
    MempoolId_t pool = NO_POOL;
};

// The ledger's lock guards all but `gather`.
class History {
  public:
    static inline thread_local std::vector<std::string> compile_contexts;
    static inline thread_local std::string user_metadata;

    void configure(bool is_on, CreateContextFn recorder, size_t capacity, RecordContext when,
                   bool clear, const std::vector<std::string> &skipped) {
        skipped_.clear();
        for (const auto &name : skipped) {
            skipped_.push_back(c10::CachingDeviceAllocator::parseTraceEntryAction(name));
        }
        is_on_ = is_on;
        capacity_ = std::max<size_t>(capacity, 1);
        recorder_ = is_on ? recorder : nullptr;
        when_ = is_on ? when : RecordContext::NEVER;
        if (!is_on || clear) events_.clear();
    }

    void attach(AllocatorTraceTracker tracker) { trackers_.push_back(std::move(tracker)); }

    bool is_wanted() const { return is_on_ || !trackers_.empty(); }

    // The recorder may take the GIL, so the caller holds no lock.
    Context gather(RecordContext level) const {
        const CreateContextFn recorder = when_ >= level ? recorder_.load() : nullptr;
        return recorder ? recorder() : nullptr;
    }

    void note(TraceEntry::Action action, const Place &place, const Context &context,
              const std::string *metadata = nullptr) {
        if (!is_wanted()) return;
        TraceEntry event(action, place.device, place.address, place.size, place.stream, place.pool,
                         c10::getApproximateTime(),
                         when_ >= RecordContext::ALLOC ? context : nullptr,
                         compile_contexts.empty() ? "N/A" : compile_contexts.back(),
                         metadata ? *metadata : user_metadata);
        for (const auto &tracker : trackers_) tracker(event);
        if (!is_on_ || std::count(skipped_.begin(), skipped_.end(), action)) return;
        const auto now = std::chrono::system_clock::now().time_since_epoch();
        event.time_.t_ = std::chrono::duration_cast<std::chrono::microseconds>(now).count();
        auto &events = events_[place.device];
        events.push_back(std::move(event));
        while (events.size() > capacity_) events.pop_front();
    }

    // `traces` has the events of PyTorch's own allocator, for each device.
    void merge_into(std::vector<std::vector<TraceEntry>> &traces) const {
        const auto by_time = [](auto &a, auto &b) { return a.time_.t_ < b.time_.t_; };
        for (const auto &[device, events] : events_) {
            if (size_t(device) >= traces.size()) continue;
            std::vector<TraceEntry> all;
            std::merge(events.begin(), events.end(), traces[device].begin(), traces[device].end(),
                       std::back_inserter(all), by_time);
            all.erase(all.begin(), all.end() - std::min(all.size(), capacity_));
            traces[device] = std::move(all);
        }
    }

  private:
    bool is_on_ = false;
    size_t capacity_ = 1;
    std::atomic<CreateContextFn> recorder_ = nullptr;
    std::atomic<RecordContext> when_ = RecordContext::NEVER;
    std::vector<TraceEntry::Action> skipped_;
    std::vector<AllocatorTraceTracker> trackers_;
    std::map<DeviceIndex, std::deque<TraceEntry>> events_;
};

}  // namespace stratapool
