// As much of the CUDA runtime as PyTorch's allocators use. NVIDIA's own needs private tables of the
// driver, which the simulated one lacks. The two interfaces share their handles and most error
// codes.

#include <cuda.h>
#include <cuda_runtime_api.h>

static thread_local int current = 0;

static void enter() {
    CUcontext context;
    cuInit(0);
    cuDevicePrimaryCtxRetain(&context, current);
    cuCtxSetCurrent(context);
}

#define DRIVER(call)                       \
    {                                      \
        return enter(), cudaError_t(call); \
    }

cudaError_t cudaGetLastError() { return cudaSuccess; }
cudaError_t cudaGetDeviceCount(int *count) {
    return cuInit(0), cudaError_t(cuDeviceGetCount(count));
}
cudaError_t cudaGetDevice(int *device) { return *device = current, cudaSuccess; }
cudaError_t cudaSetDevice(int device) { return current = device, enter(), cudaSuccess; }

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *properties, int device) {
    *properties = {};
    properties->major = 9;
    properties->warpSize = 32;
    properties->multiProcessorCount = 1;
    properties->maxThreadsPerBlock = properties->maxThreadsPerMultiProcessor = 1024;
    return cudaError_t(cuDeviceTotalMem(&properties->totalGlobalMem, device));
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    return *least = 0, *greatest = -1, cudaSuccess;
}

// clang-format off
cudaError_t cudaDeviceSynchronize() DRIVER(cuCtxSynchronize())
cudaError_t cudaMemGetInfo(size_t *free, size_t *total) DRIVER(cuMemGetInfo(free, total))
cudaError_t cudaMalloc(void **out, size_t size) DRIVER(cuMemAlloc((CUdeviceptr *)out, size))
cudaError_t cudaFree(void *it) DRIVER(it ? cuMemFree(CUdeviceptr(it)) : CUDA_SUCCESS)
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *out, unsigned flags, int)
    DRIVER(cuStreamCreate(out, flags))
cudaError_t cudaStreamSynchronize(cudaStream_t it) DRIVER(cuStreamSynchronize(it))
cudaError_t cudaStreamIsCapturing(cudaStream_t it, cudaStreamCaptureStatus *out)
    DRIVER(cuStreamIsCapturing(it, (CUstreamCaptureStatus *)out))
cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode)
    DRIVER(cuThreadExchangeStreamCaptureMode((CUstreamCaptureMode *)mode))
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *out, unsigned flags)
    DRIVER(cuEventCreate(out, flags & ~cudaEventInterprocess))
cudaError_t cudaEventRecord(cudaEvent_t it, cudaStream_t on) DRIVER(cuEventRecord(it, on))
cudaError_t cudaEventQuery(cudaEvent_t it) DRIVER(cuEventQuery(it))
cudaError_t cudaEventSynchronize(cudaEvent_t it) DRIVER(cuEventSynchronize(it))
cudaError_t cudaEventDestroy(cudaEvent_t it) DRIVER(cuEventDestroy(it))
