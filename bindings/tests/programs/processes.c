// Forks, exits, and memory that processes share.
#include "common.h"

static int outcome_of(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

static void fork_after_use(void) {
  enter(0);
  use_each_kind();
  CUdeviceptr device = on_device(MIB);
  unsigned char* host = on_host(MIB, 0);
  memset(host, 1, MIB);
  // It leaves through the exit handlers, which must keep away from the parent's driver.
  pid_t child = fork();
  if (child == 0) exit(0);
  EXPECT(outcome_of(child) == 0);

  child = fork();
  if (child == 0) _exit(!is_all(host, MIB, 1));
  printf("a child can read pinned memory: %s\n", outcome_of(child) == 0 ? "yes" : "no");

  memset(host, 2, MIB);
  OK(cuMemcpyHtoD(device, host, MIB));
  EXPECT(holds(device, MIB, 2, NULL));
  use_each_kind();
}

static void fork_before_use(void) {
  pid_t child = fork();
  enter(0);
  use_each_kind();
  if (child != 0) EXPECT(outcome_of(child) == 0);
}

static CUdeviceptr last_device, last_ordered;
static void* last_host;

static void allocate_last_blocks(void) {
  last_device = on_device(MIB);
  last_ordered = on_stream(MIB, NULL);
  last_host = on_host(MIB, 0);
  fill(last_device, MIB, 1, NULL);
}

static void free_while_the_driver_lives(void) {
  if (!holds(last_device, MIB, 1, NULL)) _exit(1);
  OK(cuMemFree(last_device));
  OK(cuMemFreeAsync(last_ordered, NULL));
  OK(cuMemFreeHost(last_host));
  OK(cuMemFree(on_device(MIB)));
  puts("freed");
}

// The handler is older than any that the first allocation registers, so it runs after those.
static void exit_handler(void) {
  enter(0);
  atexit(free_while_the_driver_lives);
  allocate_last_blocks();
}

// The driver may have shut down, so any status will do.
static void free_late(void) {
  cuMemFree(last_device);
  cuMemFreeAsync(last_ordered, NULL);
  cuMemFreeHost(last_host);
  puts("freed");
}

static void late_exit_handler(void) {
  atexit(free_late);
  enter(0);
  expect_misuse();
  allocate_last_blocks();
}

// The first three fit in one page, and the last takes several.
static const size_t SIZES[] = {1000, 4 * KIB, 100 * KIB, 70 * MIB};
// Only the ends of a buffer are used, since the simulated driver shares bytes slowly.
static const size_t EDGE = 500;
// Where the importer finds the handles.
enum { HANDLES = 100, REFUSED = 3 };

static void fill_ends(CUdeviceptr buffer, size_t i, unsigned char value) {
  OK(cuMemsetD8Async(buffer, value, EDGE, NULL));
  fill(buffer + SIZES[i] - EDGE, EDGE, value, NULL);
}

static bool ends_hold(CUdeviceptr buffer, size_t i, unsigned char value) {
  return holds(buffer, EDGE, value, NULL) && holds(buffer + SIZES[i] - EDGE, EDGE, value, NULL);
}

// Offers buffers to the command in its arguments, which should end in `import_buffers`.
static void export_buffers(void) {
  enter(0);
  CUdeviceptr buffers[COUNT(SIZES)], private = on_device(1000);
  CUipcMemHandle handles[COUNT(SIZES)];
  fill(private, 1000, 99, NULL);
  for (size_t i = 0; i < COUNT(SIZES); i++) {
    buffers[i] = on_device(SIZES[i]);
    fill_ends(buffers[i], i, 10 + i);
    OK(cuIpcGetMemHandle(&handles[i], buffers[i]));
  }
  int ends[2];
  EXPECT(pipe(ends) == 0 && write(ends[1], handles, sizeof handles) == sizeof handles);
  pid_t child = fork();
  if (child == 0) {
    dup2(ends[0], HANDLES);
    execvp(arguments[0], arguments);
    _exit(127);
  }
  int status = outcome_of(child);
  bool was_refused = WIFEXITED(status) && WEXITSTATUS(status) == REFUSED;
  EXPECT(status == 0 || was_refused);
  puts(was_refused ? "refused" : "shared");
  for (size_t i = 0; i < COUNT(SIZES); i++) {
    EXPECT(ends_hold(buffers[i], i, (was_refused ? 10 : 20) + i));
    OK(cuMemFree(buffers[i]));
  }
  EXPECT(holds(private, 1000, 99, NULL));
}

static CUresult open_handle(CUdeviceptr* buffer, CUipcMemHandle handle) {
  return cuIpcOpenMemHandle(buffer, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
}

static void import_buffers(void) {
  enter(0);
  CUipcMemHandle handles[COUNT(SIZES)];
  CUdeviceptr buffers[COUNT(SIZES)], again;
  EXPECT(read(HANDLES, handles, sizeof handles) == sizeof handles);
  size_t opened = 0;
  for (size_t i = 0; i < COUNT(SIZES); i++) opened += !open_handle(&buffers[i], handles[i]);
  if (opened < COUNT(SIZES)) exit(opened == 0 ? REFUSED : 1);

  for (size_t i = 0; i < COUNT(SIZES); i++) {
    EXPECT(ends_hold(buffers[i], i, 10 + i));
    // Opens are counted, so the buffer outlasts one close. The buffers after it outlast both.
    OK(open_handle(&again, handles[i]));
    EXPECT(again == buffers[i]);
    OK(cuIpcCloseMemHandle(again));
    fill_ends(buffers[i], i, 20 + i);
    OK(cuIpcCloseMemHandle(buffers[i]));
  }
  EXPECT(cuIpcCloseMemHandle(buffers[0]) != CUDA_SUCCESS);
  OK(open_handle(&again, handles[1]));
  EXPECT(ends_hold(again, 1, 21));
  OK(cuIpcCloseMemHandle(again));
  EXPECT(open_handle(&again, (CUipcMemHandle){{0}}) != CUDA_SUCCESS);
  OK(cuMemFreeHost(on_host(KIB, 0)));
}

// Prints the status of a request for the handle of each of two neighbours.
static void handles_of_neighbours(void) {
  enter(0);
  CUdeviceptr first = on_device(1000), second = on_device(1000);
  CUipcMemHandle handle;
  printf("%d %d\n", cuIpcGetMemHandle(&handle, first), cuIpcGetMemHandle(&handle, second));
  OK(cuMemFree(first));
  OK(cuMemFree(second));
}

MAIN(CASE(fork_after_use), CASE(fork_before_use), CASE(exit_handler), CASE(late_exit_handler),
     CASE(export_buffers), CASE(import_buffers), CASE(handles_of_neighbours))
