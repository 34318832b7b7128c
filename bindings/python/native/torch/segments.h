// One device's memory as PyTorch's segments. A private pool's chunk is a fixed segment, and each
// run of the other mapped addresses is an expandable one.
#pragma once

#include <map>

#include "history.h"

namespace stratapool {

// The end of each range, by its start. No two overlap.
using Ranges = std::map<size_t, size_t>;

inline Ranges subtract(const Ranges &ranges, const Ranges &cuts) {
    Ranges left;
    auto cut = cuts.begin();
    for (const auto &[first, end] : ranges) {
        size_t start = first;
        for (; cut != cuts.end() && cut->first < end; ++cut) {
            if (start < cut->first) left.emplace(start, cut->first);
            start = std::max(start, cut->second);
            if (start >= end) break;
        }
        if (start < end) left.emplace(start, end);
    }
    return left;
}

// The ledger's lock guards it.
class Segments {
  public:
    void add_chunk(const Place &place, const Context &context, History &history) {
        chunks_.emplace(place.address, Chunk{place, context});
        on_chunks_changed(place.device, context, history);
        history.note(TraceEntry::SEGMENT_ALLOC, place, context);
    }

    Place remove_chunk(size_t address, History &history) {
        const Chunk chunk = chunks_.extract(address).mapped();
        history.note(TraceEntry::SEGMENT_FREE, chunk.place, chunk.context);
        on_chunks_changed(chunk.place.device, nullptr, history);
        return chunk.place;
    }

    // Reads the runs again, if the pool's count of `changes` has moved.
    void update(DeviceIndex device, uint64_t changes, const Context &context, History &history) {
        if (std::exchange(changes_, changes) == changes) return;
        Ranges mapped, chunks;
        const auto visit = [](void *all, size_t start, size_t end) {
            static_cast<Ranges *>(all)->emplace(start, end);
        };
        check(stratapool_framework_runs(device, visit, &mapped));
        for (const auto &[start, chunk] : chunks_) chunks.emplace(start, start + chunk.place.size);
        const Ranges before = std::exchange(runs_, subtract(mapped, chunks));
        for (auto [start, end] : subtract(before, runs_)) {
            history.note(TraceEntry::SEGMENT_UNMAP, {device, start, end - start}, context);
        }
        for (auto [start, end] : subtract(runs_, before)) {
            history.note(TraceEntry::SEGMENT_MAP, {device, start, end - start}, context);
        }
    }

    size_t count() const { return chunks_.size() + runs_.size(); }

    // They have no blocks yet.
    std::vector<SegmentInfo> list(DeviceIndex device) const {
        std::vector<SegmentInfo> all;
        const auto add = [&](const Place &place) -> SegmentInfo & {
            SegmentInfo &segment = all.emplace_back();
            segment.device = device;
            segment.address = place.address;
            segment.total_size = place.size;
            segment.stream = place.stream;
            segment.owner_private_pool_id = place.pool;
            segment.is_large = true;
            return segment;
        };
        for (const auto &[_, chunk] : chunks_)
            add(chunk.place).context_when_allocated = chunk.context;
        for (auto [start, end] : runs_) add({device, start, end - start}).is_expandable = true;
        return all;
    }

  private:
    struct Chunk {
        Place place;
        Context context;
    };

    void on_chunks_changed(DeviceIndex device, const Context &context, History &history) {
        const auto changes = std::exchange(changes_, std::nullopt);
        if (changes && history.is_wanted()) update(device, *changes, context, history);
    }

    std::map<size_t, Chunk> chunks_;
    Ranges runs_;
    std::optional<uint64_t> changes_;
};

}  // namespace stratapool
