// A stand-in for libcuda, with two devices and no virtual memory, for the tests that have no GPU.
//
// Device memory is host memory. While a stream is *held*, its events do not pass and its copies do not
// run, until fake_release or a wait for it. Like the real driver, it gives a new stream a destroyed
// one's handle. It aborts on what would crash the real one, or break a capture.

#include <cuda.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

struct CUctx_st {
    int device;
};
struct CUuserObject_st {
    CUhostFn destroy;
    void *data;
};
struct CUgraph_st {
    cuuint64_t id;
    std::vector<CUuserObject_st> objects;
};
struct CUstream_st {
    cuuint64_t id;  // 0 once destroyed
    CUcontext context;
    CUgraph capture;
};
struct CUevent_st {
    cuuint64_t stream;
};

namespace {

CUctx_st primaries[] = {{0}, {1}}, secondary = {0};
// The two default streams wait for each other, so they share an id.
CUstream_st streams[64], legacy = {1, nullptr, nullptr}, per_thread = legacy;
cuuint64_t last_id = 1;
int contexts_made = 0;
bool shut_down = false, record_fails = false;
std::mutex lock;
// The work that is queued on each held stream.
auto &held = *new std::map<cuuint64_t, std::vector<std::function<void()>>>;
auto &mappings = *new std::map<void *, size_t>;
thread_local CUcontext current, outer;

void forbid(bool misuse, const char *what) {
    if (misuse) {
        std::fprintf(stderr, "misuse of the driver: %s\n", what);
        std::abort();
    }
}

CUstream live(CUstream stream) {
    if (reinterpret_cast<size_t>(stream) <= 2) {
        return stream == CU_STREAM_PER_THREAD ? &per_thread : &legacy;
    }
    forbid(stream->id == 0, "a destroyed stream");
    return stream;
}

int setting(const char *name, int otherwise) {
    const char *text = std::getenv(name);
    return text ? std::atoi(text) : otherwise;
}

CUresult map(void **start, size_t len) {
    *start = mmap(nullptr, len, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    mappings[*start] = len;
    return *start == MAP_FAILED ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

void unmap(void *start) {
    munmap(start, mappings.at(start));
    mappings.erase(start);
}

bool is_mapped(const void *address) {
    auto next = mappings.upper_bound(const_cast<void *>(address));
    return next != mappings.begin() && (--next, address < (char *)next->first + next->second);
}

void finish(cuuint64_t stream) {
    for (auto &work : held[stream]) work();
    held.erase(stream);
}

// A copy of pageable memory waits for its stream. A captured one never runs.
void copy(void *to, const void *from, size_t len, CUstream s) {
    if (live(s)->capture || len == 0) return;
    if (held.count(live(s)->id) && is_mapped(to) && is_mapped(from)) {
        return held[live(s)->id].push_back([=] { std::memcpy(to, from, len); });
    }
    finish(live(s)->id);
    std::memcpy(to, from, len);
}

}  // namespace

#define CALL(signature, ...)                               \
    extern "C" CUresult signature {                        \
        const std::lock_guard<std::mutex> guard(lock);     \
        forbid(shut_down, "a call after its exit handler"); \
        __VA_ARGS__;                                       \
        return CUDA_SUCCESS;                               \
    }

CALL(fake_hold(CUstream s), held[live(s)->id])
CALL(fake_release(), while (!held.empty()) finish(held.begin()->first))
CALL(fake_fail_next_record(), record_fails = true)
CALL(fake_contexts_made(int *count), *count = contexts_made)
CALL(fake_secondary_context(CUcontext *c), *c = &secondary)

CALL(cuInit(unsigned), static int once = std::atexit([] { shut_down = true; });
     return CUresult(once + setting("FAKE_INIT_RESULT", 0)))
CALL(cuDeviceGetCount(int *count), *count = setting("FAKE_DEVICES", 2))
CALL(cuDeviceGet(CUdevice *device, int ordinal), *device = ordinal)
CALL(cuDeviceGetAttribute(int *value, CUdevice_attribute, CUdevice), *value = 0)
CALL(cuDeviceTotalMem(size_t *bytes, CUdevice), *bytes = size_t(1) << 30)

CALL(cuDevicePrimaryCtxRetain(CUcontext *c, CUdevice d), *c = &primaries[d]; contexts_made++)
CALL(cuDevicePrimaryCtxRelease(CUdevice), )
CALL(cuCtxGetCurrent(CUcontext *c), *c = current)
CALL(cuCtxSetCurrent(CUcontext c), current = c)
CALL(cuCtxPushCurrent(CUcontext c), outer = current; current = c)
CALL(cuCtxPopCurrent(CUcontext *c), *c = current; current = outer)
CALL(cuCtxGetDevice(CUdevice *device), *device = current->device)
CALL(cuCtxSynchronize(), )
CALL(cuCtxEnablePeerAccess(CUcontext, unsigned), )
CALL(cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *), )

CALL(cuMemAlloc(CUdeviceptr *start, size_t len), return map(reinterpret_cast<void **>(start), len))
CALL(cuMemHostAlloc(void **start, size_t len, unsigned), return map(start, len))
CALL(cuMemFree(CUdeviceptr start), unmap((void *)start))
CALL(cuMemFreeHost(void *start), unmap(start))
CALL(cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t len, CUstream s),
     copy((void *)to, (void *)from, len, s))
CALL(cuMemcpyHtoDAsync(CUdeviceptr to, const void *from, size_t len, CUstream s),
     copy((void *)to, from, len, s))
CALL(cuMemcpyDtoHAsync(void *to, CUdeviceptr from, size_t len, CUstream s),
     copy(to, (void *)from, len, s))
CALL(cuPointerGetAttributes(unsigned, CUpointer_attribute *, void **kinds, CUdeviceptr address),
     *(unsigned *)*kinds = is_mapped((void *)address))

CALL(cuStreamCreate(CUstream *s, unsigned), *s = streams; while ((*s)->id != 0) ++*s;
     **s = {++last_id, current, nullptr})
CALL(cuStreamDestroy(CUstream s), live(s)->id = 0)
CALL(cuStreamSynchronize(CUstream s), finish(live(s)->id))
CALL(cuStreamWaitEvent(CUstream s, CUevent e, unsigned), live(s);
     if (held.count(e->stream)) held[live(s)->id])
CALL(cuStreamGetCtx(CUstream s, CUcontext *c), *c = live(s)->context)
CALL(cuStreamGetId(CUstream s, unsigned long long *id), *id = live(s)->id;
     forbid(live(s)->capture, "the id of a capturing stream"))

CALL(cuEventCreate(CUevent *e, unsigned), *e = new CUevent_st{0})
CALL(cuEventDestroy(CUevent e), delete e)
CALL(cuEventRecord(CUevent e, CUstream s),
     if (std::exchange(record_fails, false)) return CUDA_ERROR_OUT_OF_MEMORY;
     e->stream = held.count(live(s)->id) ? live(s)->id : 0)
CALL(cuEventSynchronize(CUevent e), finish(e->stream))
CALL(cuEventQuery(CUevent e), if (held.count(e->stream)) return CUDA_ERROR_NOT_READY)

CALL(cuStreamBeginCapture(CUstream s, CUstreamCaptureMode),
     live(s)->capture = new CUgraph_st{++last_id, {}})
CALL(cuStreamEndCapture(CUstream s, CUgraph *graph), *graph = std::exchange(live(s)->capture, nullptr))
CALL(cuStreamIsCapturing(CUstream s, CUstreamCaptureStatus *status),
     *status = CUstreamCaptureStatus(live(s)->capture != nullptr))
CALL(cuStreamGetCaptureInfo_v2(CUstream s, CUstreamCaptureStatus *status, cuuint64_t *id,
                               CUgraph *graph, const CUgraphNode **, size_t *),
     *status = CU_STREAM_CAPTURE_STATUS_ACTIVE; *graph = live(s)->capture; *id = (*graph)->id)
CALL(cuUserObjectCreate(CUuserObject *o, void *data, CUhostFn destroy, unsigned, unsigned),
     *o = new CUuserObject_st{destroy, data})
CALL(cuGraphRetainUserObject(CUgraph g, CUuserObject o, unsigned, unsigned), g->objects.push_back(*o))
CALL(cuUserObjectRelease(CUuserObject o, unsigned), delete o)
CALL(cuGraphDestroy(CUgraph g), for (auto &object : g->objects) object.destroy(object.data); delete g)
