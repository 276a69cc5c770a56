/* A stand-in for NVIDIA's driver that runs nothing, and writes down what it is asked. Handles count up from 4096. */
#include <stdint.h>
#include <stdio.h>
#include <string.h>

char calls[1 << 16];
static uint64_t handles;
#define SAY(...) (sprintf(calls + strlen(calls), __VA_ARGS__), 0)
#define LIST(values, count) for (int at = 0; at < (count); at++) SAY(" %lld", (long long)(values)[at])

typedef struct {
  unsigned sizes[7];
  void *stream;
  struct { unsigned kind, padding, value[16]; } *attributes;
  unsigned count;
} Configuration;
/* How many of a launch's arguments to write down. */
int arguments;

int cuInit(unsigned flags) { return 0; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, 0; }
int cuDevicePrimaryCtxRetain(uint64_t *context, int device) { return *context = 1, 0; }
int cuCtxPushCurrent_v2(void *context) { return SAY("push\n"); }
int cuCtxPopCurrent_v2(void **context) { return SAY("pop\n"); }
int cuThreadExchangeStreamCaptureMode(int *mode) { return 0; }
int cuModuleLoadData(uint64_t *module, const char *image) { return strcmp(image, "code") ? 209 : (*module = 1, 0); }
int cuModuleGetFunction(const char **function, void *module, const char *name) { return *function = name, 0; }
int cuFuncSetAttribute(const char *function, int kind, int value) { return SAY("set %s %d %d\n", function, kind, value); }
int cuMemAlloc_v2(uint64_t *address, size_t size) { return *address = handles += 4096, 0; }
int cuMemsetD8Async(uint64_t address, unsigned char byte, size_t size, void *stream) {
  return SAY("fill %lu %d %zu\n", address, byte, size);
}

int cuTensorMapEncodeTiled(uint64_t *map, int type, int rank, uint64_t address, uint64_t *shape, uint64_t *strides,
                           unsigned *box, unsigned *steps, int interleave, int swizzle, int promotion, int fill) {
  SAY("tiled %d", type);
  LIST(shape, rank);
  LIST(strides, rank - 1);
  LIST(box, rank);
  LIST(steps, rank);
  *map = (uintptr_t)map % 64 ? 0 : address;
  return SAY(" %d %d %d %d\n", interleave, swizzle, promotion, fill);
}

int cuTensorMapEncodeIm2col(uint64_t *map, int type, int rank, uint64_t address, uint64_t *shape, uint64_t *strides,
                            int *lower, int *upper, unsigned channels, unsigned pixels, unsigned *steps, int interleave,
                            int swizzle, int promotion, int fill) {
  SAY("im2col %d", type);
  LIST(shape, rank);
  LIST(strides, rank - 1);
  LIST(lower, rank - 2);
  LIST(upper, rank - 2);
  SAY(" %u %u", channels, pixels);
  LIST(steps, rank);
  *map = (uintptr_t)map % 64 ? 0 : address;
  return SAY(" %d %d %d %d\n", interleave, swizzle, promotion, fill);
}

int cuTensorMapReplaceAddress(uint64_t *map, uint64_t address) { return *map = address, 0; }

int cuLaunchKernelEx(Configuration *launch, const char *function, uint64_t **pointers, void *extra) {
  SAY("launch %s", function);
  LIST(launch->sizes, 7);
  for (unsigned each = 0; each < launch->count; each++) {
    SAY(" kind %u", launch->attributes[each].kind);
    LIST(launch->attributes[each].value, 3);
  }
  SAY(" on %lu:", (uintptr_t)launch->stream);
  for (int each = 0; each < arguments; each++) SAY(" %lu", *pointers[each]);
  return SAY("\n");
}
