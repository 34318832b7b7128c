/* Sends numbers to the GPU on one stream and brings them back on another, all in pooled memory.
 *
 *   cargo build --release -p stratapool-c
 *   cc bindings/c/examples/round_trip.c -Ibindings/c/include -I/usr/local/cuda/include \
 *       -Ltarget/release -lstratapool_c -lcuda -o round_trip
 *   LD_LIBRARY_PATH=target/release ./round_trip
 */

#include <cuda.h>
#include <stdio.h>
#include <stdlib.h>

#include "stratapool.h"

static void pool(stratapool_status status) {
    if (status != STRATAPOOL_STATUS_OK) {
        fprintf(stderr, "stratapool: %s\n", stratapool_last_error());
        exit(1);
    }
}

static void cuda(CUresult result) {
    if (result != CUDA_SUCCESS) {
        fprintf(stderr, "CUDA error %d\n", (int)result);
        exit(1);
    }
}

int main(void) {
    enum { COUNT = 1 << 20, BYTES = COUNT * sizeof(int) };

    void *sent, *received, *on_device;
    pool(stratapool_alloc_pinned(&sent, BYTES, 0));
    pool(stratapool_alloc_pinned(&received, BYTES, 0));
    for (int i = 0; i < COUNT; i++) {
        ((int *)sent)[i] = i;
    }

    /* The pool works in the primary context, as the CUDA runtime does. */
    CUcontext context;
    CUstream upload, download;
    CUevent uploaded;
    cuda(cuDevicePrimaryCtxRetain(&context, 0));
    cuda(cuCtxSetCurrent(context));
    cuda(cuStreamCreate(&upload, CU_STREAM_NON_BLOCKING));
    cuda(cuStreamCreate(&download, CU_STREAM_NON_BLOCKING));
    cuda(cuEventCreate(&uploaded, CU_EVENT_DISABLE_TIMING));

    pool(stratapool_alloc_device(&on_device, BYTES, 0, upload));
    cuda(cuMemcpyAsync((CUdeviceptr)on_device, (CUdeviceptr)sent, BYTES, upload));
    /* The free returns at once, and the memory is reused only after the copy. */
    pool(stratapool_record_stream(sent, upload));
    pool(stratapool_free_host(sent));
    cuda(cuEventRecord(uploaded, upload));
    cuda(cuStreamDestroy(upload));

    cuda(cuStreamWaitEvent(download, uploaded, 0));
    cuda(cuMemcpyAsync((CUdeviceptr)received, (CUdeviceptr)on_device, BYTES, download));
    pool(stratapool_free_device(on_device, download));
    cuda(cuStreamSynchronize(download));

    int right = 0;
    for (int i = 0; i < COUNT; i++) {
        right += ((int *)received)[i] == i;
    }
    printf("%d of %d numbers came back\n", right, COUNT);

    char report[4096];
    pool(stratapool_report(report, sizeof report, NULL));
    fputs(report, stdout);

    size_t released;
    pool(stratapool_free_host(received));
    pool(stratapool_trim(&released));
    printf("trim released %zu bytes\n", released);

    cuda(cuEventDestroy(uploaded));
    cuda(cuStreamDestroy(download));
    return right != COUNT;
}
