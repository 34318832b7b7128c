// A pinned block of several pages, as the host's side of each call that can have one.
#include "common.h"

// The block as rows, and as slices of rows.
enum { WIDTH = 3072, HEIGHT = 3072, DEPTH = 8, SIZE = WIDTH * HEIGHT };
static const size_t PAGE = 2 * MIB;

static unsigned char *host, *expected;
static CUstream stream;

// Under the pool it starts within a page, as the second of two such blocks is likely to. In segment
// mode each such block has a segment of its own, and starts where that does.
static unsigned char* spanning_block(void) {
  unsigned char* block = on_host(SIZE, 0);
  for (int i = 0; i < 3 && (uintptr_t)block % PAGE == 0; i++) block = on_host(SIZE, 0);
  EXPECT((uintptr_t)block % PAGE != 0 || !is_pooled() || getenv("STRATAPOOL_HEAP_MODE"));
  return block;
}

static void start(void) {
  enter(0);
  host = spanning_block();
  expected = malloc(SIZE);
  stream = new_stream();
}

// The offset of the first page that starts within the block.
static size_t boundary(void) { return PAGE - (uintptr_t)host % PAGE; }

// ---- Fills ----

typedef struct {
  size_t offset, pitch, row_bytes, height;
} Area;

typedef enum { BLOCKING, QUEUED, CAPTURED } Way;

static const unsigned VALUE = 0x11223344;
static const unsigned char GAP = 0xee;

static CUresult fill_and_wait(Area area, size_t element) {
  const CUdeviceptr to = (uintptr_t)host + area.offset;
  const size_t width = area.row_bytes / element;
  if (area.height == 1) {
    return element == 1   ? cuMemsetD8(to, VALUE & 0xff, width)
           : element == 2 ? cuMemsetD16(to, VALUE & 0xffff, width)
                          : cuMemsetD32(to, VALUE, width);
  }
  return element == 1   ? cuMemsetD2D8(to, area.pitch, VALUE & 0xff, width, area.height)
         : element == 2 ? cuMemsetD2D16(to, area.pitch, VALUE & 0xffff, width, area.height)
                        : cuMemsetD2D32(to, area.pitch, VALUE, width, area.height);
}

static CUresult queue_fill(Area area, size_t element) {
  const CUdeviceptr to = (uintptr_t)host + area.offset;
  const size_t width = area.row_bytes / element, pitch = area.pitch, height = area.height;
  if (height == 1) {
    return element == 1   ? cuMemsetD8Async(to, VALUE & 0xff, width, stream)
           : element == 2 ? cuMemsetD16Async(to, VALUE & 0xffff, width, stream)
                          : cuMemsetD32Async(to, VALUE, width, stream);
  }
  return element == 1   ? cuMemsetD2D8Async(to, pitch, VALUE & 0xff, width, height, stream)
         : element == 2 ? cuMemsetD2D16Async(to, pitch, VALUE & 0xffff, width, height, stream)
                        : cuMemsetD2D32Async(to, pitch, VALUE, width, height, stream);
}

// Sets the whole block to `GAP`, and `expected` to what a fill should make of that.
static void prepare_fill(Area area, size_t element) {
  memset(host, GAP, SIZE);
  memset(expected, GAP, SIZE);
  for (size_t y = 0; y < area.height; y++) {
    unsigned char* row = expected + area.offset + y * area.pitch;
    for (size_t x = 0; x < area.row_bytes; x += element) memcpy(row + x, &VALUE, element);
  }
}

static void check_fill(Area area, size_t element, Way way) {
  printf("%zu rows of %zu bytes, in elements of %zu\n", area.height, area.row_bytes, element);
  prepare_fill(area, element);
  if (way == BLOCKING) {
    OK(fill_and_wait(area, element));
  } else if (way == QUEUED) {
    hold(stream, UNTIL_RELEASED);
    OK(queue_fill(area, element));
    EXPECT(is_held() && is_all(host, SIZE, GAP));
    release();
    OK(cuStreamSynchronize(stream));
  } else {
    OK(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    OK(queue_fill(area, element));
    EXPECT(is_all(host, SIZE, GAP));
    end_and_launch(stream);
  }
  EXPECT(memcmp(host, expected, SIZE) == 0);
}

static void check_fills(Way way) {
  start();
  prepare_holds();
  const Area areas[] = {
      {0, 0, SIZE, 1},
      {12, 0, SIZE - 32, 1},
      // One that just crosses into a page, and one that ends with a page.
      {boundary() - 4, 0, 8, 1},
      {boundary() - 4, 0, PAGE + 4, 1},
      // Rows that are longer than a page, that are shorter, and that leave no gaps.
      {512, 3 * MIB, 3 * MIB - 1024, 3},
      {512, 100 * KIB, 99 * KIB, 90},
      {512, WIDTH, WIDTH, HEIGHT - 1},
      // No row crosses into a page, but a gap does.
      {boundary() - 512, KIB, 256, 2},
  };
  for (size_t i = 0; i < COUNT(areas); i++) {
    for (size_t element = 1; element <= 4; element *= 2) check_fill(areas[i], element, way);
  }
}

static void blocking_fills(void) { check_fills(BLOCKING); }

static void queued_fills(void) { check_fills(QUEUED); }

static void captured_fills(void) { check_fills(CAPTURED); }

// ---- Everything else ----

// Why the step under way has stopped, or empty.
static char setback[80];

// A call of a step. It is found by name, since the simulated driver lacks many of them.
#define TEXT(name) #name
#define TRY(name, ...)                                                                 \
  do {                                                                                 \
    __typeof__(&name) function;                                                        \
    CUresult status;                                                                   \
    if (*setback) break;                                                               \
    if (!SET(function, dlsym(RTLD_DEFAULT, TEXT(name)))) {                             \
      snprintf(setback, sizeof setback, "skipped, since the driver has no %s", #name); \
    } else if ((status = function(__VA_ARGS__))) {                                     \
      snprintf(setback, sizeof setback, "status %d from %s", status, #name);           \
    }                                                                                  \
  } while (0)

// One end of a copy.
typedef struct {
  const char* name;
  CUmemorytype type;
  CUdeviceptr address;
} End;

static End pinned, other_pinned, pageable, device;

// Whether the step is to run. An argument picks those whose names contain it.
static bool begin(const char* step) {
  *setback = 0;
  return !arguments[0] || strstr(step, arguments[0]);
}

// A refusal is only printed, since the driver may refuse the same for its own memory.
static void conclude(const char* step, End result) {
  static unsigned char downloaded[SIZE];
  const void* bytes = (void*)result.address;
  TRY(cuCtxSynchronize, );
  if (result.type == CU_MEMORYTYPE_DEVICE) {
    TRY(cuMemcpyDtoH, downloaded, result.address, SIZE);
    bytes = downloaded;
  }
  const bool is_wrong = !*setback && memcmp(bytes, expected, SIZE) != 0;
  printf("%s: %s\n", step, *setback ? setback : is_wrong ? "status 0, WRONG BYTES" : "status 0");
  failures += is_wrong;
  cuCtxSynchronize();
}

static void put(End end, const unsigned char* bytes) {
  if (end.type == CU_MEMORYTYPE_HOST) {
    memcpy((void*)end.address, bytes, SIZE);
  } else {
    TRY(cuMemcpyHtoD, end.address, bytes, SIZE);
    TRY(cuCtxSynchronize, );
  }
}

// The pattern is new for each step, and differs from page to page.
static void prepare_copy(End to, End from) {
  static uint64_t state = 1;
  memset(expected, GAP, SIZE);
  put(to, expected);
  for (size_t at = 0; at < SIZE; at += sizeof state) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    memcpy(expected + at, &state, sizeof state);
  }
  put(from, expected);
}

// The fields that the descriptions of 2D and 3D copies have in common.
#define ENDS(to, from)                                                                   \
  .srcMemoryType = from.type, .srcHost = (void*)from.address, .srcDevice = from.address, \
  .srcPitch = WIDTH, .dstMemoryType = to.type, .dstHost = (void*)to.address,             \
  .dstDevice = to.address, .dstPitch = WIDTH, .WidthInBytes = WIDTH
#define SLICES \
  .srcHeight = HEIGHT / DEPTH, .dstHeight = HEIGHT / DEPTH, .Height = HEIGHT / DEPTH, .Depth = DEPTH

static CUDA_MEMCPY2D rows(End to, End from) {
  return (CUDA_MEMCPY2D){ENDS(to, from), .Height = HEIGHT};
}

static CUDA_MEMCPY3D slices(End to, End from) { return (CUDA_MEMCPY3D){ENDS(to, from), SLICES}; }

static void copy(End to, End from) { TRY(cuMemcpy, to.address, from.address, SIZE); }

static void copy_async(End to, End from) {
  TRY(cuMemcpyAsync, to.address, from.address, SIZE, stream);
}

// Two halves side by side, so that the driver cannot take the rows for one run of bytes.
static void copy_2d_async(End to, End from) {
  CUDA_MEMCPY2D plan = rows(to, from);
  plan.WidthInBytes = WIDTH / 2;
  TRY(cuMemcpy2DAsync, &plan, stream);
  plan.srcXInBytes = plan.dstXInBytes = WIDTH / 2;
  TRY(cuMemcpy2DAsync, &plan, stream);
}

static void copy_2d_unaligned(End to, End from) {
  CUDA_MEMCPY2D plan = rows(to, from);
  TRY(cuMemcpy2DUnaligned, &plan);
}

static void copy_3d(End to, End from) {
  CUDA_MEMCPY3D plan = slices(to, from);
  TRY(cuMemcpy3D, &plan);
}

static void copy_3d_async(End to, End from) {
  CUDA_MEMCPY3D plan = slices(to, from);
  plan.WidthInBytes = WIDTH / 2;
  TRY(cuMemcpy3DAsync, &plan, stream);
  plan.srcXInBytes = plan.dstXInBytes = WIDTH / 2;
  TRY(cuMemcpy3DAsync, &plan, stream);
}

static void copy_3d_peer(End to, End from) {
  CUDA_MEMCPY3D_PEER plan = {ENDS(to, from), SLICES, .srcContext = context, .dstContext = context};
  TRY(cuMemcpy3DPeer, &plan);
}

static void copy_d_to_d(End to, End from) { TRY(cuMemcpyDtoD, to.address, from.address, SIZE); }

static void copy_d_to_d_async(End to, End from) {
  TRY(cuMemcpyDtoDAsync, to.address, from.address, SIZE, stream);
}

static void copy_peer(End to, End from) {
  TRY(cuMemcpyPeer, to.address, context, from.address, context, SIZE);
}

static void copy_peer_async(End to, End from) {
  TRY(cuMemcpyPeerAsync, to.address, context, from.address, context, SIZE, stream);
}

#if CUDA_VERSION >= 13000
static void copy_batch(End to, End from) {
  CUdeviceptr targets[] = {to.address, to.address + SIZE / 2};
  CUdeviceptr sources[] = {from.address, from.address + SIZE / 2};
  size_t sizes[] = {SIZE / 2, SIZE / 2}, first = 0;
  CUmemcpyAttributes attributes = {.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
  TRY(cuMemcpyBatchAsync, targets, sources, sizes, 2, &attributes, &first, 1, stream);
}

static void copy_3d_batch(End to, End from) {
  CUDA_MEMCPY3D_BATCH_OP plan = {
      .src = {.type = CU_MEMCPY_OPERAND_TYPE_POINTER, .op.ptr.ptr = from.address},
      .dst = {.type = CU_MEMCPY_OPERAND_TYPE_POINTER, .op.ptr.ptr = to.address},
      .extent = {WIDTH, HEIGHT / DEPTH, DEPTH},
      .srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
  TRY(cuMemcpy3DBatchAsync, 1, &plan, 0, stream);
}
#endif

static void launch(CUgraph graph) {
  CUgraphExec executable = NULL;
  TRY(cuGraphInstantiateWithFlags, &executable, graph, 0);
  TRY(cuGraphLaunch, executable, stream);
}

static void copy_node(End to, End from) {
  CUDA_MEMCPY3D plan = slices(to, from);
  CUgraph graph = NULL;
  CUgraphNode node;
  TRY(cuGraphCreate, &graph, 0);
  TRY(cuGraphAddMemcpyNode, &node, graph, NULL, 0, &plan, context);
  launch(graph);
}

static void copy_in_capture(End to, End from) {
  CUgraph graph = NULL;
  TRY(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_RELAXED);
  copy_async(to, from);
  // The capture must end even if the copy was refused.
  if (*setback) cuStreamEndCapture(stream, &graph);
  TRY(cuStreamEndCapture, stream, &graph);
  launch(graph);
}

static const End ARRAY = {"array", CU_MEMORYTYPE_ARRAY, 0};

static CUarray new_array(size_t width, size_t height, size_t depth) {
  CUDA_ARRAY3D_DESCRIPTOR layout = {width, height, depth, CU_AD_FORMAT_UNSIGNED_INT8, 1, 0};
  CUarray array = NULL;
  TRY(cuArray3DCreate, &array, &layout);
  return array;
}

// Such an array is short, so the block goes through it in pieces. Some of those span two pages.
static void through_1d_array(End to, End from) {
  const size_t piece = 3 * WIDTH;
  CUarray array = new_array(piece, 0, 0);
  for (size_t at = 0; at < SIZE; at += piece) {
    if (from.type == CU_MEMORYTYPE_HOST) {
      TRY(cuMemcpyHtoA, array, 0, (void*)(from.address + at), piece);
    } else {
      TRY(cuMemcpyDtoA, array, 0, from.address + at, piece);
    }
    if (to.type == CU_MEMORYTYPE_HOST) {
      TRY(cuMemcpyAtoH, (void*)(to.address + at), array, 0, piece);
    } else {
      TRY(cuMemcpyAtoD, to.address + at, array, 0, piece);
    }
  }
}

static void through_2d_array(End to, End from) {
  CUDA_MEMCPY2D in = rows(ARRAY, from), out = rows(to, ARRAY);
  in.dstArray = out.srcArray = new_array(WIDTH, HEIGHT, 0);
  TRY(cuMemcpy2DAsync, &in, stream);
  TRY(cuMemcpy2DAsync, &out, stream);
}

static void through_3d_array(End to, End from) {
  CUDA_MEMCPY3D in = slices(ARRAY, from), out = slices(to, ARRAY);
  in.dstArray = out.srcArray = new_array(WIDTH, HEIGHT / DEPTH, DEPTH);
  TRY(cuMemcpy3D, &in);
  TRY(cuMemcpy3D, &out);
}

typedef struct {
  const char* name;
  void (*run)(End to, End from);
} Copier;

static void check_copy(Copier copier, End to, End from) {
  char step[80];
  snprintf(step, sizeof step, "%s, %s to %s", copier.name, from.name, to.name);
  if (!begin(step)) return;
  prepare_copy(to, from);
  copier.run(to, from);
  conclude(step, to);
}

static void check_copies(void) {
  const Copier copiers[] = {
      CASE(copy),
      CASE(copy_async),
      CASE(copy_2d_async),
      CASE(copy_2d_unaligned),
      CASE(copy_3d),
      CASE(copy_3d_async),
      CASE(copy_3d_peer),
      CASE(copy_d_to_d),
      CASE(copy_d_to_d_async),
      CASE(copy_peer),
      CASE(copy_peer_async),
#if CUDA_VERSION >= 13000
      CASE(copy_batch),
      CASE(copy_3d_batch),
#endif
      CASE(copy_node),
      CASE(copy_in_capture),
      CASE(through_1d_array),
      CASE(through_2d_array),
      CASE(through_3d_array),
  };
  for (size_t i = 0; i < COUNT(copiers); i++) {
    check_copy(copiers[i], device, pinned);
    check_copy(copiers[i], pinned, device);
    check_copy(copiers[i], other_pinned, pinned);
  }
  check_copy((Copier)CASE(copy_async), pageable, pinned);
  check_copy((Copier)CASE(copy_async), pinned, pageable);
}

static void check_fill_node(const char* step, Area area, unsigned element) {
  if (!begin(step)) return;
  prepare_fill(area, element);
  CUDA_MEMSET_NODE_PARAMS plan = {.dst = pinned.address + area.offset,
                                  .pitch = area.pitch,
                                  .value = element == 1 ? VALUE & 0xff : VALUE,
                                  .elementSize = element,
                                  .width = area.row_bytes / element,
                                  .height = area.height};
  CUgraph graph = NULL;
  CUgraphNode node;
  TRY(cuGraphCreate, &graph, 0);
  TRY(cuGraphAddMemsetNode, &node, graph, NULL, 0, &plan, context);
  launch(graph);
  conclude(step, pinned);
}

static void check_written_value(const char* step, size_t offset) {
  if (!begin(step)) return;
  prepare_fill((Area){offset, 0, sizeof VALUE, 1}, sizeof VALUE);
  CUdeviceptr mapped = 0;
  TRY(cuMemHostGetDevicePointer, &mapped, host + offset, 0);
  TRY(cuStreamWriteValue32, stream, mapped, VALUE, 0);
  conclude(step, pinned);
}

// Each thread copies one word of a texture. A block of threads has one row.
#define TEXTURE_READER(fetch)                                                     \
  ".version 7.0\n.target sm_75\n.address_size 64\n"                               \
  ".visible .entry read_texture(.param .u64 texture, .param .u64 words) {\n"      \
  "  .reg .b32 %x, %y, %width, %i, %r, %g, %b, %a;\n  .reg .b64 %texture, %to;\n" \
  "  ld.param.u64 %texture, [texture];\n  ld.param.u64 %to, [words];\n"           \
  "  mov.u32 %x, %tid.x;\n  mov.u32 %y, %ctaid.x;\n  mov.u32 %width, %ntid.x;\n"  \
  "  mad.lo.u32 %i, %y, %width, %x;\n  mad.wide.u32 %to, %i, 4, %to;\n  " fetch   \
  "\n"                                                                            \
  "  st.u32 [%to], %r;\n  ret;\n}\n"

static void read_texture(End to, CUDA_RESOURCE_DESC resource, const char* ptx) {
  CUDA_TEXTURE_DESC sampling = {.flags = CU_TRSF_READ_AS_INTEGER};
  CUtexObject texture = 0;
  CUmodule module = NULL;
  CUfunction kernel = NULL;
  void* parameters[] = {&texture, &to.address};
  TRY(cuTexObjectCreate, &texture, &resource, &sampling, NULL);
  TRY(cuModuleLoadData, &module, ptx);
  TRY(cuModuleGetFunction, &kernel, module, "read_texture");
  TRY(cuLaunchKernel, kernel, HEIGHT, 1, 1, WIDTH / 4, 1, 1, 0, stream, parameters, NULL);
}

static void linear_texture(End to, End from) {
  CUDA_RESOURCE_DESC resource = {
      .resType = CU_RESOURCE_TYPE_LINEAR,
      .res.linear = {from.address, CU_AD_FORMAT_UNSIGNED_INT32, 1, SIZE}};
  read_texture(to, resource,
               TEXTURE_READER("tex.1d.v4.u32.s32 {%r, %g, %b, %a}, [%texture, {%i}];"));
}

static void pitched_texture(End to, End from) {
  CUDA_RESOURCE_DESC resource = {
      .resType = CU_RESOURCE_TYPE_PITCH2D,
      .res.pitch2D = {from.address, CU_AD_FORMAT_UNSIGNED_INT32, 1, WIDTH / 4, HEIGHT, WIDTH}};
  read_texture(to, resource,
               TEXTURE_READER("tex.2d.v4.u32.s32 {%r, %g, %b, %a}, [%texture, {%x, %y}];"));
}

// Prints a line for each step, with no address in it, so that two runs can be compared.
static void other_uses(void) {
  start();
  pinned = (End){"pinned", CU_MEMORYTYPE_HOST, (uintptr_t)host};
  other_pinned = (End){"other pinned", CU_MEMORYTYPE_HOST, (uintptr_t)spanning_block()};
  pageable = (End){"pageable", CU_MEMORYTYPE_HOST, (uintptr_t)malloc(SIZE)};
  device = (End){"device", CU_MEMORYTYPE_DEVICE, on_device(SIZE)};
  check_copies();
  check_fill_node("fill_node, within a page", (Area){boundary() + 512, 0, KIB, 1}, 4);
  check_fill_node("fill_node, bytes", (Area){12, 0, SIZE - 32, 1}, 1);
  check_fill_node("fill_node, words", (Area){12, 0, SIZE - 32, 1}, 4);
  check_fill_node("fill_node, rows", (Area){512, 100 * KIB, 99 * KIB, 90}, 4);
  check_written_value("write_value, first page", 12);
  check_written_value("write_value, later page", boundary() + PAGE + 12);
  check_copy((Copier)CASE(linear_texture), device, pinned);
  check_copy((Copier)CASE(pitched_texture), device, pinned);
}

MAIN(CASE(blocking_fills), CASE(queued_fills), CASE(captured_fills), CASE(other_uses))
