/* Runs a kernel's library without TVM, so that an emulator can run code for another CPU.
   Usage: emulated LIBRARY FUNCTION then, for each tensor, FILE CODE BITS SIZE,SIZE,... The files change in place. */
#include <dlfcn.h>
#include <dlpack/dlpack.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <tvm/ffi/c_api.h>
#include <unistd.h>

void TVMFFIErrorSetRaisedFromCStrParts(const char *kind, const char **parts, int32_t count) {
  for (int part = 0; part < count; part++) fputs(parts[part], stderr);
}

static void *allocate(int device, int number, uint64_t bytes, int code, int bits) { return aligned_alloc(64, bytes + 64); }

static int release(int device, int number, void *memory) {
  free(memory);
  return 0;
}

static void provide(void *library, const char *name, void *function) {
  void **slot = dlsym(library, name);
  if (slot) *slot = function;
}

int main(int count, char **words) {
  void *library = dlopen(words[1], RTLD_NOW);
  provide(library, "__TVMBackendAllocWorkspace", allocate);
  provide(library, "__TVMBackendFreeWorkspace", release);
  static DLTensor tensors[8];
  static TVMFFIAny arguments[8], result;
  static int64_t shapes[8][8];
  int used = 0;
  for (char **word = words + 3; *word; word += 4, used++) {
    int file = open(word[0], O_RDWR), rank = 0;
    for (char *size = strtok(word[3], ","); size; size = strtok(NULL, ",")) shapes[used][rank++] = atol(size);
    void *data = mmap(NULL, lseek(file, 0, SEEK_END), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    tensors[used] = (DLTensor){data, {kDLCPU, 0}, rank, {atoi(word[1]), atoi(word[2]), 1}, shapes[used]};
    arguments[used].type_index = kTVMFFIDLTensorPtr;
    arguments[used].v_ptr = &tensors[used];
  }
  return ((TVMFFISafeCallType)dlsym(library, words[2]))(NULL, arguments, used, &result) != 0;
}
