// Getting and freeing device memory on PyTorch's terms: private pools, the memory fraction, and
// what is tried before running out.
#pragma once

#include <c10/util/ScopeExit.h>

#include <array>
#include <thread>

#include "ledger.h"

namespace stratapool {

class Memory {
  public:
    // With `keeps_segments`, all blocks are in chunks that never move, so that NCCL can register
    // them.
    Memory(CUDAAllocator &native, bool keeps_segments)
        : pools(native), native_(native), keeps_segments_(keeps_segments) {}

    Pools pools;
    Ledger ledger;

    void *allocate(size_t size, DeviceIndex device, cudaStream_t stream) {
        if (size == 0) return nullptr;
        TORCH_CHECK_WITH(OutOfMemoryError, size < (size_t(1) << 60),
                         "CUDA out of memory. Tried to allocate more than 1EB memory.");
        auto pool = pools.route(device, stream);
        if (pool && pool->is_native) return from_native(size, device, stream);
        if (!pool && keeps_segments_) pool = pools.on_retained(device, NO_POOL);
        Block block{nullptr, size, device, stream, pool, ledger.gather(RecordContext::STATE)};
        if (C10_LIKELY(try_to_place(block))) return block.pointer;

        ledger.with_stats(device, [](DeviceStats &stats) { stats.num_alloc_retries++; });
        make_room();
        if (try_to_place(block)) return block.pointer;
        const std::string reason = fits_fraction(block) ? stratapool_last_error() : over(device);
        if (void *lent = pool && pool->id != NO_POOL ? nullptr : borrow(block)) return lent;
        fail(block, reason);
    }

    // Returns false if the block is not one of these.
    bool free(void *pointer) {
        const auto block = ledger.remove(pointer);
        if (!block) return false;
        if (!block->pool) {
            check_free(stratapool_free_device(pointer, block->stream));
        } else if (block->is_used_elsewhere) {
            check_free(stratapool_private_free_later(block->pool->memory, pointer));
        } else {
            check_free(stratapool_private_free(block->pool->memory, pointer));
        }
        return true;
    }

    // Likewise.
    bool record(void *pointer, c10::cuda::CUDAStream stream) {
        bool is_for_the_pool = false;
        const bool is_known = ledger.visit(pointer, [&](Block &block) {
            if (block.stream == stream.stream() && block.device == stream.device_index()) return;
            block.is_used_elsewhere = true;
            is_for_the_pool = !block.pool;
        });
        if (is_for_the_pool) {
            const auto status = stratapool_framework_record(pointer, stream, stream.device_index());
            if (status != STRATAPOOL_STATUS_EXITING) check(status);
        }
        return is_known;
    }

    // Makes a block of a private pool live at the address that it names.
    void claim(Block block) {
        check(stratapool_private_claim(block.pool->memory, block.pointer, block.requested));
        block.is_used_elsewhere = false;
        ledger.add(block, 0);
    }

    void empty_cache(MempoolId_t only) {
        shrink_pools(only);
        native_.emptyCache(only);
        if (pools.is_routing() || !native_.initialized()) return;
        for (DeviceIndex device = 0; device < c10::cuda::device_count(); device++) {
            check(stratapool_framework_empty_cache(device));
        }
        ledger.with_history([](History &) {});
    }

    void on_fraction_changed(DeviceIndex device) { allowances_.at(device) = UNKNOWN; }

    void attach(OutOfMemoryObserver observer) {
        const std::lock_guard lock(observers_mutex_);
        observers_.push_back(std::move(observer));
    }

  private:
    static constexpr size_t UNKNOWN = 0;

    bool try_to_place(Block &block) {
        if (!fits_fraction(block)) return false;
        size_t new_chunk = 0;
        const auto status = block.pool
                                ? stratapool_private_alloc(block.pool->memory, block.requested,
                                                           block.stream, &block.pointer, &new_chunk)
                                : stratapool_framework_alloc(&block.pointer, block.requested,
                                                             block.device, block.stream);
        if (status == STRATAPOOL_STATUS_OUT_OF_MEMORY) return false;
        check(status);
        const size_t grown_to = ledger.add(block, new_chunk), most = allowance(block.device);
        if (grown_to > most && !pools.is_routing()) {
            check_free(stratapool_trim_device_to(block.device, most, nullptr));
        }
        return true;
    }

    void *from_native(size_t size, DeviceIndex device, cudaStream_t stream) {
        try {
            return native_.raw_alloc_with_stream(size, stream);
        } catch (const c10::OutOfMemoryError &) {
            shrink_pools(NO_POOL);
            check(stratapool_framework_release_deferred());
            size_t released = 0;
            check(stratapool_trim_device_to(device, 0, &released));
            if (released == 0) throw;
            return native_.raw_alloc_with_stream(size, stream);
        }
    }

    // The fraction is not made the pool's limit, which would bind CuPy and other users too.
    size_t allowance(DeviceIndex device) {
        auto &bytes = allowances_.at(device);
        if (C10_UNLIKELY(bytes == UNKNOWN)) {
            const double fraction = native_.getMemoryFraction(device);
            const auto total = [&] { return native_.getMemoryInfo(device).second; };
            bytes = fraction >= 1 ? SIZE_MAX : std::max<size_t>(fraction * total(), 1);
        }
        return bytes;
    }

    bool fits_fraction(const Block &block) {
        const size_t most = allowance(block.device);
        return most == SIZE_MAX ||
               ledger.allocated_bytes(block.device) + rounded(block.requested) <= most;
    }

    std::string over(DeviceIndex device) {
        using c10::CachingAllocator::format_size;
        return c10::str(format_size(allowance(device)), " allowed by the memory fraction, and ",
                        format_size(ledger.allocated_bytes(device)), " is allocated");
    }

    void shrink_pools(MempoolId_t only) {
        pools.shrink(only, [&](const Pool &pool, void *chunk) {
            ledger.remove_chunk(pool.device, chunk);
            check(stratapool_framework_free_when_idle(chunk));
        });
    }

    // The pool has already used all the idle memory that it knows of.
    void make_room() {
        // One of these frees the tensors that other processes have let go of.
        auto &callbacks = *c10::FreeCudaMemoryCallbacksRegistry();
        for (const auto &name : callbacks.Keys()) callbacks.Create(name)->Execute();
        shrink_pools(NO_POOL);
        if (!pools.is_routing()) native_.emptyCache();
    }

    // Takes a free block of a MemPool that was made with `use_on_oom`.
    void *borrow(const Block &wanted) {
        const auto has_room = [&](const SegmentInfo &segment) {
            return segment.stream == wanted.stream &&
                   std::any_of(segment.blocks.begin(), segment.blocks.end(), [&](auto &block) {
                       return !block.active && block.size >= wanted.requested;
                   });
        };
        for (const auto &pool : pools.all()) {
            if (!pool->lends || !pool->is_in_use || pool->device != wanted.device) continue;
            const auto segments = native_.snapshot(pool->id, false).segments;
            if (std::none_of(segments.begin(), segments.end(), has_room)) continue;
            const auto is_here = [thread = std::this_thread::get_id()](cudaStream_t) {
                return thread == std::this_thread::get_id();
            };
            native_.beginAllocateToPool(pool->device, pool->id, is_here);
            const auto leave = c10::make_scope_exit([&] {
                native_.endAllocateToPool(pool->device, pool->id);
                native_.releasePool(pool->device, pool->id);
            });
            return native_.raw_alloc_with_stream(wanted.requested, wanted.stream);
        }
        return nullptr;
    }

    [[noreturn]] void fail(const Block &block, const std::string &reason) {
        const auto [free, total] = native_.getMemoryInfo(block.device);
        ledger.with_history([&, free = free](History &history) {
            Place place = block.place();
            place.address = free;
            history.note(TraceEntry::OOM, place, block.context);
        });
        ledger.with_stats(block.device, [&](DeviceStats &stats) {
            stats.num_ooms++;
            c10::reportOutOfMemoryToProfiler(block.requested, stats.allocated_bytes[0].current,
                                             stats.reserved_bytes[0].current,
                                             c10::Device(c10::kCUDA, block.device));
        });
        // An observer may take the GIL, and a snapshot.
        std::unique_lock lock(observers_mutex_);
        const auto observers = observers_;
        lock.unlock();
        for (const auto &observer : observers) {
            observer(block.device, block.requested, std::min(total, allowance(block.device)), free);
        }
        TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ",
                         c10::CachingAllocator::format_size(block.requested),
                         ". stratapool: ", reason);
    }

    CUDAAllocator &native_;
    const bool keeps_segments_;
    // The bytes that each device's memory fraction allows.
    std::array<std::atomic<size_t>, C10_COMPILE_TIME_MAX_GPUS> allowances_{};
    std::mutex observers_mutex_;
    std::vector<OutOfMemoryObserver> observers_;
};

}  // namespace stratapool
