// Somebody else's preloaded library, which passes calls on through RTLD_NEXT.
#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <stdio.h>
#include <unistd.h>

long sysconf(int name) {
  long (*next)(int);
  *(void**)&next = dlsym(RTLD_NEXT, "sysconf");
  return next(name);
}

CUresult cuMemAlloc(CUdeviceptr* block, size_t size) {
  CUresult (*next)(CUdeviceptr*, size_t);
  *(void**)&next = dlsym(RTLD_NEXT, "cuMemAlloc_v2");
  printf("the other library saw %zu bytes\n", size);
  return next(block, size);
}
