// The ends of contexts, and several devices.
#include <stdatomic.h>

#include "common.h"

static const size_t SIZE = 64 * MIB;

// Leaves blocks that are live, cached, and freed behind queued work. Returns a live one.
static CUdeviceptr leave_a_mess(void) {
  use_each_kind();
  CUstream stream = new_stream();
  CUdeviceptr live = on_device(SIZE), pending = on_stream(MIB, stream);
  on_host(MIB, 0);
  OK(cuMemsetD8Async(pending, 1, MIB, stream));
  OK(cuMemFreeAsync(pending, stream));
  return live;
}

static void reset(void) {
  enter(0);
  for (int round = 0; round < 2; round++) {
    CUdeviceptr old = leave_a_mess(), start;
    OK(cuDevicePrimaryCtxReset(0));
    enter(0);
    EXPECT(cuMemGetAddressRange(&start, NULL, old) != CUDA_SUCCESS);
    EXPECT(!driver_knows(old + SIZE / 2));
  }
  use_each_kind();
}

static bool is_primary_active(void) {
  unsigned flags;
  int is_active;
  OK(cuDevicePrimaryCtxGetState(0, &flags, &is_active));
  return is_active;
}

static void primary_release(void) {
  enter(0);
  enter(0);
  CUdeviceptr block = leave_a_mess();
  fill(block, MIB, 5, NULL);
  OK(cuDevicePrimaryCtxRelease(0));
  EXPECT(is_primary_active() && holds(block, MIB, 5, NULL));
  OK(cuDevicePrimaryCtxRelease(0));
  EXPECT(!is_primary_active());
  enter(0);
  EXPECT(!driver_knows(block + SIZE / 2));
  use_each_kind();
  OK(cuDevicePrimaryCtxRelease(0));
}

// A device of a few GiB runs out, if memory outlasts its context.
static void own(void) {
  OK(cuInit(0));
  for (int rounds = atoi(arguments[0]); rounds > 0; rounds--) {
    CUcontext created = new_context(), current;
    leave_a_mess();
    OK(cuCtxGetCurrent(&current));
    EXPECT(current == created);
    OK(cuCtxDestroy(created));
  }
  EXPECT(!is_primary_active());
}

static void side_by_side(void) {
  enter(0);
  CUdeviceptr kept = on_device(MIB), freed_elsewhere = on_device(MIB);
  unsigned char* host = on_host(MIB, CU_MEMHOSTALLOC_PORTABLE);
  memset(host, 3, MIB);
  CUcontext created = new_context(), current;
  leave_a_mess();
  OK(cuMemFree(freed_elsewhere));
  OK(cuCtxGetCurrent(&current));
  EXPECT(current == created);
  OK(cuCtxDestroy(created));
  OK(cuMemcpyHtoD(kept, host, MIB));
  EXPECT(holds(kept, MIB, 3, NULL));
  OK(cuMemFree(kept));
  OK(cuMemFreeHost(host));
}

// Stream-ordered memory belongs to the device's pool, and to no context.
static void ordered_outlasts_context(void) {
  enter(0);
  CUcontext created = new_context();
  CUdeviceptr block = on_stream(MIB, NULL);
  fill(block, MIB, 4, NULL);
  OK(cuCtxDestroy(created));
  EXPECT(holds(block, MIB, 4, NULL));
  OK(cuMemFreeAsync(block, NULL));
  use_each_kind();
}

// Runs a kernel of the current device on memory that may be another's.
static void stamp(CUdeviceptr block, unsigned value) {
  static char ptx[1 << 16];
  FILE* file = fopen(KERNELS, "r");
  EXPECT(fread(ptx, 1, sizeof ptx - 1, file) > 0);
  fclose(file);
  CUmodule module;
  CUfunction kernel;
  OK(cuModuleLoadData(&module, ptx));
  OK(cuModuleGetFunction(&kernel, module, "stamp"));
  unsigned long long words = 1;
  OK(cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, NULL, (void*[]){&block, &words, &value}, NULL));
  OK(cuCtxSynchronize());
}

static void peers(void) {
  CUcontext owner = enter(0);
  CUdeviceptr before = on_device(MIB);
  CUcontext user = enter(1);
  OK(cuCtxEnablePeerAccess(owner, 0));
  EXPECT(cuCtxEnablePeerAccess(owner, 0) == CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
  OK(cuCtxSetCurrent(owner));
  CUdeviceptr after = on_device(SIZE);
  OK(cuCtxSetCurrent(user));
  stamp(before, 0x01010101);
  stamp(after + SIZE - 4, 0x02020202);
  int ordinal = -1;
  OK(cuPointerGetAttribute(&ordinal, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, on_device(MIB)));
  EXPECT(ordinal == 1);
  OK(cuCtxDisablePeerAccess(owner));
  OK(cuCtxSetCurrent(owner));
  EXPECT(holds(before, 4, 1, NULL) && holds(after + SIZE - 4, 4, 2, NULL));
}

static void peer_before_any_allocation(void) {
  CUcontext owner = enter(0), user = enter(1);
  OK(cuCtxEnablePeerAccess(owner, 0));
  OK(cuCtxSetCurrent(owner));
  CUdeviceptr block = on_device(MIB);
  OK(cuCtxSetCurrent(user));
  stamp(block, 0x01010101);
  EXPECT(holds(block, 4, 1, NULL));
  OK(cuMemFree(block));
}

// A copy needs no peer access, and nor does pinned memory.
static void copies_between_devices(void) {
  enter(0);
  CUdeviceptr first = on_device(MIB);
  unsigned char* host = on_host(MIB, 0);
  fill(first, MIB, 6, NULL);
  enter(1);
  CUdeviceptr second = on_device(MIB);
  OK(cuMemcpyAsync(second, first, MIB, NULL));
  OK(cuMemcpyDtoH(host, second, MIB));
  EXPECT(is_all(host, MIB, 6));
}

static atomic_bool are_contexts_done;

static void* free_pinned_memory(void* unused) {
  OK(cuCtxSetCurrent(context));
  do OK(cuMemFreeHost(on_host(MIB, CU_MEMHOSTALLOC_PORTABLE)));
  while (!are_contexts_done);
  return unused;
}

// A free of pinned memory covers every context, and any of them may end meanwhile.
static void ending_beside_frees(void) {
  enter(0);
  pthread_t thread;
  EXPECT(pthread_create(&thread, NULL, free_pinned_memory, NULL) == 0);
  for (int rounds = atoi(arguments[0]); rounds > 0; rounds--) {
    CUcontext created = new_context();
    leave_a_mess();
    OK(cuCtxDestroy(created));
  }
  are_contexts_done = true;
  pthread_join(thread, NULL);
  use_each_kind();
}

MAIN(CASE(reset), CASE(primary_release), CASE(own), CASE(side_by_side),
     CASE(ordered_outlasts_context), CASE(peers), CASE(peer_before_any_allocation),
     CASE(copies_between_devices), CASE(ending_beside_frees))
