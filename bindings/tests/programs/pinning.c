// Host memory that a program asks to have pinned, and may never hand to the GPU.
#include "common.h"

static const size_t SIZE = 4 * MIB;

static bool pins_on_use(void) { return getenv("STRATAPOOL_PIN_ON_USE"); }

static bool is_pinned(const unsigned char* host, size_t size) {
  return driver_knows((uintptr_t)host) && driver_knows((uintptr_t)host + size - 1);
}

// A block that nothing has named yet. It is never freed, so that the next one is new too.
static unsigned char* fresh(unsigned char value) {
  unsigned char* host = on_host(SIZE, 0);
  memset(host, value, SIZE);
  EXPECT(is_pinned(host, SIZE) == !pins_on_use());
  return host;
}

static void scratch(void) {
  enter(0);
  prepare_holds();
  hold(new_stream(), pins_on_use() ? UNTIL_RELEASED : BRIEFLY);
  for (int round = 0; round < 10; round++) OK(cuMemFreeHost(fresh(round)));
  EXPECT(is_held() || !pins_on_use());
  release();
}

static void pinned_from_the_start(void) {
  enter(0);
  EXPECT(is_pinned(on_host(256 * KIB - 1, 0), 256 * KIB - 1));
  EXPECT(is_pinned(on_host(256 * KIB, 0), 256 * KIB) == !pins_on_use());
}

static void copies(void) {
  enter(0);
  CUdeviceptr device = on_device(SIZE);
  unsigned char *from = fresh(1), *to = fresh(0);
  OK(cuMemcpyHtoD(device, from, SIZE));
  OK(cuMemcpyDtoH(to, device, SIZE));
  EXPECT(is_all(to, SIZE, 1) && is_pinned(from, SIZE) && is_pinned(to, SIZE));

  // A copy of a part pins the whole, since a later copy could not span two registrations.
  from = fresh(2), to = fresh(0);
  OK(cuMemcpyAsync(device, (uintptr_t)from + MIB, KIB, NULL));
  OK(cuMemcpyAsync(device, (uintptr_t)from, SIZE, NULL));
  OK(cuMemcpy((uintptr_t)to, device, SIZE));
  EXPECT(is_all(to, SIZE, 2) && is_pinned(from, SIZE) && is_pinned(to, SIZE));

  from = fresh(3), to = fresh(0);
  CUDA_MEMCPY2D rows = {.srcMemoryType = CU_MEMORYTYPE_HOST,
                        .srcHost = from,
                        .srcPitch = MIB,
                        .dstMemoryType = CU_MEMORYTYPE_UNIFIED,
                        .dstDevice = (uintptr_t)to,
                        .dstPitch = MIB,
                        .WidthInBytes = MIB,
                        .Height = SIZE / MIB};
  OK(cuMemcpy2DAsync(&rows, NULL));
  OK(cuCtxSynchronize());
  EXPECT(is_all(to, SIZE, 3) && is_pinned(from, SIZE) && is_pinned(to, SIZE));

  to = fresh(0);
  fill((uintptr_t)to, SIZE, 4, NULL);
  EXPECT(is_all(to, SIZE, 4) && is_pinned(to, SIZE));
}

// A copy of pageable memory would read it at once, or wait for the stream.
static void copies_stay_asynchronous(void) {
  enter(0);
  prepare_holds();
  CUstream stream = new_stream();
  CUdeviceptr device = on_device(SIZE);
  unsigned char *from = fresh(1), *to = fresh(0);
  hold(stream, UNTIL_RELEASED);
  OK(cuMemcpyHtoDAsync(device, from, SIZE, stream));
  OK(cuMemcpyDtoHAsync(to, device, SIZE, stream));
  EXPECT(is_held());
  memset(from, 2, SIZE);
  release();
  OK(cuStreamSynchronize(stream));
  EXPECT(is_all(to, SIZE, 2));
}

static void first_use_in_capture(void) {
  enter(0);
  CUstream stream = new_stream();
  CUdeviceptr device = on_device(SIZE);
  unsigned char* from = fresh(1);
  CUgraph graph;
  CUgraphExec executable;
  OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
  OK(cuMemcpyHtoDAsync(device, from, SIZE, stream));
  OK(cuStreamEndCapture(stream, &graph));
  OK(cuGraphInstantiateWithFlags(&executable, graph, 0));
  memset(from, 2, SIZE);
  OK(cuGraphLaunch(executable, stream));
  EXPECT(holds(device, SIZE, 2, stream) && is_pinned(from, SIZE));
}

static void queries(void) {
  enter(0);
  unsigned char* host = fresh(1);
  unsigned answer = 0;
  CUpointer_attribute type = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
  OK(cuPointerGetAttribute(&answer, type, (uintptr_t)host + 1));
  EXPECT(answer == CU_MEMORYTYPE_HOST && is_pinned(host, SIZE) && is_all(host, SIZE, 1));

  host = fresh(1), answer = 0;
  OK(cuPointerGetAttributes(1, &type, (void*[]){&answer}, (uintptr_t)host));
  EXPECT(answer == CU_MEMORYTYPE_HOST && is_pinned(host, SIZE));

  host = fresh(1);
  OK(cuMemHostGetFlags(&answer, host));
  EXPECT(is_pinned(host, SIZE));

  host = fresh(1);
  CUdeviceptr mapped;
  OK(cuMemHostGetDevicePointer(&mapped, host, 0));
  EXPECT(is_pinned(host, SIZE) && holds(mapped, SIZE, 1, NULL));
}

// The CPU writes the next blocks at once, so the first must not be among them while it is read.
static void free_after_use(void) {
  enter(0);
  prepare_holds();
  CUstream stream = new_stream();
  CUdeviceptr device = on_device(SIZE);
  for (int round = 1; round <= 2; round++) {
    unsigned char* host = on_host(SIZE, 0);
    memset(host, round, SIZE);
    hold(stream, BRIEFLY);
    OK(cuMemcpyHtoDAsync(device, host, SIZE, stream));
    OK(cuMemFreeHost(host));
    EXPECT(!is_held() || !frees_wait());
    host = on_host(SIZE, 0);
    memset(host, 9, SIZE);
    EXPECT(holds(device, SIZE, round, stream));
    OK(cuMemFreeHost(host));
  }
}

// A reset ends every registration.
static void after_a_reset(void) {
  for (int round = 0; round < 2; round++) {
    enter(0);
    unsigned char* host = fresh(1);
    OK(cuMemcpyHtoD(on_device(SIZE), host, SIZE));
    EXPECT(is_pinned(host, SIZE));
    OK(cuMemFreeHost(host));
    OK(cuDevicePrimaryCtxReset(0));
  }
}

// StarPU asks for all its memory to be mapped, so the flag does not foretell a use.
static void mapped_on_request(void) {
  enter(0);
  unsigned char* host = on_host(SIZE, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
  memset(host, 1, SIZE);
  EXPECT(is_pinned(host, SIZE) == !pins_on_use());
  CUdeviceptr mapped;
  OK(cuMemHostGetDevicePointer(&mapped, host + MIB, 0));
  EXPECT(mapped == (uintptr_t)host + MIB && is_pinned(host, SIZE));
  EXPECT(holds(mapped, SIZE - MIB, 1, NULL));
}

MAIN(CASE(scratch), CASE(pinned_from_the_start), CASE(copies), CASE(copies_stay_asynchronous),
     CASE(first_use_in_capture), CASE(queries), CASE(free_after_use), CASE(after_a_reset),
     CASE(mapped_on_request))
