// Questions about memory, whose answers programs rely on.
#include "common.h"

static uint64_t attribute(CUpointer_attribute which, CUdeviceptr address) {
  uint64_t alone = 0, listed = 0;
  OK(cuPointerGetAttribute(&alone, which, address));
  OK(cuPointerGetAttributes(1, &which, (void*[]){&listed}, address));
  EXPECT(alone == listed);
  return alone;
}

static void check_block(CUdeviceptr start, size_t size, CUmemorytype type) {
  EXPECT(start % 256 == 0);
  const size_t offsets[] = {0, size / 2, size - 1};
  for (size_t i = 0; i < COUNT(offsets); i++) {
    CUdeviceptr address = start + offsets[i], found_start;
    size_t found_size;
    OK(cuMemGetAddressRange(&found_start, &found_size, address));
    EXPECT(found_start == start && found_size == size);
    EXPECT(attribute(CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, address) == start);
    EXPECT(attribute(CU_POINTER_ATTRIBUTE_RANGE_SIZE, address) == size);
    EXPECT(attribute(CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address) == type);
    EXPECT(attribute(CU_POINTER_ATTRIBUTE_DEVICE_POINTER, address) == address);
    EXPECT(attribute(CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address) == 0);
    EXPECT(attribute(CU_POINTER_ATTRIBUTE_IS_MANAGED, address) == 0);
    EXPECT(attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, address) ==
           attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, start));
  }
}

static void pointers(void) {
  enter(0);
  const size_t sizes[] = {1000, 1000, 300 * KIB, 70 * MIB + 1};
  uint64_t last_id = 0;
  for (size_t i = 0; i < COUNT(sizes); i++) {
    CUdeviceptr device = on_device(sizes[i]), host = (uintptr_t)on_host(sizes[i], 0);
    CUdeviceptr ordered = on_stream(sizes[i], NULL);
    check_block(device, sizes[i], CU_MEMORYTYPE_DEVICE);
    check_block(ordered, sizes[i], CU_MEMORYTYPE_DEVICE);
    check_block(host, sizes[i], CU_MEMORYTYPE_HOST);
    EXPECT(attribute(CU_POINTER_ATTRIBUTE_CONTEXT, device) == (uintptr_t)context);
    EXPECT(attribute(CU_POINTER_ATTRIBUTE_CONTEXT, host) == (uintptr_t)context);
    EXPECT(attribute(CU_POINTER_ATTRIBUTE_HOST_POINTER, host + 1) == host + 1);
    EXPECT(attribute(CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, device) == 1);
    EXPECT(attribute(CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE, ordered) == (uintptr_t)default_pool());

    unsigned on = 1;
    OK(cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, device));
    EXPECT(attribute(CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, device) == 1);
    // Registration caches tell by its id that an address has been freed and allocated again.
    uint64_t id = attribute(CU_POINTER_ATTRIBUTE_BUFFER_ID, device);
    EXPECT(id != last_id);
    last_id = id;
    OK(cuMemFree(device));
  }
}

static void host_flags(void) {
  enter(0);
  for (unsigned asked = 0; asked < 8; asked++) {
    unsigned char* host = on_host(MIB, asked);
    unsigned flags;
    OK(cuMemHostGetFlags(&flags, host));
    const unsigned kept = asked | CU_MEMHOSTALLOC_WRITECOMBINED;
    EXPECT((flags & kept) == asked);
    CUdeviceptr mapped;
    OK(cuMemHostGetDevicePointer(&mapped, host, 0));
    fill(mapped, MIB, asked + 1, NULL);
    EXPECT(host[0] == asked + 1 && host[MIB - 1] == asked + 1);
    OK(cuMemFreeHost(host));
  }
  unsigned flags;
  EXPECT(cuMemHostGetFlags(&flags, (void*)on_device(MIB)) != CUDA_SUCCESS);
}

static void pitch(void) {
  enter(0);
  CUdeviceptr image;
  size_t pitch;
  OK(cuMemAllocPitch(&image, &pitch, 648, 100, 4));
  EXPECT(pitch == 1024 && image % 512 == 0);
  CUdeviceptr neighbour = on_device(1000);
  fill(neighbour, 1000, 1, NULL);
  fill(image, 100 * pitch, 2, NULL);
  EXPECT(holds(neighbour, 1000, 1, NULL));
  OK(cuMemFree(image));
  EXPECT(cuMemAllocPitch(&image, &pitch, 648, 100, 3) == CUDA_ERROR_INVALID_VALUE);
}

static size_t free_bytes(void) {
  size_t free, total;
  OK(cuMemGetInfo(&free, &total));
  return free;
}

static void free_memory(void) {
  enter(0);
  const size_t size = 512 * MIB, margin = 64 * MIB, before = free_bytes();
  CUdeviceptr block = on_device(size);
  EXPECT(free_bytes() <= before - size && free_bytes() >= before - size - margin);
  OK(cuMemFree(block));
  EXPECT(free_bytes() >= before - margin && free_bytes() <= before);
}

static void pool_figures(void) {
  enter(0);
  const size_t size = 128 * MIB;
  CUmemoryPool pool = default_pool();
  cuuint64_t all = UINT64_MAX, zero = 0;
  OK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &all));
  EXPECT(figure(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) == all);
  CUdeviceptr classic = on_device(MIB), block = on_stream(size, NULL);
  EXPECT(figure(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT) == size);
  EXPECT(figure(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) >= size);

  OK(cuMemFreeAsync(block, NULL));
  OK(cuMemFree(classic));
  OK(cuCtxSynchronize());
  EXPECT(figure(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT) == 0);
  EXPECT(figure(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) >= size);
  OK(cuMemPoolTrimTo(pool, 0));
  EXPECT(figure(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) == 0);
  EXPECT(!driver_knows(block + size / 2));

  EXPECT(figure(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH) == size);
  EXPECT(figure(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH) >= size);
  OK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH, &zero));
  OK(cuMemPoolSetAttribute(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, &zero));
  EXPECT(figure(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH) == 0);
  EXPECT(figure(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH) == 0);
}

static void managed(void) {
  enter(0);
  OK(cuMemFree(on_device(MIB)));
  CUdeviceptr block;
  OK(cuMemAllocManaged(&block, MIB, CU_MEM_ATTACH_GLOBAL));
  EXPECT(attribute(CU_POINTER_ATTRIBUTE_IS_MANAGED, block) == 1);
  fill(block, MIB, 3, NULL);
  EXPECT(is_all((void*)block, MIB, 3));
  OK(cuMemFree(block));
}

// The first two share a page, and the last takes several.
static void device_pointers(void) {
  enter(0);
  const size_t sizes[] = {1000, 1000, 9 * MIB};
  for (size_t i = 0; i < COUNT(sizes); i++) {
    unsigned char* host = on_host(sizes[i], CU_MEMHOSTALLOC_DEVICEMAP);
    const size_t offsets[] = {0, 1, sizes[i] / 2, sizes[i] - 1};
    for (size_t j = 0; j < COUNT(offsets); j++) {
      CUdeviceptr mapped;
      OK(cuMemHostGetDevicePointer(&mapped, host + offsets[j], 0));
      EXPECT(mapped == (uintptr_t)host + offsets[j]);
    }
  }
}

static void range_with_no_results(void) {
  enter(0);
  CUdeviceptr live = on_device(KIB), freed = on_device(KIB), start;
  OK(cuMemFree(freed));
  EXPECT(cuMemGetAddressRange(NULL, NULL, live) == CUDA_SUCCESS);
  EXPECT(cuMemGetAddressRange(NULL, NULL, (uintptr_t)&start) == CUDA_SUCCESS);
  EXPECT(cuMemGetAddressRange(NULL, NULL, freed) == CUDA_SUCCESS);
  EXPECT(cuMemGetAddressRange(&start, NULL, freed) == CUDA_ERROR_NOT_FOUND);
}

static void failed_allocations(void) {
  enter(0);
  use_each_kind();
  const size_t sizes[] = {(size_t)1 << 50, SIZE_MAX};
  for (size_t i = 0; i < COUNT(sizes); i++) {
    CUdeviceptr device = 1, ordered = 1;
    void* host = &device;
    EXPECT(cuMemAlloc(&device, sizes[i]) == CUDA_ERROR_OUT_OF_MEMORY && device == 0);
    EXPECT(cuMemAllocAsync(&ordered, sizes[i], NULL) == CUDA_ERROR_OUT_OF_MEMORY && ordered == 0);
    EXPECT(cuMemHostAlloc(&host, sizes[i], 0) == CUDA_ERROR_OUT_OF_MEMORY && host == NULL);
  }
}

static void registering_pinned_memory(void) {
  enter(0);
  unsigned char* host = on_host(MIB, 0);
  EXPECT(cuMemHostRegister(host, MIB, 0) == CUDA_ERROR_INVALID_VALUE);
  OK(cuMemFreeHost(host));
}

MAIN(CASE(pointers), CASE(host_flags), CASE(pitch), CASE(free_memory), CASE(pool_figures),
     CASE(managed), CASE(device_pointers), CASE(range_with_no_results), CASE(failed_allocations),
     CASE(registering_pinned_memory))
