/* Entries to kernels in a library that TVM links and loads. It follows thread_pool.c, and does for that library what
   deploy/cpu/runtime.py does for ours. The library's other functions then share the pool, so that two do not compete. */
#include <dlfcn.h>

/* One copy serves a library, however many sets of kernels it holds. */
#pragma weak tilescout_launch
#pragma weak tilescout_use_threads
/* LLVM defines these where code uses them, and TVM fills them in as it loads the library. */
extern void *__TVMBackendParallelLaunch __attribute__((weak));
extern void *__TVMBackendParallelBarrier __attribute__((weak));

static pthread_once_t joined = PTHREAD_ONCE_INIT;
static int threads = THREADS;

static void join_pool(void) {
#ifdef __linux__
  cpu_set_t allowed;
  if (!sched_getaffinity(0, sizeof allowed, &allowed) && CPU_COUNT(&allowed) < threads) threads = CPU_COUNT(&allowed);
#endif
  /* Only TVM's own pool has barriers. */
  if (!&__TVMBackendParallelLaunch || &__TVMBackendParallelBarrier) return;
  /* The workers outlive the executable, so their code must never be unmapped. */
  Dl_info library;
  if (dladdr(&joined, &library) && dlopen(library.dli_fname, RTLD_NOW | RTLD_NOLOAD | RTLD_NODELETE)) {
    __TVMBackendParallelLaunch = tilescout_launch;
  }
}

#define EXPORT(name)                                                            \
  int __tvm_ffi_##name##_body(void *, void *, int32_t, void *);                 \
  int __tvm_ffi_##name(void *self, void *values, int32_t count, void *result) { \
    pthread_once(&joined, join_pool);                                           \
    tilescout_use_threads(threads);                                             \
    return __tvm_ffi_##name##_body(self, values, count, result);                \
  }
