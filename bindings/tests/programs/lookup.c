// The ways in which a program finds the driver's calls.
#include "common.h"

// The header turns this name into that of the second form.
#undef cuGetProcAddress
CUresult cuGetProcAddress(const char* name, void** address, int version, cuuint64_t flags);
CUresult cuMemAllocAsync_ptsz(CUdeviceptr* block, size_t size, CUstream stream);
CUresult cuMemFreeAsync_ptsz(CUdeviceptr block, CUstream stream);

// Finds a call by its plain name, or by its symbol.
typedef void* Finder(const char* name, const char* symbol);

static cuuint64_t lookup_flags = CU_GET_PROC_ADDRESS_LEGACY_STREAM;

// Makes two device, two pinned and one stream-ordered allocation.
static void use(Finder* find) {
  __typeof__(&cuMemAlloc) allocate;
  __typeof__(&cuMemAllocPitch) allocate_pitch;
  __typeof__(&cuMemAllocHost) allocate_host;
  __typeof__(&cuMemHostAlloc) host_allocate;
  __typeof__(&cuMemAllocAsync) allocate_async;
  __typeof__(&cuMemFree) free_device;
  __typeof__(&cuMemFreeHost) free_host;
  __typeof__(&cuMemFreeAsync) free_async;
  __typeof__(&cuMemGetAddressRange) get_range;
  bool is_per_thread = lookup_flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
  SET(allocate, find("cuMemAlloc", "cuMemAlloc_v2"));
  SET(allocate_pitch, find("cuMemAllocPitch", "cuMemAllocPitch_v2"));
  SET(allocate_host, find("cuMemAllocHost", "cuMemAllocHost_v2"));
  SET(host_allocate, find("cuMemHostAlloc", "cuMemHostAlloc"));
  SET(allocate_async,
      find("cuMemAllocAsync", is_per_thread ? "cuMemAllocAsync_ptsz" : "cuMemAllocAsync"));
  SET(free_device, find("cuMemFree", "cuMemFree_v2"));
  SET(free_host, find("cuMemFreeHost", "cuMemFreeHost"));
  SET(free_async, find("cuMemFreeAsync", is_per_thread ? "cuMemFreeAsync_ptsz" : "cuMemFreeAsync"));
  SET(get_range, find("cuMemGetAddressRange", "cuMemGetAddressRange_v2"));

  // As in the runtime, the look-ups come before cuInit.
  enter(0);
  CUstream stream = is_per_thread ? CU_STREAM_PER_THREAD : CU_STREAM_LEGACY;
  CUdeviceptr plain, pitched, ordered;
  void *from, *to;
  size_t pitch, size;
  OK(allocate(&plain, KIB));
  OK(allocate_pitch(&pitched, &pitch, KIB, 1, 4));
  OK(allocate_host(&from, KIB));
  OK(host_allocate(&to, KIB, 0));
  OK(allocate_async(&ordered, KIB, NULL));
  memset(from, 9, KIB);
  OK(cuMemcpyHtoDAsync(plain, from, KIB, stream));
  OK(cuMemcpyDtoDAsync(pitched, plain, KIB, stream));
  OK(cuMemcpyDtoDAsync(ordered, pitched, KIB, stream));
  OK(cuMemcpyDtoHAsync(to, ordered, KIB, stream));
  OK(free_async(ordered, NULL));
  OK(cuStreamSynchronize(stream));
  EXPECT(is_all(to, KIB, 9));
  OK(get_range(NULL, &size, plain));
  EXPECT(size == KIB);
  OK(free_device(plain));
  OK(free_device(pitched));
  OK(free_host(from));
  OK(free_host(to));
}

static void* linked(const char* name, const char* symbol) {
  (void)name;
#define LINKED(function)                \
  {                                     \
    #function, (void (*)(void))function \
  }
  const Case table[] = {
      LINKED(cuMemAlloc_v2),       LINKED(cuMemAllocPitch_v2),      LINKED(cuMemAllocHost_v2),
      LINKED(cuMemHostAlloc),      LINKED(cuMemAllocAsync),         LINKED(cuMemAllocAsync_ptsz),
      LINKED(cuMemFree_v2),        LINKED(cuMemFreeHost),           LINKED(cuMemFreeAsync),
      LINKED(cuMemFreeAsync_ptsz), LINKED(cuMemGetAddressRange_v2),
  };
  void* address = NULL;
  for (size_t i = 0; i < COUNT(table); i++) {
    if (strcmp(table[i].name, symbol) == 0) memcpy(&address, &table[i].run, sizeof address);
  }
  return address;
}

static void* in_handle(const char* name, const char* symbol) {
  (void)name;
  return dlsym(dlopen("libcuda.so.1", RTLD_NOW), symbol);
}

static void* anywhere(const char* name, const char* symbol) {
  (void)name;
  return dlsym(RTLD_DEFAULT, symbol);
}

static void* from_first_form(const char* name, const char* symbol) {
  (void)symbol;
  void* address;
  OK(cuGetProcAddress(name, &address, 11030, lookup_flags));
  return address;
}

static void* from_second_form(const char* name, const char* symbol) {
  (void)symbol;
  void* address;
  OK(cuGetProcAddress_v2(name, &address, CUDA_VERSION, lookup_flags, NULL));
  return address;
}

// The runtime asks the look-up call for itself, and uses the answer from then on.
static void* as_the_runtime_does(const char* name, const char* symbol) {
  (void)symbol;
  __typeof__(&cuGetProcAddress_v2) first, second;
  SET(first, in_handle(NULL, "cuGetProcAddress_v2"));
  OK(first("cuGetProcAddress", (void**)&second, 12000, 0, NULL));
  void* address;
  CUdriverProcAddressQueryResult outcome = CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  OK(second(name, &address, 12000, lookup_flags, &outcome));
  EXPECT(outcome == CU_GET_PROC_ADDRESS_SUCCESS);
  return address;
}

static void use_as_asked(Finder* find) {
  if (arguments[0] && strcmp(arguments[0], "per_thread") == 0) {
    lookup_flags = CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
  }
  use(find);
}

static void direct(void) { use_as_asked(linked); }
static void handle(void) { use_as_asked(in_handle); }
static void rtld_default(void) { use_as_asked(anywhere); }
static void proc_address(void) { use_as_asked(from_first_form); }
static void proc_address_v2(void) { use_as_asked(from_second_form); }
static void runtime(void) { use_as_asked(as_the_runtime_does); }

static void other_names(void) {
  void *driver = dlopen("libcuda.so.1", RTLD_NOW), *address = &address;
  EXPECT(dlsym(driver, "cuMemcpyPeerAsync") == unhooked("cuMemcpyPeerAsync"));
  EXPECT(dlsym(driver, "cuMemAlloc_v2_and_more") == NULL && dlerror() != NULL);
  EXPECT(dlsym(driver, "cuMemAllo") == NULL && dlerror() != NULL);
  EXPECT(dlsym(driver, "cuMemAlloc_v2") != NULL && dlerror() == NULL);
  EXPECT(dlsym(dlopen("libm.so.6", RTLD_NOW), "cuMemAlloc_v2") == NULL && dlerror() != NULL);
  CUdriverProcAddressQueryResult outcome;
  cuGetProcAddress_v2("cuMemAllocNothing", &address, CUDA_VERSION, 0, &outcome);
  EXPECT(address == NULL && outcome == CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND);
  use(in_handle);
}

MAIN(CASE(direct), CASE(handle), CASE(rtld_default), CASE(proc_address), CASE(proc_address_v2),
     CASE(runtime), CASE(other_names))
