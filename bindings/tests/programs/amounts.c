// How much memory is held, and what the diagnostics see.
#include "common.h"

static const size_t SIZE = 64 * MIB;

// Prints how many tenths of a second the driver's memory outlasts its free, with no call to the
// pool.
static void idle(void) {
  enter(0);
  CUdeviceptr device = on_device(SIZE);
  unsigned char* host = on_host(SIZE, 0);
  OK(cuMemFree(device));
  OK(cuMemFreeHost(host));
  int tenths = 0;
  for (; driver_knows(device + SIZE / 2) || driver_knows((uintptr_t)host + SIZE / 2); tenths++) {
    if (tenths == 150) break;
    usleep(100000);
  }
  printf("%d\n", tenths);
  use_each_kind();
}

static CUresult create_page(size_t size) {
  CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                    .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE}};
  CUmemGenericAllocationHandle page;
  return cuMemCreate(&page, size, &properties, 0);
}

// Leaves the device 1 GiB, and allocates and frees most of that. Returns how much.
static size_t crowd_the_device(void) {
  enter(0);
  size_t free, total;
  OK(cuMemGetInfo(&free, &total));
  OK(create_page((free - 1024 * MIB) / (2 * MIB) * (2 * MIB)));
  OK(cuMemFree(on_device(768 * MIB)));
  return 768 * MIB;
}

static void refused_page(void) {
  size_t size = crowd_the_device();
  OK(create_page(size));
  EXPECT(create_page(size) == CUDA_ERROR_OUT_OF_MEMORY);
  CUdeviceptr block;
  EXPECT(cuMemAlloc(&block, size) == CUDA_ERROR_OUT_OF_MEMORY);
  EXPECT(cuMemAllocAsync(&block, size, NULL) == CUDA_ERROR_OUT_OF_MEMORY);
  use_each_kind();
}

static void refused_pool(void) {
  size_t size = crowd_the_device();
  CUmemPoolProps properties = {.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                               .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE}};
  CUmemoryPool pool;
  CUdeviceptr block;
  OK(cuMemPoolCreate(&pool, &properties));
  OK(cuMemAllocFromPoolAsync(&block, size, pool, NULL));
}

static void refused_to_another_context(void) {
  enter(0);
  CUcontext other = new_context();
  size_t size = crowd_the_device();
  OK(cuCtxSetCurrent(other));
  on_device(size);
}

// Prints how many blocks of each kind it gets, of four. Each can be had again after its free.
static void limits(void) {
  enter(0);
  for (int round = 0; round < 2; round++) {
    CUdeviceptr device[4];
    void* host[4];
    int devices = 0, hosts = 0;
    CUresult status = CUDA_SUCCESS;
    while (devices < 4 && !(status = cuMemAlloc(&device[devices], SIZE))) devices++;
    EXPECT(devices == 4 || status == CUDA_ERROR_OUT_OF_MEMORY);
    while (hosts < 4 && !(status = cuMemAllocHost(&host[hosts], SIZE))) hosts++;
    EXPECT(hosts == 4 || status == CUDA_ERROR_OUT_OF_MEMORY);
    printf("%d device, %d pinned\n", devices, hosts);
    while (devices > 0) OK(cuMemFree(device[--devices]));
    while (hosts > 0) OK(cuMemFreeHost(host[--hosts]));
  }
}

// Under a limit of one block, the second request must wait for the first block's work.
static void waits_at_limit(void) {
  enter(0);
  prepare_holds();
  CUstream stream = new_stream();
  CUdeviceptr block = on_device(SIZE);
  hold(stream, BRIEFLY);
  OK(cuMemsetD8Async(block, 1, KIB, stream));
  OK(cuMemFree(block));
  on_device(SIZE);
  EXPECT(!is_held());
}

static void each_kind(void) {
  enter(0);
  use_each_kind();
}

static void leaks(void) {
  each_kind();
  on_device(3 * MIB);
  on_host(5 * MIB, 0);
}

// A wrong program, whose mistake stays within the driver's own padding.
static void overrun(void) {
  enter(0);
  CUdeviceptr block = on_device(1000);
  OK(cuMemsetD8(block + 1000, 1, 4));
  OK(cuMemFree(block));
  OK(cuCtxSynchronize());
  use_each_kind();
}

static void capture_and_launch(CUstream stream, void (*work)(CUstream)) {
  OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  work(stream);
  end_and_launch(stream);
}

static void do_nothing(CUstream stream) { (void)stream; }

static void use_scratch(CUstream stream) { OK(cuMemFreeAsync(on_stream(SIZE, stream), stream)); }

// A graph's memory is the driver's, so the pool's idle memory would be held beside it.
static void room_for_a_graph(void) {
  enter(0);
  CUstream stream = new_stream();
  CUdeviceptr live = on_stream(MIB, stream), idle = on_stream(SIZE, stream);
  OK(cuMemFreeAsync(idle, stream));
  fill(live, MIB, 1, stream);
  capture_and_launch(stream, do_nothing);
  EXPECT(driver_knows(idle + SIZE / 2) || !is_pooled());
  capture_and_launch(stream, use_scratch);
  EXPECT(!driver_knows(idle + SIZE / 2) || !is_pooled());
  EXPECT(holds(live, MIB, 1, stream));
}

// An event on the legacy stream would put the second blocking stream behind the held one.
static void release_beside_a_held_stream(void) {
  enter(0);
  prepare_holds();
  CUstream held = new_blocking_stream(), other = new_blocking_stream();
  CUdeviceptr target = on_device(MIB), freed = on_stream(SIZE, NULL);
  fill(target, MIB, 1, other);
  OK(cuMemFreeAsync(freed, NULL));
  hold(held, UNTIL_RELEASED);
  usleep(500000);
  fill(target, MIB, 2, other);
  EXPECT(is_held());
  release();
  OK(cuCtxSynchronize());
  for (int tenths = 0; tenths < 50 && driver_knows(freed + SIZE / 2); tenths++) usleep(100000);
  EXPECT(!driver_knows(freed + SIZE / 2));
}

// Under a limit of 64 MiB, the last two blocks do not fit. Each takes the calls for device memory.
static void too_much(void) {
  enter(0);
  const size_t size = 6 * MIB;
  CUstream stream = new_stream();
  CUdeviceptr full = on_device(SIZE), blocks[] = {on_device(size), on_stream(size, stream)};
  unsigned char *pinned = on_host(size, 0), *pageable = malloc(size);
  OK(cuStreamSynchronize(stream));
  for (size_t at = 0; at < COUNT(blocks); at++) {
    CUdeviceptr block = blocks[at], start;
    unsigned type;
    size_t length;
    OK(cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, block + 1));
    OK(cuMemGetAddressRange(&start, &length, block + 1));
    EXPECT(type == CU_MEMORYTYPE_DEVICE && start == block && length == size);
    fill(block, size, 1, stream);
    OK(cuMemcpyDtoDAsync(full, block, size, stream));
    EXPECT(holds(full, size, 1, stream));
    memset(pageable, 2, size);
    OK(cuMemcpyHtoDAsync(block, pageable, size, stream));
    OK(cuMemcpyDtoDAsync(blocks[1 - at], block, size, stream));
    OK(cuMemcpyDtoHAsync(pinned, blocks[1 - at], size, stream));
    OK(cuStreamSynchronize(stream));
    EXPECT(is_all(pinned, size, 2));
  }
  CUipcMemHandle handle;
  EXPECT((cuIpcGetMemHandle(&handle, blocks[0]) == CUDA_SUCCESS) != is_pooled());
  free(pageable);
}

MAIN(CASE(too_much), CASE(idle), CASE(refused_page), CASE(refused_pool), CASE(refused_to_another_context),
     CASE(limits), CASE(waits_at_limit), CASE(each_kind), CASE(leaks), CASE(overrun),
     CASE(room_for_a_graph), CASE(release_beside_a_held_stream))
