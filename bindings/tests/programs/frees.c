// What a free waits for, and what it refuses.
#include "common.h"

static const size_t SIZE = 4 * MIB;

static CUdeviceptr on_host_as_address(size_t size) { return (uintptr_t)on_host(size, 0); }

static CUresult free_host_by_address(CUdeviceptr block) { return cuMemFreeHost((void*)block); }

// Frees a block that a held stream has yet to read, and writes the blocks that come next.
static void free_in_use(CUdeviceptr (*allocate)(size_t), CUresult (*free_block)(CUdeviceptr)) {
  enter(0);
  prepare_holds();
  CUstream busy = new_stream(), other = new_stream();
  CUdeviceptr block = allocate(SIZE), result = on_device(SIZE), later[3];
  fill(block, SIZE, 1, busy);
  hold(busy, frees_wait() ? BRIEFLY : UNTIL_RELEASED);
  OK(cuMemcpyAsync(result, block, SIZE, busy));
  OK(free_block(block));
  EXPECT(is_held() == !frees_wait());

  for (size_t i = 0; i < COUNT(later); i++) {
    later[i] = allocate(SIZE);
    EXPECT(frees_wait() || (is_held() && !overlap(later[i], block, SIZE)));
    fill(later[i], SIZE, 2, other);
  }
  release();
  EXPECT(holds(result, SIZE, 1, busy));

  bool is_reused = false;
  for (size_t i = 0; i < COUNT(later); i++) is_reused |= overlap(later[i], block, SIZE);
  for (int i = 0; i < 32 && !is_reused; i++) is_reused = overlap(allocate(SIZE), block, SIZE);
  EXPECT(is_reused || !is_pooled());
}

static void device_in_use(void) { free_in_use(on_device, cuMemFree); }

static void host_in_use(void) { free_in_use(on_host_as_address, free_host_by_address); }

// Programs rely on a free to finish work that has nothing to do with the block.
static void as_a_barrier(void) {
  enter(0);
  prepare_holds();
  CUstream stream = new_stream();
  CUdeviceptr unused = on_device(SIZE), source = on_device(SIZE);
  unsigned char* result = on_host(SIZE, 0);
  fill(source, SIZE, 5, stream);
  hold(stream, BRIEFLY);
  OK(cuMemcpyDtoHAsync(result, source, SIZE, stream));
  OK(cuMemFree(unused));
  EXPECT(is_all(result, SIZE, 5));
}

static void* allocate_and_release(void* stream) {
  OK(cuCtxSetCurrent(context));
  usleep(100000);
  fill(on_device(SIZE), SIZE, 1, stream);
  on_host(SIZE, 0);
  EXPECT(is_held());
  release();
  return NULL;
}

// The driver's own free would hold up the other thread, so this case is for the pool alone.
static void beside_another_thread(void) {
  enter(0);
  prepare_holds();
  CUstream busy = new_stream(), other = new_stream();
  CUdeviceptr block = on_device(SIZE);
  fill(block, SIZE, 1, other);
  hold(busy, UNTIL_RELEASED);
  pthread_t thread;
  pthread_create(&thread, NULL, allocate_and_release, other);
  OK(cuMemFree(block));
  pthread_join(thread, NULL);
}

static void mistakes(void) {
  enter(0);
  expect_misuse();
  CUdeviceptr device = on_device(SIZE), ordered = on_stream(SIZE, NULL);
  unsigned char *host = on_host(SIZE, 0), pageable[1];
  EXPECT(cuMemFreeHost((void*)device) == CUDA_ERROR_INVALID_VALUE);
  EXPECT(cuMemFreeHost((void*)ordered) == CUDA_ERROR_INVALID_VALUE);
  EXPECT(cuMemFreeHost(pageable) == CUDA_ERROR_INVALID_VALUE);
  EXPECT(cuMemFree((uintptr_t)host) == CUDA_ERROR_INVALID_VALUE);
  EXPECT(cuMemFreeAsync((uintptr_t)host, NULL) != CUDA_SUCCESS);
  EXPECT(cuMemFree(device + 512) == CUDA_ERROR_INVALID_VALUE);
  EXPECT(cuMemFreeAsync(ordered + 512, NULL) == CUDA_ERROR_INVALID_VALUE);
  EXPECT(cuMemFreeHost(host + 512) == CUDA_ERROR_INVALID_VALUE);

  memset(host, 4, SIZE);
  OK(cuMemcpyHtoD(device, host, SIZE));
  OK(cuMemcpyDtoD(ordered, device, SIZE));
  EXPECT(holds(ordered, SIZE, 4, NULL));
  OK(cuMemFree(device));
  OK(cuMemFreeHost(host));
  OK(cuMemFreeAsync(ordered, NULL));
  EXPECT(cuMemFree(device) == CUDA_ERROR_INVALID_VALUE);
  EXPECT(cuMemFreeHost(host) == CUDA_ERROR_INVALID_VALUE);
  EXPECT(!overlap(on_device(SIZE), on_device(SIZE), SIZE));
  use_each_kind();
}

static void* churn(void* seed) {
  OK(cuCtxSetCurrent(context));
  CUstream stream = new_stream();
  unsigned state = (uintptr_t)seed;
  for (int round = 0; round < 50; round++) {
    size_t size = 1 + rand_r(&state) % MIB;
    unsigned char value = rand_r(&state), *result = on_host(size, 0);
    CUdeviceptr first = on_device(size), second = on_stream(size, stream);
    OK(cuMemsetD8Async(first, value, size, stream));
    OK(cuMemcpyDtoDAsync(second, first, size, stream));
    OK(cuMemFree(first));
    OK(cuMemcpyDtoHAsync(result, second, size, stream));
    OK(cuMemFreeAsync(second, stream));
    OK(cuStreamSynchronize(stream));
    EXPECT(is_all(result, size, value));
    OK(cuMemFreeHost(result));
  }
  OK(cuStreamDestroy(stream));
  return NULL;
}

static void on_many_threads(void) {
  enter(0);
  pthread_t threads[4];
  for (size_t i = 0; i < COUNT(threads); i++) pthread_create(&threads[i], NULL, churn, (void*)i);
  for (size_t i = 0; i < COUNT(threads); i++) pthread_join(threads[i], NULL);
}

// A default stream is that of the current context, so without one it names nothing.
static void without_a_context(void) {
  enter(0);
  const CUdeviceptr blocks[] = {on_stream(SIZE, NULL), on_device(SIZE)};
  const CUstream streams[] = {NULL, CU_STREAM_LEGACY, CU_STREAM_PER_THREAD};
  for (size_t i = 0; i < COUNT(blocks); i++) {
    fill(blocks[i], SIZE, 1, NULL);
    OK(cuCtxSetCurrent(NULL));
    for (size_t j = 0; j < COUNT(streams); j++) {
      EXPECT(cuMemFreeAsync(blocks[i], streams[j]) == CUDA_ERROR_INVALID_CONTEXT);
    }
    OK(cuCtxSetCurrent(context));
  }
  EXPECT(figure(default_pool(), CU_MEMPOOL_ATTR_USED_MEM_CURRENT) == SIZE);
  CUdeviceptr later = on_stream(SIZE, NULL);
  fill(later, SIZE, 2, NULL);
  OK(cuMemFreeAsync(later, NULL));
  for (size_t i = 0; i < COUNT(blocks); i++) {
    EXPECT(holds(blocks[i], SIZE, 1, NULL));
    OK(cuMemFreeAsync(blocks[i], NULL));
  }
}

MAIN(CASE(device_in_use), CASE(host_in_use), CASE(as_a_barrier), CASE(beside_another_thread),
     CASE(mistakes), CASE(on_many_threads), CASE(without_a_context))
