/* Scratch memory for kernels, in place of TVM's runtime. Each thread keeps its blocks from one call to the next. */
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>

/* Its memory follows it, on a cache line. */
typedef struct Block {
  _Alignas(64) struct Block *next;
  size_t bytes;
} Block;

/* The thread's blocks that are not in use, smallest first. */
static pthread_key_t spare;
static pthread_once_t started = PTHREAD_ONCE_INIT;

static void free_all(void *first) {
  for (Block *block = first, *next; block; block = next) {
    next = block->next;
    free(block);
  }
}

static void start(void) { pthread_key_create(&spare, free_all); }

static void *allocate(int device, int ordinal, uint64_t bytes, int code, int bits) {
  pthread_once(&started, start);
  Block *first = pthread_getspecific(spare), **link = &first;
  while (*link && (*link)->bytes < bytes && (*link)->next) link = &(*link)->next;
  Block *block = *link;
  if (block) *link = block->next;
  pthread_setspecific(spare, first);
  if (!block || block->bytes < bytes) {
    free(block);
    if (!(block = aligned_alloc(sizeof *block, (bytes / sizeof *block + 2) * sizeof *block))) return NULL;
    block->bytes = bytes;
  }
  return block + 1;
}

static int release(int device, int ordinal, void *memory) {
  Block *block = (Block *)memory - 1, *first = pthread_getspecific(spare), **link = &first;
  while (*link && (*link)->bytes < block->bytes) link = &(*link)->next;
  block->next = *link;
  *link = block;
  return pthread_setspecific(spare, first);
}

/* LLVM gives kernels weak pointers of these names, which TVM would fill in. */
void *__TVMBackendAllocWorkspace = allocate, *__TVMBackendFreeWorkspace = release;
