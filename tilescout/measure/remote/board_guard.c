/* Loaded first into each session on a board. TVM's RPC server stops serving for good when a session's process exits
 * with an error, and waits for ever on one that hangs. So the process exits with 0 if a kernel crashes, and as soon
 * as the client has gone. */
#define _GNU_SOURCE
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

enum { MOST_SOCKETS = 16, MOST_DESCRIPTORS = 1024 };
enum { FFI_BOOL = 2, FFI_TENSOR_POINTER = 7, FFI_RAW_STRING = 8, FFI_TENSOR = 70, FFI_HEADER = 24 };

static void leave(int signal) { _exit(0); }

static void *leave_with_client(void *unused) {
  struct pollfd sockets[MOST_SOCKETS];
  int count = 0;
  for (int descriptor = 3; descriptor < MOST_DESCRIPTORS && count < MOST_SOCKETS; descriptor++) {
    struct sockaddr_storage peer;
    socklen_t size = sizeof peer;
    if (getpeername(descriptor, (struct sockaddr *)&peer, &size) == 0 && peer.ss_family != AF_UNIX)
      sockets[count++] = (struct pollfd){descriptor, POLLRDHUP, 0};
  }
  while (poll(sockets, count, -1) < 0) continue;
  _exit(0);
}

__attribute__((constructor)) static void guard(void) {
  /* A kernel that overflows its stack leaves none for the handler. */
  static char spare[1 << 16], cpus[16];
  sigaltstack(&(stack_t){.ss_sp = spare, .ss_size = sizeof spare}, NULL);
  const int fatal[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, SIGTRAP};
  for (unsigned each = 0; each < sizeof fatal / sizeof *fatal; each++)
    sigaction(fatal[each], &(struct sigaction){.sa_handler = leave, .sa_flags = SA_ONSTACK}, NULL);
  pthread_t watcher;
  pthread_create(&watcher, NULL, leave_with_client, NULL);
  /* TVM's pool, set to every CPU and unpinned, as the one that a deployed kernel brings is. */
  snprintf(cpus, sizeof cpus, "%ld", sysconf(_SC_NPROCESSORS_ONLN));
  setenv("TVM_NUM_THREADS", cpus, 0);
  setenv("TVM_BIND_THREADS", "0", 0);
}

/* The start of /proc/cpuinfo, in TVM's calling convention. */
int __tvm_ffi_cpuinfo(void *self, const void *arguments, int32_t count, struct {
  int32_t type, padding;
  const char *text;
} *result) {
  static char text[8192];
  FILE *file = fopen("/proc/cpuinfo", "r");
  if (file) {
    text[fread(text, 1, sizeof text - 1, file)] = 0;
    fclose(file);
  }
  result->type = FFI_RAW_STRING;
  result->padding = 0;
  result->text = text;
  return 0;
}

struct value {
  int32_t type, padding;
  char *pointer;
};

struct tensor {
  char *data;
  int32_t device[2], rank, dtype;
  int64_t *shape, *strides;
  uint64_t offset;
};

struct text {
  const char *start;
  size_t length;
};

int TVMFFIFunctionGetGlobal(const struct text *name, void **function);
int TVMFFIFunctionCall(void *function, const struct value *arguments, int32_t count, struct value *result);
int TVMFFIObjectDecRef(void *object);

/* Takes a module, the name of one of its functions, and tensors to call that on. Kernels refuse a tensor with an
 * offset, so each gets its own start instead. */
int __tvm_ffi_call_on_views(void *self, const struct value *arguments, int32_t count, struct value *result) {
  static const char name[] = "ffi.ModuleGetFunction";
  void *look_up;
  struct value function = {0}, wanted[] = {arguments[0], arguments[1], {FFI_BOOL}}, moved[count];
  if (TVMFFIFunctionGetGlobal(&(struct text){name, sizeof name - 1}, &look_up)) return -1;
  int status = TVMFFIFunctionCall(look_up, wanted, 3, &function);
  TVMFFIObjectDecRef(look_up);
  if (status) return status;
  struct tensor tensors[count];
  for (int each = 2; each < count; each++) {
    tensors[each] = *(struct tensor *)(arguments[each].pointer + (arguments[each].type == FFI_TENSOR) * FFI_HEADER);
    tensors[each].data += tensors[each].offset;
    tensors[each].offset = 0;
    moved[each] = (struct value){FFI_TENSOR_POINTER, 0, (char *)&tensors[each]};
  }
  status = TVMFFIFunctionCall(function.pointer, moved + 2, count - 2, result);
  TVMFFIObjectDecRef(function.pointer);
  return status;
}
