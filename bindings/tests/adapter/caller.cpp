// Uses the adapter as PyTorch does, with PyTorch's own libc10 and libc10_cuda.

#include <ATen/core/CachingHostAllocator.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <cuda.h>
#include <sys/wait.h>
#include <torch/headeronly/version.h>
#include <unistd.h>

#include <cassert>
#include <cstring>
#include <map>

#include "stratapool.h"

using namespace c10::cuda::CUDACachingAllocator;
using c10::DataPtr;
using c10::cuda::CUDAStream;

extern "C" bool stratapool_torch_install(bool keeps_segments);
extern "C" CUresult simHold(CUstream), simRelease();

// These two are in a library that is too large to fetch.
static at::HostAllocator *host_allocator;
at::HostAllocator *at::getHostAllocator(DeviceType) { return host_allocator; }
void at::setHostAllocator(DeviceType, HostAllocator *it, uint8_t) { host_allocator = it; }

struct EmptyHostAllocator : at::HostAllocator {
    DataPtr allocate(size_t) override { return {}; }
    void copy_data(void *, const void *, size_t) const override {}
    bool record_event(void *, void *, c10::Stream) override { return false; }
    void empty_cache() override {}
    at::HostStats get_stats() override { return {}; }
    void reset_accumulated_stats() override {}
    void reset_peak_stats() override {}
};

namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*)(DeviceIndex));
}

constexpr size_t MIB = 1 << 20;
constexpr c10::MempoolId_t POOL{0, 7};

static void start(bool keeps_segments = false) {
    assert(stratapool_torch_install(keeps_segments));
    init(c10::cuda::device_count());
}

static DataPtr take(size_t size) { return c10::GetAllocator(c10::kCUDA)->allocate(size); }
static size_t allocated() { return getDeviceStats(0).allocated_bytes[0].current; }
static size_t reserved() { return getDeviceStats(0).reserved_bytes[0].current; }
static CUDAStream new_stream() { return c10::cuda::getStreamFromPool(); }

static bool is_pooled(const DataPtr &data) {
    stratapool_allocation block;
    return stratapool_locate(data.get(), &block) == STRATAPOOL_STATUS_OK;
}

static std::string failure_of(size_t size) {
    try {
        take(size);
    } catch (const c10::OutOfMemoryError &error) {
        return error.what_without_backtrace();
    }
    return "";
}

// What a graph does round its capture. It stays a user of the pool.
template <class Body>
static void capture(CUDAStream stream, Body body) {
    const c10::cuda::CUDAStreamGuard guard(stream);
    CUgraph graph;
    beginAllocateToPool(0, POOL, [=](cudaStream_t it) { return it == stream; });
    assert(!cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    body();
    assert(!cuStreamEndCapture(stream, &graph) && !cuGraphDestroy(graph));
    endAllocateToPool(0, POOL);
}

static void late() {
    init(c10::cuda::device_count());
    DataPtr early = take(MIB);
    assert(stratapool_torch_install(false) && name() == "stratapool");
    DataPtr later = take(1000);
    assert(!is_pooled(early) && is_pooled(later) && allocated() == MIB + 1024);
    recordStream(early, new_stream());
    early.clear();
    later.clear();
    emptyCache();
    assert(reserved() == 0 && getDeviceStats(0).allocation[0].freed == 2);
}

static void late_peer() {
    init(c10::cuda::device_count());
    const c10::cuda::CUDAGuard second(1);
    const DataPtr early = take(MIB);
    assert(stratapool_torch_install(false));
    const DataPtr later = (c10::cuda::CUDAGuard(0), take(MIB));
    assert(is_pooled(later) && later.device().index() == 0);
    assert(!cudaSetDevice(1));
    assert(!cuMemsetD8(CUdeviceptr(later.get()), 1, MIB) && !cuCtxSynchronize());
}

static void streams() {
    start();
    const CUDAStream side = new_stream();
    DataPtr block = take(8 * MIB);
    void *const address = block.get();
    recordStream(block, side);
    simHold(side);
    block.clear();
    assert(take(8 * MIB).get() != address);
    simRelease();
    emptyCache();
    for (int turn = 0; turn < 4; turn++) {
        const c10::cuda::CUDAStreamGuard guard(new_stream());
        take(256 * MIB);
        c10::cuda::device_synchronize();
    }
    assert(reserved() == 256 * MIB);
}

static void graphs() {
    start();
    const CUDAStream stream = new_stream(), side = new_stream();
    DataPtr output;
    void *scratch = nullptr;
    capture(stream, [&] {
        DataPtr shared = take(64 * MIB);
        scratch = shared.get();
        output = take(100);
        recordStream(shared, side);
        shared.clear();
        assert(take(64 * MIB).get() != scratch);
    });
    c10::cuda::device_synchronize();
    emptyCache();
    const size_t held = reserved();
    assert(held >= 130 * MIB && take(64 * MIB).get() != scratch);
    emptyCache();
    capture(stream, [&] { DataPtr both[] = {take(60 * MIB), take(60 * MIB)}; });
    assert(reserved() == held && getPoolUseCount(0, POOL) == 2);
    releasePool(0, POOL);
    releasePool(0, POOL);
    emptyCache();
    assert(snapshot(POOL).segments.size() == 1);
#if TORCH_VERSION_MINOR >= 13
    assert(getDeviceStats(0).reserved_bytes_by_private_pools.at(POOL)[0].current == 2 * MIB);
#endif
    output.clear();
    emptyCache();
    assert(reserved() == 0);
}

static void checkpoints() {
    start();
    const CUDAStream stream = new_stream();
    DataPtr first, second, stale;
    capture(stream, [&] {
        take(40 * MIB);
        first = take(3 * MIB);
        second = take(5 * MIB);
        first.clear();
    });
    void *const address = second.get();
    const auto state = getCheckpointState(0, POOL);
    second.clear();
    capture(stream, [&] { stale = take(20 * MIB); });
    assert(!checkPoolLiveAllocations(0, POOL, {address}));
    const CheckpointDelta delta = setCheckpointPoolState(0, state);
    assert(delta.ptrs_freed == std::vector{stale.release_context()});
    assert(delta.dataptrs_allocd.size() == 1 && delta.dataptrs_allocd[0].get() == address);
    assert(checkPoolLiveAllocations(0, POOL, {address}) && allocated() == 5 * MIB);
#if TORCH_VERSION_MINOR >= 13
    capture(stream, [&] {
        DataPtr used_elsewhere = take(64 * MIB);
        void *const pending = used_elsewhere.get(), *const spare = take(MIB).get();
        recordStream(used_elsewhere, new_stream());
        used_elsewhere.clear();
        get()->allocateWithAddress(MIB, spare);
        assert(take(64 * MIB).get() != pending);
    });
#endif
}

static void running_out() {
    start();
    int told = 0;
    attachOutOfMemoryObserver([&](int64_t, size_t, size_t, size_t) { told++; });
    assert(stratapool_set_device_limit(0, 64 * MIB) == STRATAPOOL_STATUS_OK);
    capture(new_stream(), [] { take(50 * MIB); });
    assert(failure_of(50 * MIB).starts_with("CUDA out of memory. Tried to allocate 50.00 MiB"));
    releasePool(0, POOL);
    assert(failure_of(50 * MIB).empty());
    setMemoryFraction(double(16 * MIB) / get()->getMemoryInfo(0).second, 0);
    assert(failure_of(17 * MIB).find("fraction") != std::string::npos && failure_of(MIB).empty());
    assert(told == 2 && getDeviceStats(0).num_ooms == 2);
}

// As NCCL follows them: each fixed segment is announced once, and withdrawn while it is still
// there.
static void follow_segments(bool are_fixed) {
    start(are_fixed);
    std::map<size_t, size_t> fixed;
    int64_t mapped = 0;
    attachAllocatorTraceTracker([&](const TraceEntry &event) {
        stratapool_allocation block;
        if (event.action_ == TraceEntry::SEGMENT_MAP) mapped += event.size_;
        if (event.action_ == TraceEntry::SEGMENT_UNMAP) mapped -= event.size_;
        if (event.action_ == TraceEntry::SEGMENT_ALLOC) fixed[event.addr_] += event.size_;
        if (event.action_ != TraceEntry::SEGMENT_FREE) return;
        assert(fixed.erase(event.addr_) && !stratapool_locate((void *)event.addr_, &block));
    });
    DataPtr ordinary = take(30 * MIB);
    capture(new_stream(), [] { take(3 * MIB); });
    size_t expandable = 0, live = 0;
    for (const SegmentInfo &segment : snapshot().segments) {
        assert(segment.is_expandable || fixed.at(segment.address) == segment.total_size);
        const bool is_second = are_fixed && segment.owner_private_pool_id == POOL;
        assert(segment.is_expandable || segment.registration_counter == is_second);
        expandable += segment.is_expandable ? segment.total_size : 0;
        live += segment.allocated_size;
    }
    assert(fixed.size() == 1u + are_fixed && live == 30 * MIB);
    assert(expandable == (are_fixed ? 0 : reserved() - 4 * MIB));
    ordinary.clear();
    releasePool(0, POOL);
    emptyCache();
    assert(fixed.empty() && mapped == 0);
}

static void pinned() {
    start();
    const CUDAStream side = new_stream();
    DataPtr block = host_allocator->allocate(66 * MIB);
    char *const address = static_cast<char *>(block.get());
    assert(host_allocator->get_stats().allocated_bytes.current == 66 * MIB);
    assert(host_allocator->record_event(address + 9, block.get_context(), side));
    assert(!host_allocator->record_event(&block, &block, side));
    simHold(side);
    block.clear();
    assert(host_allocator->allocate(66 * MIB).get() != address);
    simRelease();
    c10::cuda::device_synchronize();
    host_allocator->empty_cache();
    const at::HostStats stats = host_allocator->get_stats();
    assert(stats.allocated_bytes.current == 0 && stats.allocated_bytes.peak == 132 * MIB);
}

static void sharing() {
    int ends[2], status;
    struct {
        ptrdiff_t offset;
        char handle[64];
    } message;
    char value = 0;
    assert(!pipe(ends));
    const bool is_receiver = fork() == 0;
    start();
    if (is_receiver) {
        close(ends[1]);
        assert(read(ends[0], &message, sizeof message) == sizeof message);
        c10::cuda::device_synchronize();
        const auto base = getIpcDevPtr(std::string(message.handle, sizeof message.handle));
        assert(!cuMemsetD8(CUdeviceptr(base.get()) + message.offset, 7, 1));
        return;
    }
    DataPtr blocks[2];
    capture(new_stream(), [&] { blocks[0] = take(1), blocks[1] = take(1); });
    const ShareableHandle shared = shareIpcHandle(blocks[1].get());
    message.offset = shared.offset;
    shared.handle.copy(message.handle, sizeof message.handle);
    assert(write(ends[1], &message, sizeof message) > 0 && wait(&status) > 0 && status == 0);
    assert(!cuMemcpyDtoH(&value, CUdeviceptr(blocks[1].get()), 1) && value == 7);
}

int main(int, char **arguments) {
    host_allocator = new EmptyHostAllocator;
    c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex device) { return device == 0; });
    const std::map<std::string, void (*)()> cases{
        {"late", late},
        {"late_peer", late_peer},
        {"streams", streams},
        {"graphs", graphs},
        {"checkpoints", checkpoints},
        {"running_out", running_out},
        {"segments", [] { follow_segments(false); }},
        {"fixed_segments", [] { follow_segments(true); }},
        {"pinned", pinned},
        {"sharing", sharing},
    };
    cases.at(arguments[1])();
}
