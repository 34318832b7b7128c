// Prints what the driver says of each kind of memory, and checks nothing. No address is printed, so
// two runs can be compared line by line.
#include "common.h"

static void status(const char* subject, const char* question, CUresult result) {
  printf("%s: %s: status %d\n", subject, question, result);
}

static void number(const char* subject, const char* question, CUresult result, uint64_t value) {
  if (result != CUDA_SUCCESS) {
    status(subject, question, result);
  } else {
    printf("%s: %s: %lld\n", subject, question, (long long)value);
  }
}

static void place(const char* subject, const char* question, CUresult result, uint64_t address,
                  uint64_t start) {
  if (result != CUDA_SUCCESS) {
    status(subject, question, result);
  } else if (address == 0) {
    printf("%s: %s: null\n", subject, question);
  } else {
    printf("%s: %s: start%+lld\n", subject, question, (long long)(address - start));
  }
}

typedef enum { NUMBER, PLACE, HANDLE } Form;

#define ATTRIBUTE(name, form) {#name, CU_POINTER_ATTRIBUTE_##name, form}
static const struct {
  const char* name;
  CUpointer_attribute which;
  Form form;
} attributes[] = {
    ATTRIBUTE(CONTEXT, HANDLE),
    ATTRIBUTE(MEMORY_TYPE, NUMBER),
    ATTRIBUTE(DEVICE_POINTER, PLACE),
    ATTRIBUTE(HOST_POINTER, PLACE),
    ATTRIBUTE(SYNC_MEMOPS, NUMBER),
    ATTRIBUTE(BUFFER_ID, HANDLE),
    ATTRIBUTE(IS_MANAGED, NUMBER),
    ATTRIBUTE(DEVICE_ORDINAL, NUMBER),
    ATTRIBUTE(IS_LEGACY_CUDA_IPC_CAPABLE, NUMBER),
    ATTRIBUTE(RANGE_START_ADDR, PLACE),
    ATTRIBUTE(RANGE_SIZE, NUMBER),
    ATTRIBUTE(MAPPED, NUMBER),
    ATTRIBUTE(ALLOWED_HANDLE_TYPES, NUMBER),
    ATTRIBUTE(IS_GPU_DIRECT_RDMA_CAPABLE, NUMBER),
    ATTRIBUTE(ACCESS_FLAGS, NUMBER),
    ATTRIBUTE(MEMPOOL_HANDLE, HANDLE),
    ATTRIBUTE(MAPPING_SIZE, NUMBER),
    ATTRIBUTE(MAPPING_BASE_ADDR, PLACE),
    ATTRIBUTE(MEMORY_BLOCK_ID, HANDLE),
};

// Bytes that an answer leaves alone show its width.
static const uint64_t UNTOUCHED = 0xaaaaaaaaaaaaaaaa;

static void attribute(const char* subject, size_t i, const char* how, CUresult result,
                      uint64_t value, uint64_t start) {
  char question[80];
  snprintf(question, sizeof question, "%s %s", attributes[i].name, how);
  if (result != CUDA_SUCCESS) {
    status(subject, question, result);
  } else if (value == UNTOUCHED) {
    printf("%s: %s: untouched\n", subject, question);
  } else if (attributes[i].form == NUMBER) {
    printf("%s: %s: %#llx\n", subject, question, (unsigned long long)value);
  } else if (attributes[i].form == PLACE) {
    place(subject, question, result, value, start);
  } else {
    const char* name = value == 0                           ? "null"
                       : value == (uintptr_t)context        ? "the context"
                       : value == (uintptr_t)default_pool() ? "the default pool"
                                                            : "some";
    printf("%s: %s: %s\n", subject, question, name);
  }
}

static void describe(const char* kind, CUdeviceptr start, size_t offset) {
  char subject[80];
  snprintf(subject, sizeof subject, "%s at %zu", kind, offset);
  CUdeviceptr address = start + offset, found = 0;
  size_t size = 0;
  CUresult result = cuMemGetAddressRange(&found, &size, address);
  place(subject, "range start", result, found, start);
  number(subject, "range size", result, size);
  status(subject, "range with no results", cuMemGetAddressRange(NULL, NULL, address));

  for (size_t i = 0; i < COUNT(attributes); i++) {
    CUpointer_attribute which = attributes[i].which;
    uint64_t alone = UNTOUCHED, listed = UNTOUCHED;
    result = cuPointerGetAttribute(&alone, which, address);
    attribute(subject, i, "alone", result, alone, start);
    result = cuPointerGetAttributes(1, &which, (void*[]){&listed}, address);
    attribute(subject, i, "listed", result, listed, start);
  }

  unsigned flags = 0;
  result = cuMemHostGetFlags(&flags, (void*)address);
  number(subject, "host flags", result, flags);
  result = cuMemHostGetDevicePointer(&found, (void*)address, 0);
  place(subject, "device pointer", result, found, start);
  CUmemGenericAllocationHandle page;
  result = cuMemRetainAllocationHandle(&page, (void*)address);
  status(subject, "retain its page", result);
  if (result == CUDA_SUCCESS) OK(cuMemRelease(page));
}

static void describe_block(const char* kind, CUdeviceptr start, size_t size) {
  printf("%s: is aligned to 256, 512: %d, %d\n", kind, start % 256 == 0, start % 512 == 0);
  describe(kind, start, 0);
  unsigned on = 1;
  status(kind, "set SYNC_MEMOPS",
         cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, start));
  describe(kind, start, size - 1);
  CUipcMemHandle handle;
  status(kind, "IPC handle", cuIpcGetMemHandle(&handle, start));
}

static void pointers(void) {
  const size_t small = 1000, large = 70 * MIB + 1;
  // They keep the blocks below from being the first of their pages.
  CUdeviceptr device_neighbour = on_device(small);
  void* host_neighbour = on_host(small, 0);

  describe_block("small device", on_device(small), small);
  describe_block("large device", on_device(large), large);
  describe_block("small ordered", on_stream(small, NULL), small);
  describe_block("large ordered", on_stream(large, NULL), large);
  void* host;
  OK(cuMemAllocHost(&host, small));
  describe_block("small host", (uintptr_t)host, small);
  for (unsigned flags = 0; flags < 8; flags++) {
    char kind[40];
    snprintf(kind, sizeof kind, "host with flags %u", flags);
    describe_block(kind, (uintptr_t)on_host(3 * MIB, flags), 3 * MIB);
  }
  CUdeviceptr block;
  size_t pitch;
  OK(cuMemAllocPitch(&block, &pitch, 648, 10, 4));
  describe_block("pitched", block, 10 * pitch);
  OK(cuMemAllocManaged(&block, small, CU_MEM_ATTACH_GLOBAL));
  describe_block("managed", block, small);
  describe("pageable", (uintptr_t)malloc(small), 0);

  OK(cuMemFree(device_neighbour));
  describe("freed device", device_neighbour, 0);
  OK(cuMemFreeHost(host_neighbour));
  describe("freed host", (uintptr_t)host_neighbour, 0);
}

static void odd_requests(void) {
  const size_t sizes[] = {0, (size_t)1 << 50, SIZE_MAX};
  for (size_t i = 0; i < COUNT(sizes); i++) {
    char subject[40];
    snprintf(subject, sizeof subject, "%zu bytes", sizes[i]);
    CUdeviceptr block = 1;
    void* host = &block;
    status(subject, "cuMemAlloc", cuMemAlloc(&block, sizes[i]));
    printf("%s: cuMemAlloc leaves %lld\n", subject, block);
    block = 1;
    status(subject, "cuMemAllocAsync", cuMemAllocAsync(&block, sizes[i], NULL));
    printf("%s: cuMemAllocAsync leaves %lld\n", subject, block);
    status(subject, "cuMemHostAlloc", cuMemHostAlloc(&host, sizes[i], 0));
    printf("%s: cuMemHostAlloc leaves null: %d\n", subject, host == NULL);
  }
  const size_t widths[] = {0, 1, 512, 513, 648, 100000};
  for (size_t i = 0; i < COUNT(widths); i++) {
    for (unsigned element = 2; element <= 32; element *= 2) {
      char subject[60];
      snprintf(subject, sizeof subject, "%zu wide in elements of %u", widths[i], element);
      CUdeviceptr block;
      size_t pitch = 0;
      CUresult result = cuMemAllocPitch(&block, &pitch, widths[i], 3, element);
      number(subject, "pitch", result, pitch);
    }
  }
  void* host;
  status("unknown flags", "cuMemHostAlloc", cuMemHostAlloc(&host, 1, 0x80));
  status("null", "cuMemAlloc", cuMemAlloc(NULL, 1));
  status("null", "cuMemHostAlloc", cuMemHostAlloc(NULL, 1, 0));
  status("null", "cuMemFree", cuMemFree(0));
  status("null", "cuMemFreeHost", cuMemFreeHost(NULL));
  status("null", "cuMemFreeAsync", cuMemFreeAsync(0, NULL));
  host = on_host(MIB, 0);
  status("pinned memory", "register", cuMemHostRegister(host, MIB, 0));
  status("pinned memory", "unregister", cuMemHostUnregister(host));

  CUdeviceptr block = on_device(MIB), other;
  OK(cuCtxSetCurrent(NULL));
  status("no context", "cuMemAlloc", cuMemAlloc(&other, 1));
  status("no context", "cuMemAllocAsync", cuMemAllocAsync(&other, 1, NULL));
  status("no context", "cuMemHostAlloc", cuMemHostAlloc((void**)&other, 1, 0));
  status("no context", "cuMemGetAddressRange", cuMemGetAddressRange(&other, NULL, block));
  status("no context", "cuMemFree", cuMemFree(block));
  status("no context", "cuMemFreeHost", cuMemFreeHost(host));
  OK(cuCtxSetCurrent(context));
}

static void figures(const char* when) {
  static size_t first_free;
  size_t free, total;
  OK(cuMemGetInfo(&free, &total));
  if (!first_free) first_free = free;
  CUmemoryPool pool = default_pool();
  printf("%s: MiB taken %lld; reserved %.1f, at most %.1f; used %.1f, at most %.1f\n", when,
         ((long long)first_free - (long long)free) / (long long)MIB,
         figure(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT) / (double)MIB,
         figure(pool, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH) / (double)MIB,
         figure(pool, CU_MEMPOOL_ATTR_USED_MEM_CURRENT) / (double)MIB,
         figure(pool, CU_MEMPOOL_ATTR_USED_MEM_HIGH) / (double)MIB);
}

static void amounts(void) {
  figures("at the start");
  CUdeviceptr block = on_device(256 * MIB);
  figures("256 MiB allocated");
  OK(cuMemFree(block));
  figures("freed");
  cuuint64_t all = UINT64_MAX, zero = 0;
  OK(cuMemPoolSetAttribute(default_pool(), CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &all));
  block = on_stream(128 * MIB, NULL);
  figures("128 MiB allocated on a stream");
  OK(cuMemFreeAsync(block, NULL));
  OK(cuCtxSynchronize());
  figures("freed and synchronised");
  OK(cuMemPoolTrimTo(default_pool(), 0));
  figures("trimmed");
  OK(cuMemPoolSetAttribute(default_pool(), CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, &zero));
  OK(cuMemPoolSetAttribute(default_pool(), CU_MEMPOOL_ATTR_USED_MEM_HIGH, &zero));
  figures("peaks reset");
}

static void all(void) {
  CUdeviceptr block;
  expect_misuse();
  status("before cuInit", "cuMemAlloc", cuMemAlloc(&block, 1));
  enter(0);
  amounts();
  pointers();
  odd_requests();
}

MAIN(CASE(all))
