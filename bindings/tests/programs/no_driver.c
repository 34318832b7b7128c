// A program that is not linked to the driver, and so must find none of its calls.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>

int main(void) {
  const char* names[] = {"cuMemAlloc_v2", "cuMemFreeAsync_ptsz", "cuGetProcAddress_v2"};
  void* library = dlopen("libm.so.6", RTLD_NOW);
  if (dlsym(library, "cos")) puts("cos is in libm");
  for (int i = 0; i < 3; i++) {
    if (dlsym(library, names[i])) printf("%s is in libm\n", names[i]);
    if (dlsym(RTLD_DEFAULT, names[i])) printf("%s is in the program\n", names[i]);
  }
  if (dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD)) puts("the driver is loaded");
  return 0;
}
