/* Runs launch plans from TVM's packed functions, as deploy/cuda/launch.py does from Python. The plans follow this text
   as tables. It needs only NVIDIA's driver, which it opens on the first call, so the library links and loads without one. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <tvm/ffi/c_api.h>
#include <tvm/ffi/extra/c_env_api.h>

enum { MOST_DEVICES = 64, MOST_AXES = 5, MAP_BYTES = 128, ALIGNMENT = 16 };
/* The driver's numbers for these. */
enum { MOST_DYNAMIC_SHARED = 8, CLUSTER = 4, PROGRAMMATIC_LAUNCH = 6, RELAXED_CAPTURE = 2 };

/* An address, or with a rank above 0 a tensor map. Memories are numbered: the call's tensors, then the workspaces. */
typedef struct {
  int memory, rank, type, swizzle, promotion, im2col;
  uint64_t offset, shape[MOST_AXES], strides[MOST_AXES];
  uint32_t box[MOST_AXES], steps[MOST_AXES];
  int lower[MOST_AXES], upper[MOST_AXES];
} Argument;

typedef struct {
  const char *kernel;
  unsigned grid[3], block[3], cluster[3], shared_bytes, overlaps, count;
  const Argument *arguments;
  void *functions[MOST_DEVICES];
} Launch;

/* Each stream has its own, so calls on different streams may overlap. */
typedef struct Workspaces {
  struct Workspaces *next;
  int device;
  void *stream;
  uint64_t addresses[];
} Workspaces;

typedef struct {
  /* Tried in turn, up to a null. */
  const void *const *images;
  int count;
  const uint64_t *workspace_bytes;
  Workspaces *workspaces;
  void *modules[MOST_DEVICES];
} Library;

typedef struct {
  Library *library;
  int tensors, count;
  Launch *launches;
} Stage;

typedef struct {
  unsigned kind, padding, value[16];
} Attribute;

typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void *stream;
  Attribute *attributes;
  unsigned count;
} Configuration;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *driver, *contexts[MOST_DEVICES];

static int fail(const char *kind, const char *message) {
  TVMFFIErrorSetRaisedFromCStr(kind, message);
  return -1;
}

static int refused(const char *name, int status) {
  char message[256];
  const char *reason = NULL;
  int (*explain)(int, const char **) = dlsym(driver, "cuGetErrorString");
  if (explain) explain(status, &reason);
  snprintf(message, sizeof message, "CUDA's %s failed: %s (%d).", name, reason ? reason : "unknown error", status);
  return fail("RuntimeError", message);
}

/* The status of a call into the driver, given its parameters' types and then its arguments. Use it under the lock. */
#define STATUS(name, types, ...)                    \
  ({                                                \
    static int(*function) types;                    \
    if (!function) function = dlsym(driver, #name); \
    function ? function(__VA_ARGS__) : -1;          \
  })
#define CALL(name, types, ...)                       \
  do {                                               \
    int status = STATUS(name, types, __VA_ARGS__);   \
    if (status) return refused(#name, status);       \
  } while (0)

/* Makes the device's primary context, which TVM also uses, the current one. */
static int enter(int ordinal) {
  if (!driver && !(driver = dlopen(DRIVER, RTLD_NOW))) return fail("RuntimeError", "NVIDIA's driver is not installed.");
  if (!contexts[ordinal]) {
    int device;
    CALL(cuInit, (unsigned), 0);
    CALL(cuDeviceGet, (int *, int), &device, ordinal);
    CALL(cuDevicePrimaryCtxRetain, (void **, int), &contexts[ordinal], device);
  }
  CALL(cuCtxPushCurrent_v2, (void *), contexts[ordinal]);
  return 0;
}

static int load(const Stage *stage, int device) {
  void **module = &stage->library->modules[device];
  int loading = 0;
  for (const void *const *image = stage->library->images; !*module && *image; image++) {
    if ((loading = STATUS(cuModuleLoadData, (void **, const void *), module, *image))) *module = NULL;
  }
  if (!*module) return refused("cuModuleLoadData", loading);
  for (Launch *launch = stage->launches; launch < stage->launches + stage->count; launch++) {
    void *kernel;
    CALL(cuModuleGetFunction, (void **, void *, const char *), &kernel, *module, launch->kernel);
    if (launch->shared_bytes) CALL(cuFuncSetAttribute, (void *, int, int), kernel, MOST_DYNAMIC_SHARED, launch->shared_bytes);
    launch->functions[device] = kernel;
  }
  return 0;
}

static Workspaces *find_workspaces(const Library *library, int device, void *stream) {
  Workspaces *found = library->workspaces;
  while (found && (found->device != device || found->stream != stream)) found = found->next;
  return found;
}

/* They start as zeros. */
static int add_workspaces(Library *library, int device, void *stream) {
  uint64_t addresses[library->count + 1];
  for (int number = 0; number < library->count; number++) {
    CALL(cuMemAlloc_v2, (uint64_t *, size_t), &addresses[number], library->workspace_bytes[number]);
    CALL(cuMemsetD8Async, (uint64_t, unsigned char, size_t, void *), addresses[number], 0, library->workspace_bytes[number], stream);
  }
  Workspaces *added = malloc(sizeof *added + sizeof addresses);
  if (!added) return fail("MemoryError", "There is no memory left.");
  *added = (Workspaces){library->workspaces, device, stream};
  for (int number = 0; number < library->count; number++) added->addresses[number] = addresses[number];
  library->workspaces = added;
  return 0;
}

/* In relaxed mode, loading and allocating are allowed while a CUDA graph is captured. */
static int set_up(const Stage *stage, int device, void *stream) {
  int loaded = stage->launches[stage->count - 1].functions[device] != NULL, mode = RELAXED_CAPTURE;
  int allocated = find_workspaces(stage->library, device, stream) != NULL;
  if (loaded && allocated) return 0;
  CALL(cuThreadExchangeStreamCaptureMode, (int *), &mode);
  int failed = (!loaded && load(stage, device)) || (!allocated && add_workspaces(stage->library, device, stream));
  STATUS(cuThreadExchangeStreamCaptureMode, (int *), &mode);
  return -failed;
}

/* Not interleaved, and what lies outside the tensor reads as zero. */
static int encode(const Argument *view, uint64_t address, void *map) {
  typedef const uint64_t *Sizes;
  typedef const uint32_t *Counts;
  if (view->im2col) {
    CALL(cuTensorMapEncodeIm2col,
         (void *, int, int, uint64_t, Sizes, Sizes, const int *, const int *, unsigned, unsigned, Counts, int, int, int, int),
         map, view->type, view->rank, address + view->offset, view->shape, view->strides, view->lower, view->upper,
         view->box[0], view->box[1], view->steps, 0, view->swizzle, view->promotion, 0);
  } else {
    CALL(cuTensorMapEncodeTiled, (void *, int, int, uint64_t, Sizes, Sizes, Counts, Counts, int, int, int, int), map,
         view->type, view->rank, address + view->offset, view->shape, view->strides, view->box, view->steps, 0,
         view->swizzle, view->promotion, 0);
  }
  return 0;
}

static int start(const Launch *launch, uint64_t *addresses, int device, void *stream) {
  _Alignas(MAP_BYTES) char maps[launch->count + 1][MAP_BYTES];
  void *pointers[launch->count + 1];
  for (unsigned number = 0; number < launch->count; number++) {
    const Argument *argument = &launch->arguments[number];
    pointers[number] = argument->rank ? (void *)maps[number] : &addresses[argument->memory];
    if (argument->rank && encode(argument, addresses[argument->memory], maps[number])) return -1;
  }
  const unsigned *grid = launch->grid, *block = launch->block, *cluster = launch->cluster;
  _Alignas(8) Attribute attributes[2];
  Configuration configuration = {
      {grid[0], grid[1], grid[2]}, {block[0], block[1], block[2]}, launch->shared_bytes, stream, attributes, 0};
  if (cluster[0] * cluster[1] * cluster[2] > 1) {
    attributes[configuration.count++] = (Attribute){CLUSTER, 0, {cluster[0], cluster[1], cluster[2]}};
  }
  if (launch->overlaps) attributes[configuration.count++] = (Attribute){PROGRAMMATIC_LAUNCH, 0, {1}};
  CALL(cuLaunchKernelEx, (Configuration *, void *, void **, void **), &configuration, launch->functions[device], pointers, NULL);
  return 0;
}

static int queue(const Stage *stage, uint64_t *addresses, int device) {
  void *stream = TVMFFIEnvGetStream(kDLCUDA, device);
  if (set_up(stage, device, stream)) return -1;
  const Workspaces *workspaces = find_workspaces(stage->library, device, stream);
  for (int number = 0; number < stage->library->count; number++) {
    addresses[stage->tensors + number] = workspaces->addresses[number];
  }
  for (int number = 0; number < stage->count; number++) {
    if (start(&stage->launches[number], addresses, device, stream)) return -1;
  }
  return 0;
}

static const DLTensor *as_tensor(const TVMFFIAny *value) {
  if (value->type_index == kTVMFFITensor) return (const DLTensor *)(value->v_obj + 1);
  return value->type_index == kTVMFFIDLTensorPtr ? value->v_ptr : NULL;
}

/* Relax has checked the tensors' shapes and types. */
static int run(const Stage *stage, const TVMFFIAny *values, int count) {
  if (count != stage->tensors) return fail("TypeError", "A tilescout kernel was given the wrong number of tensors.");
  uint64_t addresses[count + stage->library->count];
  int device = 0;
  for (int number = 0; number < count; number++) {
    const DLTensor *tensor = as_tensor(&values[number]);
    if (!tensor || tensor->device.device_type != kDLCUDA || (number && tensor->device.device_id != device)) {
      return fail("ValueError", "A tilescout kernel for CUDA takes tensors that are all on one GPU.");
    }
    device = tensor->device.device_id;
    addresses[number] = (uintptr_t)tensor->data + tensor->byte_offset;
    if (addresses[number] % ALIGNMENT) return fail("ValueError", "A tilescout kernel's tensors must be aligned to 16 bytes.");
  }
  if (device < 0 || device >= MOST_DEVICES) return fail("ValueError", "A tilescout kernel runs on the first 64 GPUs.");
  if (!stage->count) return 0;
  pthread_mutex_lock(&lock);
  int failed = enter(device);
  if (!failed) {
    void *context;
    failed = queue(stage, addresses, device);
    STATUS(cuCtxPopCurrent_v2, (void **), &context);
  }
  pthread_mutex_unlock(&lock);
  return failed;
}

#define EXPORT(name, stage)                                                                      \
  int __tvm_ffi_##name(void *self, const TVMFFIAny *values, int32_t count, TVMFFIAny *result) { \
    return run(&stage, values, count);                                                           \
  }
