/* $mark
 *
 * Link with -l$name. A function that fails gives NULL or -1, and ${name}_error() then says why.
 *
$about
 */
#ifndef ${NAME}_H
#define ${NAME}_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef TILESCOUT_TENSOR
#define TILESCOUT_TENSOR
/* A dense array in row-major order, in the caller's memory. */
typedef struct {
  const char *name;
  /* As NumPy spells it: "float32", "int64". */
  const char *dtype;
  int rank;
  int64_t shape[$axes];
  void *data;
  /* The room at `data`, which may be more than the shape needs. */
  size_t bytes;
} tilescout_tensor;
#endif

/* The position of each input and each output, and then their number. */
enum { $inputs };
enum { $outputs };

/* The weights, with buffers and a state. Calls on one session run one at a time. */
typedef struct $name $name;

/* An input or an output with its highest shape, the bytes of that, and no data. Past the last one, `name` is NULL. */
tilescout_tensor ${name}_input(int position);
tilescout_tensor ${name}_output(int position);

/* Checks that this CPU runs the code, then maps $name.weights and checks that it belongs to this library. */
$name *${name}_load(const char *weights_path);

/* Another session, with an empty state. It shares the weights, and runs beside this one. */
$name *${name}_session($name *session);

/* The threads for each of the session's calls. At first, the number that it was built for. */
int ${name}_threads($name *session, int threads);

/* Reads each input's shape and data, and writes each output's. An output whose `data` is NULL gets only its shape.
 * A call that fails leaves the state as it was. */
int ${name}_run($name *session, const tilescout_tensor *inputs, tilescout_tensor *outputs);

/* Empties the state: a cache has no length, and any other state is zeros. */
void ${name}_reset($name *session);

/* The text of this thread's last failure. */
const char *${name}_error(void);

/* The weights are unmapped with the last session that shares them. */
void ${name}_free($name *session);

#ifdef __cplusplus
}
#endif
#endif
