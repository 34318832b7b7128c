// PyTorch's live blocks, and the statistics, events and snapshots that follow from them.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "pools.h"
#include "segments.h"

namespace stratapool {

struct Block {
    void *pointer;
    size_t requested;
    DeviceIndex device;
    cudaStream_t stream;
    // Null outside a private pool.
    std::shared_ptr<Pool> pool;
    Context context;
    bool is_used_elsewhere = false;

    Place place() const {
        return {device, size_t(pointer), requested, stream, pool ? pool->id : NO_POOL};
    }
};

class Ledger {
  public:
    // Returns how much the pool holds, if that has just grown, or else 0.
    size_t add(const Block &block, size_t new_chunk) {
        const std::lock_guard lock(mutex_);
        Device &device = devices_[block.device];
        if (new_chunk) {
            Place chunk = block.place();
            chunk.size = new_chunk;
            device.segments.add_chunk(chunk, block.context, history_);
            count_chunk(chunk, +1);
        }
        const int64_t before = device.stats.reserved_bytes[ALL].current;
        observe(block.device, history_.is_wanted(), block.context);
        count<+1>(block, device.stats);
        if (history_.is_wanted()) history_.note(TraceEntry::ALLOC, block.place(), block.context);
        blocks_.emplace(block.pointer, block);
        const int64_t reserved = device.stats.reserved_bytes[ALL].current;
        return reserved > before ? reserved : 0;
    }

    std::optional<Block> remove(void *pointer) {
        const Context here = gather(RecordContext::ALL);
        const std::lock_guard lock(mutex_);
        const auto found = blocks_.find(pointer);
        if (found == blocks_.end()) return std::nullopt;
        Block block = std::move(found->second);
        blocks_.erase(found);
        count<-1>(block, devices_[block.device].stats);
        if (history_.is_wanted()) {
            for (const auto action : {TraceEntry::FREE_REQUESTED, TraceEntry::FREE_COMPLETED}) {
                history_.note(action, block.place(), here ? here : block.context);
            }
        }
        return block;
    }

    // Returns false if no block starts there.
    template <class Visit>
    bool visit(const void *pointer, Visit visit) {
        const std::lock_guard lock(mutex_);
        const auto found = blocks_.find(const_cast<void *>(pointer));
        if (found != blocks_.end()) visit(found->second);
        return found != blocks_.end();
    }

    std::vector<Block> blocks_of(const Pool &pool) {
        const std::lock_guard lock(mutex_);
        std::vector<Block> all;
        for (const auto &[_, block] : blocks_) {
            if (block.pool.get() == &pool) all.push_back(block);
        }
        return all;
    }

    void remove_chunk(DeviceIndex device, void *chunk) {
        const std::lock_guard lock(mutex_);
        count_chunk(devices_[device].segments.remove_chunk(size_t(chunk), history_), -1);
    }

    Context gather(RecordContext level) const { return history_.gather(level); }

    // What changed before now is not put down to a listener that `use` adds.
    template <class Use>
    void with_history(Use use) {
        const std::lock_guard lock(mutex_);
        for (auto &[device, _] : devices_) observe(device, true);
        use(history_);
    }

    template <class Use>
    auto with_stats(DeviceIndex device, Use use) {
        const std::lock_guard lock(mutex_);
        observe(device, true);
        return use(devices_[device].stats);
    }

    size_t allocated_bytes(DeviceIndex device) {
        const std::lock_guard lock(mutex_);
        return devices_[device].stats.allocated_bytes[ALL].current;
    }

    // The segments of one private pool, or with NO_POOL all of them.
    std::vector<SegmentInfo> segments(MempoolId_t pool) {
        const std::lock_guard lock(mutex_);
        std::map<size_t, const Block *> ordered;
        for (const auto &[pointer, block] : blocks_) ordered.emplace(size_t(pointer), &block);
        std::vector<SegmentInfo> all;
        for (auto &[index, device] : devices_) {
            observe(index, true);
            for (SegmentInfo &segment : device.segments.list(index)) {
                if (pool != NO_POOL && pool != segment.owner_private_pool_id) continue;
                fill(segment, ordered);
                all.push_back(std::move(segment));
            }
        }
        return all;
    }

  private:
    enum { ALL, SMALL, LARGE };

    struct Device {
        DeviceStats stats;
        Segments segments;
    };

    // Catches up with the pool, which others use too. To list its segments takes longer.
    void observe(DeviceIndex index, bool with_segments, const Context &context = nullptr) {
        auto &[stats, segments] = devices_[index];
        size_t reserved = 0;
        uint64_t changes = 0;
        check(stratapool_framework_layout(index, &reserved, &changes));
        stats.num_device_alloc += int64_t(reserved) > stats.reserved_bytes[ALL].current;
        stats.num_device_free += int64_t(reserved) < stats.reserved_bytes[ALL].current;
        if (with_segments) segments.update(index, changes, context, history_);
        for (const int kind : {ALL, LARGE}) {
            move_to(stats.reserved_bytes[kind], reserved);
            move_to(stats.segment[kind], segments.count());
        }
    }

    template <int SIGN>
    static void count(const Block &block, DeviceStats &stats) {
        const size_t size = rounded(block.requested);
        const auto change = [](Stat &stat, size_t amount) {
            SIGN > 0 ? stat.increase(amount) : stat.decrease(amount);
        };
        for (const int kind : {ALL, size <= (1 << 20) ? SMALL : LARGE}) {
            change(stats.allocation[kind], 1);
            change(stats.active[kind], 1);
            change(stats.allocated_bytes[kind], size);
            change(stats.active_bytes[kind], size);
            change(stats.requested_bytes[kind], block.requested);
        }
        c10::reportMemoryUsageToProfiler(
            block.pointer, SIGN * int64_t(size), stats.allocated_bytes[ALL].current,
            stats.reserved_bytes[ALL].current, c10::Device(c10::kCUDA, block.device));
    }

    void count_chunk([[maybe_unused]] const Place &chunk, [[maybe_unused]] int sign) {
#if TORCH_SINCE(2, 13)
        if (chunk.pool == NO_POOL) return;
        auto &bytes = devices_[chunk.device].stats.reserved_bytes_by_private_pools[chunk.pool];
        for (const int kind : {ALL, LARGE})
            move_to(bytes[kind], bytes[kind].current + sign * chunk.size);
#endif
    }

    static void fill(SegmentInfo &segment, const std::map<size_t, const Block *> &blocks) {
        size_t next = segment.address;
        const size_t end = next + segment.total_size;
        const auto add_gap = [&](size_t until) {
            if (next < until) segment.blocks.emplace_back().size = until - next;
        };
        for (auto it = blocks.lower_bound(next); it != blocks.end() && it->first < end; ++it) {
            add_gap(it->first);
            BlockInfo &info = segment.blocks.emplace_back();
            info.requested_size = it->second->requested;
            info.size = std::min(rounded(info.requested_size), end - it->first);
            info.allocated = info.active = true;
            info.context_when_allocated = it->second->context;
            segment.requested_size += info.requested_size;
            segment.active_size = segment.allocated_size += info.size;
            next = it->first + info.size;
        }
        add_gap(end);
    }

    // No call that can wait for memory or for the GPU is made under it. A tracker may call back.
    std::recursive_mutex mutex_;
    ska::flat_hash_map<void *, Block> blocks_;
    std::map<DeviceIndex, Device> devices_;
    History history_;
};

}  // namespace stratapool
