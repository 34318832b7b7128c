// Stream-ordered allocation, captures and explicit pools.
#include "common.h"

CUresult cuMemAllocAsync_ptsz(CUdeviceptr* block, size_t size, CUstream stream);
CUresult cuMemFreeAsync_ptsz(CUdeviceptr block, CUstream stream);

static const size_t SIZE = 4 * MIB;
static CUdeviceptr result;

static void start(void) {
  enter(0);
  prepare_holds();
  result = on_device(SIZE);
}

// Holds a stream, and has it read a block of ones after that.
static void read_late(CUdeviceptr block, CUstream stream) {
  hold(stream, BRIEFLY);
  OK(cuMemcpyDtoDAsync(result, block, SIZE, stream));
}

// Spoils the late read, if the block is reused too early.
static void write_new_blocks(CUstream stream) {
  OK(cuMemsetD8Async(on_stream(SIZE, stream), 2, SIZE, stream));
  OK(cuMemsetD8Async(on_device(SIZE), 2, SIZE, stream));
  OK(cuStreamSynchronize(stream));
}

static void check_late_read(void) {
  OK(cuCtxSynchronize());
  EXPECT(holds(result, SIZE, 1, NULL));
}

static void one_stream(void) {
  start();
  CUstream stream = new_stream();
  CUdeviceptr block = on_stream(SIZE, stream);
  fill(block, SIZE, 1, stream);
  hold(stream, UNTIL_RELEASED);
  OK(cuMemcpyDtoDAsync(result, block, SIZE, stream));
  OK(cuMemFreeAsync(block, stream));
  CUdeviceptr next = on_stream(SIZE, stream);
  EXPECT(is_held() && (next == block || !is_pooled()));
  OK(cuMemsetD8Async(next, 2, SIZE, stream));
  release();
  check_late_read();
}

static void across_streams(void) {
  start();
  CUstream maker = new_stream(), user = new_stream(), third = new_stream();
  CUdeviceptr block = on_stream(SIZE, maker);
  CUevent made;
  OK(cuEventCreate(&made, CU_EVENT_DISABLE_TIMING));
  OK(cuMemsetD8Async(block, 1, SIZE, maker));
  OK(cuEventRecord(made, maker));
  OK(cuStreamWaitEvent(user, made, 0));
  read_late(block, user);
  OK(cuMemFreeAsync(block, user));
  write_new_blocks(maker);
  write_new_blocks(third);
  check_late_read();
}

// The next stream is likely to get the handle of the destroyed one.
static void destroyed_stream(void) {
  start();
  CUstream old = new_stream();
  CUdeviceptr block = on_stream(SIZE, old), lasting = on_stream(SIZE, old);
  fill(block, SIZE, 1, old);
  read_late(block, old);
  OK(cuMemFreeAsync(block, old));
  OK(cuStreamDestroy(old));
  CUstream next = new_stream();
  write_new_blocks(next);
  check_late_read();
  OK(cuStreamDestroy(next));
  OK(cuMemFreeAsync(lasting, NULL));
}

static void* write_on_own_stream(void* unused) {
  OK(cuCtxSetCurrent(context));
  CUdeviceptr block;
  OK(cuMemAllocAsync_ptsz(&block, SIZE, NULL));
  fill(block, SIZE, 2, CU_STREAM_PER_THREAD);
  write_new_blocks(CU_STREAM_PER_THREAD);
  return unused;
}

static void* free_on_own_stream(void* unused) {
  OK(cuCtxSetCurrent(context));
  CUdeviceptr block;
  OK(cuMemAllocAsync_ptsz(&block, SIZE, NULL));
  fill(block, SIZE, 1, CU_STREAM_PER_THREAD);
  read_late(block, CU_STREAM_PER_THREAD);
  OK(cuMemFreeAsync_ptsz(block, NULL));
  return unused;
}

static void per_thread(void) {
  start();
  free_on_own_stream(NULL);
  on_another_thread(write_on_own_stream, NULL);
  check_late_read();
  fill(result, SIZE, 0, NULL);
  on_another_thread(free_on_own_stream, NULL);
  on_another_thread(write_on_own_stream, NULL);
  check_late_read();
}

static void mixed_frees(void) {
  start();
  CUstream stream = new_stream(), other = new_stream();
  CUdeviceptr ordered = on_stream(SIZE, stream), classic = on_device(SIZE);
  fill(ordered, SIZE, 3, stream);
  OK(cuMemFree(ordered));
  fill(classic, SIZE, 1, stream);
  read_late(classic, stream);
  OK(cuMemFreeAsync(classic, stream));
  write_new_blocks(other);
  check_late_read();
}

static void allocation_in_capture(void) {
  start();
  CUstream stream = new_stream();
  OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  CUdeviceptr scratch = on_stream(SIZE, stream), kept = on_stream(SIZE, stream);
  OK(cuMemsetD8Async(scratch, 6, SIZE, stream));
  OK(cuMemcpyDtoDAsync(kept, scratch, SIZE, stream));
  OK(cuMemFreeAsync(scratch, stream));
  end_and_launch(stream);
  EXPECT(holds(kept, SIZE, 6, stream));
  OK(cuMemFreeAsync(kept, stream));
}

static void* allocate_and_free(void* unused) {
  OK(cuCtxSetCurrent(context));
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  OK(cuThreadExchangeStreamCaptureMode(&mode));
  OK(cuMemFree(on_device(SIZE)));
  OK(cuMemFreeHost(on_host(SIZE, 0)));
  OK(cuThreadExchangeStreamCaptureMode(&mode));
  EXPECT(mode == CU_STREAM_CAPTURE_MODE_RELAXED);
  return unused;
}

static void free_during_capture(void) {
  start();
  for (unsigned flags = CU_STREAM_DEFAULT; flags <= CU_STREAM_NON_BLOCKING; flags++) {
    CUstream stream;
    OK(cuStreamCreate(&stream, flags));
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(cuMemsetD8Async(result, 8 + flags, SIZE, stream));
    allocate_and_free(NULL);
    on_another_thread(allocate_and_free, NULL);
    end_and_launch(stream);
    EXPECT(holds(result, SIZE, 8 + flags, stream));
  }
}

static void* free_in_relaxed_mode(void* block) {
  OK(cuCtxSetCurrent(context));
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
  OK(cuThreadExchangeStreamCaptureMode(&mode));
  OK(cuMemFree((uintptr_t)block));
  return NULL;
}

// The whole context cannot be waited for during a capture, but the block is in use all the same.
static void busy_free_during_capture(void) {
  start();
  CUstream busy = new_stream(), captured = new_stream(), other = new_stream();
  CUdeviceptr block = on_device(SIZE), target = on_device(SIZE);
  fill(block, SIZE, 1, busy);
  read_late(block, busy);
  OK(cuStreamBeginCapture(captured, CU_STREAM_CAPTURE_MODE_RELAXED));
  OK(cuMemsetD8Async(target, 8, SIZE, captured));
  on_another_thread(free_in_relaxed_mode, (void*)block);
  write_new_blocks(other);
  end_and_launch(captured);
  check_late_read();
}

// It makes one stream-ordered allocation from the default pool, and two from its own.
static void explicit_pool(void) {
  start();
  CUmemPoolProps properties = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                               .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE}};
  CUmemoryPool pool;
  OK(cuMemPoolCreate(&pool, &properties));
  CUdeviceptr blocks[3];
  OK(cuMemAllocFromPoolAsync(&blocks[0], SIZE, pool, NULL));
  OK(cuDeviceSetMemPool(0, pool));
  blocks[1] = on_stream(SIZE, NULL);
  OK(cuDeviceSetMemPool(0, default_pool()));
  blocks[2] = on_stream(SIZE, NULL);
  EXPECT(figure(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT) == 2 * SIZE);
  EXPECT(figure(default_pool(), CU_MEMPOOL_ATTR_USED_MEM_CURRENT) == SIZE);
  for (size_t i = 0; i < COUNT(blocks); i++) fill(blocks[i], SIZE, i, NULL);
  for (size_t i = 0; i < COUNT(blocks); i++) {
    EXPECT(holds(blocks[i], SIZE, i, NULL));
    OK(cuMemFreeAsync(blocks[i], NULL));
  }
  OK(cuCtxSynchronize());
  EXPECT(figure(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT) == 0);
  OK(cuMemPoolDestroy(pool));
}

// Leaves a capture under way, on a stream that has a live block and a freed one.
static CUstream capture_beside_blocks(CUdeviceptr* live) {
  CUstream stream = new_blocking_stream();
  *live = on_stream(SIZE, stream);
  OK(cuMemFreeAsync(on_stream(SIZE, stream), stream));
  fill(*live, SIZE, 1, stream);
  OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  OK(cuMemsetD8Async(*live, 2, SIZE, stream));
  return stream;
}

// A capture that lingered would forbid the legacy stream, and any wait for the whole context.
static void check_no_capture_lingers(void) {
  use_each_kind();
  OK(cuCtxSynchronize());
  CUstream stream = new_stream();
  CUdeviceptr unused = on_device(SIZE);
  hold(stream, BRIEFLY);
  OK(cuMemFree(unused));
  EXPECT(!is_held() || !frees_wait());
  OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  OK(cuMemsetD8Async(result, 3, SIZE, stream));
  end_and_launch(stream);
  EXPECT(holds(result, SIZE, 3, stream));
}

static void capture_ends_with_its_stream(void) {
  start();
  CUdeviceptr live;
  OK(cuStreamDestroy(capture_beside_blocks(&live)));
  EXPECT(holds(live, SIZE, 1, NULL));
  check_no_capture_lingers();
  OK(cuMemFreeAsync(live, NULL));
}

static void capture_ends_with_a_reset(void) {
  start();
  CUdeviceptr live;
  capture_beside_blocks(&live);
  OK(cuDevicePrimaryCtxReset(0));
  start();
  check_no_capture_lingers();
}

MAIN(CASE(one_stream), CASE(across_streams), CASE(destroyed_stream), CASE(per_thread),
     CASE(mixed_frees), CASE(allocation_in_capture), CASE(free_during_capture),
     CASE(busy_free_during_capture), CASE(explicit_pool), CASE(capture_ends_with_its_stream),
     CASE(capture_ends_with_a_reset))
