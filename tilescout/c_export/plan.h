/* An execution plan as C. tables.py writes its contents, and runtime.c runs it.
 *
 * Whatever follows from a call's sizes is a position in one vector, `values`, which `evaluate` fills. */
#include <tvm/ffi/c_api.h>

typedef struct {
  enum { WEIGHT, PACKED, BUFFER, CACHE } kind;
  /* The offset is a weight's, in the file. */
  size_t bytes, offset;
} Memory;

typedef struct {
  const char *name, *dtype;
  DLDataType type;
  int memory, rank, shape_at;
  /* The highest shape and then its strides, which is what a function is shown at any size. */
  const int64_t *layout;
} Slot;

typedef struct {
  const char *name;
  TVMFFISafeCallType function;
  int count;
  const int *slots;
  int64_t sizes;
  int sizes_at;
} Step;

typedef struct {
  const char *name;
  int64_t lowest, highest;
  /* Whether it is 0 in an empty state. Then its size in the state after a call, or -1 if the state lacks it. */
  int grows, after_at;
} Dimension;

/* An axis of an input that is a dimension by itself. */
typedef struct {
  int input, axis, dimension;
} Axis;

typedef struct {
  const char *words;
  int margin_at;
} Condition;

/* The lowest and the highest value in a slot, then Bounds.step. `upto` is a slot, or -1. */
typedef struct {
  int slot, limits_at, upto;
} Guard;

typedef struct {
  int before, after;
} Copy;

#define TABLE(type) \
  struct {          \
    int count;      \
    const type *at; \
  }

typedef struct {
  int threads;
  /* Whether the steps leave the inputs as they are, so that they may work in the caller's memory. */
  int in_place;
  size_t weights_bytes;
  uint64_t weights_sum, weights_sum_of_sums;
  TABLE(char *const) features;
  TABLE(Memory) memories;
  TABLE(Slot) slots;
  TABLE(int) inputs, outputs;
  TABLE(Step) setup, steps;
  TABLE(Dimension) dimensions;
  TABLE(Axis) axes;
  TABLE(Condition) conditions;
  TABLE(Guard) bounds, guards;
  TABLE(Copy) copies;
} Plan;

#define EACH(entry, table) \
  for (__typeof__(*plan.table.at) *entry = plan.table.at; entry < plan.table.at + plan.table.count; entry++)

/* The kinds of step in ir/sizes.py. They round down, and may be computed where they are not used. */
static inline int64_t size_min(int64_t first, int64_t second) { return first < second ? first : second; }
static inline int64_t size_max(int64_t first, int64_t second) { return first > second ? first : second; }
static inline int64_t size_div(int64_t first, int64_t second) {
  return second ? first / second - (first % second && (first < 0) != (second < 0)) : 0;
}
static inline int64_t size_mod(int64_t first, int64_t second) { return first - size_div(first, second) * second; }
