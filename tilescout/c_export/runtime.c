/* Runs the plan in tables.h as deploy/model.py and deploy/dimensions.py run one, with the same checks. */
#define _GNU_SOURCE
#include <inttypes.h>
#include <pthread.h>
#include <stdatomic.h>

#include "plan.h"
#include "tables.h"
/* After the tables, which it reads. */
#include "machine.h"

enum { MOST_THREADS = 1024 };

typedef struct {
  atomic_int users;
  char *file;
  void *memories[MEMORIES];
} Weights;

typedef struct SESSION {
  Weights *weights;
  pthread_mutex_t lock;
  int threads, empty;
  /* Where each memory lies, and where it does in this call, which may be with the caller. */
  void *own[MEMORIES], *memories[MEMORIES];
  int64_t sizes[DIMENSIONS], held[DIMENSIONS], values[VALUES];
} Session;

/* thread_pool.c, and what it and the kernels expect of TVM. */
void tilescout_use_threads(int threads);
int tilescout_launch(void *body, void *closure, int unused);
void *__TVMBackendParallelLaunch = tilescout_launch;
static _Thread_local char cause[512];

void TVMFFIErrorSetRaisedFromCStrParts(const char *kind, const char **parts, int32_t count) {
  *cause = 0;
  for (int at = 0; at < count; at++) strncat(cause, parts[at] ? parts[at] : "", sizeof cause - 1 - strlen(cause));
}

void TVMFFIErrorSetRaisedFromCStr(const char *kind, const char *message) {
  TVMFFIErrorSetRaisedFromCStrParts(kind, &message, 1);
}

static const Slot *input_slot(int position) { return &plan.slots.at[plan.inputs.at[position]]; }
static const Slot *output_slot(int position) { return &plan.slots.at[plan.outputs.at[position]]; }
static const int64_t *shape_in(const Session *session, const Slot *slot) { return session->values + slot->shape_at; }

static size_t bytes_of(const Slot *slot, const int64_t *shape) {
  size_t bytes = slot->type.bits / 8;
  for (int axis = 0; axis < slot->rank; axis++) bytes *= shape[axis];
  return bytes;
}

static size_t bytes_in(const Session *session, const Slot *slot) { return bytes_of(slot, shape_in(session, slot)); }

static int read_sizes(Session *session, const tilescout_tensor *inputs) {
  const char *sources[DIMENSIONS], *state = "the state";
  int64_t *sizes = session->sizes;
  for (int at = 0; at < plan.dimensions.count; at++) {
    const Dimension *dimension = &plan.dimensions.at[at];
    sources[at] = (session->empty ? dimension->grows : dimension->after_at >= 0) ? state : NULL;
    sizes[at] = session->empty ? 0 : session->held[at];
  }
  for (int at = 0; at < plan.inputs.count; at++) {
    const Slot *slot = input_slot(at);
    if (inputs[at].rank != slot->rank) {
      return fail("The input %s has %d axes, but must have %d.", slot->name, inputs[at].rank, slot->rank);
    }
  }
  EACH(axis, axes) {
    int at = axis->dimension;
    const char *name = input_slot(axis->input)->name;
    int64_t size = inputs[axis->input].shape[axis->axis];
    if (!sources[at]) sources[at] = name, sizes[at] = size;
    if (sizes[at] != size) {
      return fail("%s is %" PRId64 " in %s, but %" PRId64 " in %s.%s", plan.dimensions.at[at].name, sizes[at],
                  sources[at], size, name, sources[at] == state ? " Reset it to start again." : "");
    }
  }
  for (int at = 0; at < plan.dimensions.count; at++) {
    const Dimension *dimension = &plan.dimensions.at[at];
    if (sizes[at] < dimension->lowest || sizes[at] > dimension->highest) {
      return fail("%s is %" PRId64 " in %s, but this library was compiled for %" PRId64 "..%" PRId64 ".",
                  dimension->name, sizes[at], sources[at], dimension->lowest, dimension->highest);
    }
  }
  evaluate(sizes, session->values);
  return 0;
}

static int require_room(const Session *session, const char *role, const Slot *slot, const tilescout_tensor *tensor) {
  size_t needed = bytes_in(session, slot), room = tensor->data ? tensor->bytes : 0;
  if (tensor->dtype && strcmp(tensor->dtype, slot->dtype)) {
    return fail("The %s %s is %s, but must be %s.", role, slot->name, tensor->dtype, slot->dtype);
  }
  return room < needed ? fail("The %s %s has %zu bytes, but needs %zu.", role, slot->name, room, needed) : 0;
}

static int require_fit(const Session *session, const tilescout_tensor *inputs, const tilescout_tensor *outputs) {
  for (int at = 0; at < plan.inputs.count; at++) {
    const Slot *slot = input_slot(at);
    for (int axis = 0; axis < slot->rank; axis++) {
      int64_t given = inputs[at].shape[axis], wanted = shape_in(session, slot)[axis];
      if (given == wanted) continue;
      return fail("Axis %d of the input %s is %" PRId64 ", but must be %" PRId64 ".", axis, slot->name, given, wanted);
    }
  }
  EACH(condition, conditions) {
    if (session->values[condition->margin_at] < 0) return fail("This model needs %s.", condition->words);
  }
  for (int at = 0; at < plan.inputs.count; at++) {
    if (require_room(session, "input", input_slot(at), &inputs[at])) return -1;
  }
  for (int at = 0; at < plan.outputs.count; at++) {
    if (outputs[at].data && require_room(session, "output", output_slot(at), &outputs[at])) return -1;
  }
  return 0;
}

static int64_t integer_at(const Session *session, const Slot *slot, size_t at) {
  const void *data = session->memories[slot->memory];
  int is_signed = slot->type.code == kDLInt;
  switch (slot->type.bits) {
    case 8: return is_signed ? ((const int8_t *)data)[at] : ((const uint8_t *)data)[at];
    case 16: return is_signed ? ((const int16_t *)data)[at] : ((const uint16_t *)data)[at];
    case 32: return is_signed ? (int64_t)((const int32_t *)data)[at] : ((const uint32_t *)data)[at];
    default: return is_signed || ((const int64_t *)data)[at] >= 0 ? ((const int64_t *)data)[at] : INT64_MAX;
  }
}

static int require_in_range(const Session *session, const char *role, const Guard *guard) {
  const Slot *slot = &plan.slots.at[guard->slot];
  const int64_t *limits = session->values + guard->limits_at;
  for (size_t at = 0, count = bytes_in(session, slot) / (slot->type.bits / 8); at < count; at++) {
    int64_t value = integer_at(session, slot, at);
    if (limits[0] <= value && value <= limits[1]) continue;
    if (guard->upto >= 0) {
      int64_t row = shape_in(session, slot)[slot->rank - 1];
      if ((int64_t)at % row * limits[2] >= integer_at(session, &plan.slots.at[guard->upto], at / row)) continue;
    }
    return fail("The %s %s got %" PRId64 " at element %zu, which is out of range: it must be from %" PRId64
                " to %" PRId64 ".", role, slot->name, value, at, limits[0], limits[1]);
  }
  return 0;
}

static int run_step(Session *session, const Step *step) {
  DLTensor tensors[step->count + 1];
  TVMFFIAny arguments[step->count + 1], ignored = {0};
  DLDevice cpu = {kDLCPU, 0};
  int64_t length = step->sizes, stride = 1;
  int count = step->count;
  for (int at = 0; at < count; at++) {
    const Slot *slot = &plan.slots.at[step->slots[at]];
    int64_t *layout = (int64_t *)slot->layout;
    tensors[at] = (DLTensor){session->memories[slot->memory], cpu, slot->rank, slot->type, layout, layout + slot->rank};
  }
  int64_t *sizes = session->values + step->sizes_at;
  if (length) tensors[count++] = (DLTensor){sizes, cpu, 1, {kDLInt, 64, 1}, &length, &stride};
  for (int at = 0; at < count; at++) arguments[at] = (TVMFFIAny){kTVMFFIDLTensorPtr, .v_ptr = tensors + at};
  *cause = 0;
  if (!step->function(NULL, arguments, count, &ignored)) return 0;
  return fail("The layer %s failed: %s", step->name, *cause ? cause : "most likely for lack of memory.");
}

static int overlaps(const tilescout_tensor *tensor, const tilescout_tensor *others, int count) {
  for (int at = 0; at < count; at++) {
    uintptr_t ours = (uintptr_t)tensor->data, theirs = (uintptr_t)others[at].data;
    if (theirs && (ours < theirs ? theirs - ours < tensor->bytes : ours - theirs < others[at].bytes)) return 1;
  }
  return 0;
}

static int is_usable(const Slot *slot, const tilescout_tensor *tensor) {
  return plan.in_place && tensor->data && (uintptr_t)tensor->data % (slot->type.bits / 8) == 0;
}

static void copy(void *to, const void *from, size_t bytes) {
  if (to && to != from && bytes) memcpy(to, from, bytes);
}

/* Compiled code assumes that an output overlaps no other operand. */
static void place(Session *session, const tilescout_tensor *inputs, const tilescout_tensor *outputs) {
  for (int at = 0; at < plan.inputs.count; at++) {
    const Slot *slot = input_slot(at);
    session->memories[slot->memory] = is_usable(slot, &inputs[at]) ? inputs[at].data : session->own[slot->memory];
    copy(session->memories[slot->memory], inputs[at].data, bytes_in(session, slot));
  }
  for (int at = 0; at < plan.outputs.count; at++) {
    const Slot *slot = output_slot(at);
    const tilescout_tensor *output = &outputs[at];
    int alone = !overlaps(output, inputs, plan.inputs.count) && !overlaps(output, outputs, at);
    session->memories[slot->memory] = is_usable(slot, output) && alone ? output->data : session->own[slot->memory];
  }
  EACH(pair, copies) {
    const Slot *before = &plan.slots.at[pair->before];
    if (session->empty) memset(session->memories[before->memory], 0, bytes_in(session, before));
  }
}

static void deliver(const Session *session, tilescout_tensor *outputs) {
  for (int at = 0; at < plan.outputs.count; at++) {
    const Slot *slot = output_slot(at);
    outputs[at].rank = slot->rank;
    copy(outputs[at].shape, shape_in(session, slot), slot->rank * sizeof(int64_t));
    copy(outputs[at].data, session->memories[slot->memory], bytes_in(session, slot));
  }
}

/* Make a call's results the state. Until then a cache has only been written past its length. */
static void commit(Session *session) {
  EACH(pair, copies) {
    const Slot *before = &plan.slots.at[pair->before], *after = &plan.slots.at[pair->after];
    copy(session->memories[before->memory], session->memories[after->memory], bytes_in(session, after));
  }
  EACH(dimension, dimensions) {
    if (dimension->after_at >= 0) session->held[dimension - plan.dimensions.at] = session->values[dimension->after_at];
  }
  session->empty = 0;
}

static int run(Session *session, const tilescout_tensor *inputs, tilescout_tensor *outputs) {
  if (read_sizes(session, inputs) || require_fit(session, inputs, outputs)) return -1;
  place(session, inputs, outputs);
  EACH(guard, bounds) if (require_in_range(session, "input", guard)) return -1;
  tilescout_use_threads(session->threads);
  EACH(step, steps) if (run_step(session, step)) return -1;
  EACH(guard, guards) if (require_in_range(session, "node", guard)) return -1;
  deliver(session, outputs);
  commit(session);
  return 0;
}

static tilescout_tensor describe(const Slot *slot) {
  tilescout_tensor tensor = {slot->name, slot->dtype, slot->rank, .bytes = bytes_of(slot, slot->layout)};
  copy(tensor.shape, slot->layout, slot->rank * sizeof(int64_t));
  return tensor;
}

static void release(Weights *weights) {
  if (--weights->users) return;
  EACH(memory, memories) {
    if (memory->kind == PACKED) unmap_buffer(weights->memories[memory - plan.memories.at], memory);
  }
  if (weights->file) munmap(weights->file, plan.weights_bytes);
  free(weights);
}

static Session *out_of_memory(void) { return fail("There is not enough memory for a session."), NULL; }

/* The first session also makes the memories that all share. */
static Session *open_session(Weights *weights, int threads) {
  Session *session = calloc(1, sizeof *session);
  if (!session) return out_of_memory();
  weights->users++;
  session->weights = weights, session->threads = threads, session->empty = 1;
  pthread_mutex_init(&session->lock, NULL);
  for (int at = 0; at < plan.memories.count; at++) {
    const Memory *memory = &plan.memories.at[at];
    void **home = memory->kind <= PACKED ? &weights->memories[at] : &session->own[at];
    if (!*home) *home = memory->kind == WEIGHT ? weights->file + memory->offset : map_buffer(memory);
    if (!*home) return API(free)(session), out_of_memory();
    session->memories[at] = session->own[at] = *home;
  }
  return session;
}

tilescout_tensor API(input)(int position) {
  return 0 <= position && position < plan.inputs.count ? describe(input_slot(position)) : (tilescout_tensor){0};
}

tilescout_tensor API(output)(int position) {
  return 0 <= position && position < plan.outputs.count ? describe(output_slot(position)) : (tilescout_tensor){0};
}

Session *API(load)(const char *weights_path) {
  if (require_features()) return NULL;
  Weights *weights = calloc(1, sizeof *weights);
  if (!weights) return out_of_memory();
  weights->users = 1;
  weights->file = map_weights(weights_path);
  Session *session = weights->file ? open_session(weights, within_allowed_cpus(plan.threads)) : NULL;
  release(weights);
  if (!session) return NULL;
  tilescout_use_threads(session->threads);
  EACH(step, setup) if (run_step(session, step)) return API(free)(session), NULL;
  return session;
}

Session *API(session)(Session *session) {
  return session ? open_session(session->weights, session->threads) : (fail("The session is NULL."), NULL);
}

int API(threads)(Session *session, int threads) {
  if (!session) return fail("The session is NULL.");
  if (threads < 1 || threads > MOST_THREADS) return fail("threads is 1 to %d, not %d.", MOST_THREADS, threads);
  pthread_mutex_lock(&session->lock);
  session->threads = within_allowed_cpus(threads);
  return pthread_mutex_unlock(&session->lock);
}

int API(run)(Session *session, const tilescout_tensor *inputs, tilescout_tensor *outputs) {
  if (!session || !outputs || (!inputs && plan.inputs.count)) return fail("The session, inputs or outputs are NULL.");
  pthread_mutex_lock(&session->lock);
  int status = run(session, inputs, outputs);
  pthread_mutex_unlock(&session->lock);
  return status;
}

void API(reset)(Session *session) {
  if (!session) return;
  pthread_mutex_lock(&session->lock);
  session->empty = 1;
  pthread_mutex_unlock(&session->lock);
}

const char *API(error)(void) { return last_error; }

void API(free)(Session *session) {
  if (!session) return;
  EACH(memory, memories) {
    if (memory->kind > PACKED) unmap_buffer(session->own[memory - plan.memories.at], memory);
  }
  release(session->weights);
  pthread_mutex_destroy(&session->lock);
  free(session);
}
