// What the programs share. Each is an ordinary CUDA program that checks itself, and runs the case
// that its first argument names. It must pass on the driver alone too.
#pragma once
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define COUNT(array) (sizeof(array) / sizeof *(array))

// A call that must succeed, or the program ends.
#define OK(call) succeed(call, #call, __FILE__, __LINE__)
// A check. The program goes on after one that fails, and fails at its end.
#define EXPECT(condition) expect(condition, #condition, __FILE__, __LINE__)
// ISO C has no cast from an object pointer to a function pointer.
#define SET(function, address) (*(void**)&(function) = (address))

static int failures;
// The arguments after the case's name.
static char** arguments;
static CUcontext context;

static inline void succeed(CUresult status, const char* call, const char* file, int line) {
  if (status == CUDA_SUCCESS) return;
  fprintf(stderr, "%s:%d: %s gave %d\n", file, line, call, status);
  fflush(stdout);
  _exit(1);
}

static inline void expect(bool holds, const char* condition, const char* file, int line) {
  if (holds) return;
  fprintf(stderr, "%s:%d: expected %s\n", file, line, condition);
  failures++;
}

typedef struct {
  const char* name;
  void (*run)(void);
} Case;

#define CASE(name) {#name, name}
#define MAIN(...)                                     \
  int main(int argc, char** argv) {                   \
    const Case cases[] = {__VA_ARGS__};               \
    return run_case(cases, COUNT(cases), argc, argv); \
  }

static inline int run_case(const Case* cases, size_t count, int argc, char** argv) {
  setvbuf(stdout, NULL, _IOLBF, 0);
  for (size_t i = 0; argc > 1 && i < count; i++) {
    if (strcmp(cases[i].name, argv[1]) != 0) continue;
    arguments = argv + 2;
    cases[i].run();
    return failures > 0;
  }
  fprintf(stderr, "the cases are:\n");
  for (size_t i = 0; i < count; i++) fprintf(stderr, "  %s\n", cases[i].name);
  return 2;
}

// ---- How the program is being run ----

static inline bool is_pooled(void) {
  const char* preloaded = getenv("LD_PRELOAD");
  return preloaded && strstr(preloaded, "stratapool-preload");
}

static inline bool frees_wait(void) { return !getenv("STRATAPOOL_NO_WAIT"); }

// An entry point of the driver itself, whatever has been preloaded. Null if there is none.
static inline void* unhooked(const char* name) {
  void *library = dlopen("libdl.so.2", RTLD_NOW), *(*real_dlsym)(void*, const char*);
  SET(real_dlsym, dlvsym(library, "dlsym", "GLIBC_2.2.5"));
  if (!real_dlsym) SET(real_dlsym, dlvsym(library, "dlsym", "GLIBC_2.17"));
  return real_dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
}

// Whether the driver itself has device or pinned memory at an address.
static inline bool driver_knows(uintptr_t address) {
  __typeof__(&cuPointerGetAttribute) ask;
  SET(ask, unhooked("cuPointerGetAttribute"));
  unsigned type = 0;
  return ask(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address) == CUDA_SUCCESS && type != 0;
}

// The simulated driver aborts at a call that no correct program makes, unless it is told this.
static inline void expect_misuse(void) {
  CUresult (*tolerate)(void);
  if (SET(tolerate, unhooked("simTolerateMisuse"))) OK(tolerate());
}

// ---- Contexts, streams and memory ----

static inline CUcontext enter(int device) {
  OK(cuInit(0));
  OK(cuDevicePrimaryCtxRetain(&context, device));
  OK(cuCtxSetCurrent(context));
  return context;
}

static inline CUcontext new_context(void) {
  CUcontext created;
#if CUDA_VERSION >= 13000
  OK(cuCtxCreate(&created, NULL, 0, 0));
#else
  OK(cuCtxCreate(&created, 0, 0));
#endif
  return created;
}

static inline CUstream new_stream(void) {
  CUstream stream;
  OK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  return stream;
}

// One that the legacy stream waits for, and that waits for the legacy stream.
static inline CUstream new_blocking_stream(void) {
  CUstream stream;
  OK(cuStreamCreate(&stream, CU_STREAM_DEFAULT));
  return stream;
}

static inline CUdeviceptr on_device(size_t size) {
  CUdeviceptr block;
  OK(cuMemAlloc(&block, size));
  return block;
}

static inline CUdeviceptr on_stream(size_t size, CUstream stream) {
  CUdeviceptr block;
  OK(cuMemAllocAsync(&block, size, stream));
  return block;
}

static inline unsigned char* on_host(size_t size, unsigned flags) {
  void* block;
  OK(cuMemHostAlloc(&block, size, flags));
  return block;
}

static inline bool overlap(uintptr_t one, uintptr_t other, size_t size) {
  return one < other + size && other < one + size;
}

static inline bool is_all(const unsigned char* bytes, size_t size, unsigned char value) {
  return bytes[0] == value && memcmp(bytes, bytes + 1, size - 1) == 0;
}

static inline void fill(CUdeviceptr block, size_t size, unsigned char value, CUstream stream) {
  OK(cuMemsetD8Async(block, value, size, stream));
  OK(cuStreamSynchronize(stream));
}

// Whether each byte has the value, after the stream's work.
static inline bool holds(CUdeviceptr block, size_t size, unsigned char value, CUstream stream) {
  unsigned char* copy = malloc(size);
  OK(cuMemcpyDtoHAsync(copy, block, size, stream));
  OK(cuStreamSynchronize(stream));
  bool is_right = is_all(copy, size, value);
  free(copy);
  return is_right;
}

// Allocates, uses and frees one block of each kind.
static inline void use_each_kind(void) {
  unsigned char* host = on_host(MIB, 0);
  CUdeviceptr device = on_device(MIB), ordered = on_stream(MIB, NULL);
  memset(host, 7, MIB);
  OK(cuMemcpyHtoDAsync(device, host, MIB, NULL));
  OK(cuMemcpyDtoDAsync(ordered, device, MIB, NULL));
  EXPECT(holds(ordered, MIB, 7, NULL));
  OK(cuMemFreeAsync(ordered, NULL));
  OK(cuMemFree(device));
  OK(cuMemFreeHost(host));
}

static inline void end_and_launch(CUstream stream) {
  CUgraph graph;
  CUgraphExec executable;
  OK(cuStreamEndCapture(stream, &graph));
  OK(cuGraphInstantiateWithFlags(&executable, graph, 0));
  OK(cuGraphLaunch(executable, stream));
  OK(cuStreamSynchronize(stream));
  OK(cuGraphExecDestroy(executable));
  OK(cuGraphDestroy(graph));
}

static inline CUmemoryPool default_pool(void) {
  CUmemoryPool pool;
  OK(cuDeviceGetDefaultMemPool(&pool, 0));
  return pool;
}

static inline cuuint64_t figure(CUmemoryPool pool, CUmemPool_attribute which) {
  cuuint64_t bytes;
  OK(cuMemPoolGetAttribute(pool, which, &bytes));
  return bytes;
}

// ---- Keeping work queued ----

// Long enough that only a call which waits for the hold sees its end, in milliseconds.
enum { BRIEFLY = 300, UNTIL_RELEASED = 10000 };

static CUfunction gate;
static volatile unsigned* gate_flag;

// Loads the kernel of `hold`. Its flag is registered, so that it is no allocation of the pool's.
static inline void prepare_holds(void) {
  static char ptx[1 << 16];
  FILE* file = fopen(KERNELS, "r");
  EXPECT(file && fread(ptx, 1, sizeof ptx - 1, file) > 0);
  fclose(file);
  CUmodule module;
  OK(cuModuleLoadData(&module, ptx));
  OK(cuModuleGetFunction(&gate, module, "gate"));
  size_t page = sysconf(_SC_PAGESIZE);
  gate_flag = aligned_alloc(page, page);
  OK(cuMemHostRegister((void*)gate_flag, page, CU_MEMHOSTREGISTER_DEVICEMAP));
}

// Queues a kernel that spins until `release`, or for this long.
static inline void hold(CUstream stream, unsigned milliseconds) {
  CUdeviceptr flag;
  OK(cuMemHostGetDevicePointer(&flag, (void*)gate_flag, 0));
  unsigned long long nanoseconds = milliseconds * 1000000ULL;
  *gate_flag = 0;
  OK(cuLaunchKernel(gate, 1, 1, 1, 1, 1, 1, 0, stream, (void*[]){&flag, &nanoseconds}, NULL));
}

static inline bool is_held(void) { return *gate_flag == 0; }

static inline void release(void) { *gate_flag = 1; }

static inline void on_another_thread(void* (*body)(void*), void* argument) {
  pthread_t thread;
  EXPECT(pthread_create(&thread, NULL, body, argument) == 0 && pthread_join(thread, NULL) == 0);
}
