/* What an exported library asks of the system: the CPU's features, threads, memory, and the file of weights. */
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <unistd.h>

static _Thread_local char last_error[1024];

__attribute__((format(printf, 1, 2))) static int fail(const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(last_error, sizeof last_error, format, arguments);
  va_end(arguments);
  return -1;
}

/* Features are spelt as in /proc/cpuinfo. Gives 1, 0, or -1 if it cannot tell. */
static int cpu_has(const char *feature) {
#ifdef __aarch64__
  /* From the bits that the file is made of, which an emulator sets too. */
  return !strcmp(feature, "asimddp") ? getauxval(AT_HWCAP) >> 20 & 1
         : !strcmp(feature, "i8mm")  ? getauxval(AT_HWCAP2) >> 13 & 1
         : !strcmp(feature, "bf16")  ? getauxval(AT_HWCAP2) >> 14 & 1
                                     : 0;
#else
  FILE *file = fopen("/proc/cpuinfo", "re");
  if (!file) return fail("Cannot read the CPU's features from /proc/cpuinfo: %s.", strerror(errno));
  char word[64];
  int found = 0;
  /* The first processor's flags end before its bogomips. */
  while (!found && fscanf(file, "%63s", word) == 1 && strcmp(word, "bogomips")) found = !strcmp(word, feature);
  fclose(file);
  return found;
#endif
}

static int require_features(void) {
  EACH(feature, features) {
    int has = cpu_has(*feature);
    if (!has) fail("This library uses instructions that this CPU lacks: %s. Export it for this machine.", *feature);
    if (has != 1) return -1;
  }
  return 0;
}

static int within_allowed_cpus(int threads) {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) ? threads : size_min(threads, CPU_COUNT(&allowed));
}

/* The system gives it pages as they are first written. Huge ones would hold all of a cache that is mostly unused. */
static void *map_buffer(const Memory *memory) {
  void *start = mmap(NULL, memory->bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) return NULL;
  madvise(start, memory->bytes + 1, memory->kind == CACHE ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
  return start;
}

static void unmap_buffer(void *start, const Memory *memory) {
  if (start) munmap(start, memory->bytes + 1);
}

/* Fletcher's checksum, on 64-bit words so that it keeps up with memory. */
static int has_checksum(const uint64_t *words) {
  uint64_t sum = 0, sum_of_sums = 0;
  for (size_t at = 0; at < plan.weights_bytes / sizeof *words; at++) sum_of_sums += sum += words[at];
  return sum == plan.weights_sum && sum_of_sums == plan.weights_sum_of_sums;
}

static void *map_weights(const char *path) {
  int file = path ? open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK) : -1;
  if (file < 0) return fail("Cannot open %s: %s.", path ? path : "NULL", path ? strerror(errno) : "give a path"), NULL;
  int fits = lseek(file, 0, SEEK_END) == (off_t)plan.weights_bytes;
  void *start = fits ? mmap(NULL, plan.weights_bytes, PROT_READ, MAP_PRIVATE, file, 0) : NULL;
  if (start == MAP_FAILED) fail("Cannot map %s: %s.", path, strerror(errno));
  close(file);
  if (start == MAP_FAILED) return NULL;
  if (start) {
    madvise(start, plan.weights_bytes, MADV_HUGEPAGE);
    if (has_checksum(start)) return start;
    munmap(start, plan.weights_bytes);
  }
  return fail("%s is damaged, or does not hold this library's weights. Use the files of one export.", path), NULL;
}
