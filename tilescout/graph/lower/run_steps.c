/* Calls a model's functions one after another, so that Python is entered once for each inference.
 *
 * A table holds, for each step, an entry whose value is the number of arguments, then the function, then the
 * arguments, exactly as TVM's calling convention packed them. An entry of zeros ends it. */
#include <stdint.h>

/* TVMFFIAny, whose layout is part of TVM's stable C ABI. */
typedef struct {
  int32_t type;
  uint32_t padding;
  int64_t value;
} Any;

enum { TYPE_INT = 1 };

extern int TVMFFIFunctionCall(void *function, Any *arguments, int32_t count, Any *result);

/* (address, function, arguments...) -> the address of the next step. */
int __tvm_ffi_record_step(void *self, const Any *given, int32_t count, Any *result) {
  Any *entry = (Any *)(intptr_t)given[0].value;
  entry[0] = (Any){TYPE_INT, 0, count - 2};
  for (int32_t number = 1; number < count; number++) entry[number] = given[number];
  *result = (Any){TYPE_INT, 0, (int64_t)(intptr_t)(entry + count)};
  return 0;
}

/* (address) */
int __tvm_ffi_run_steps(void *self, const Any *given, int32_t count, Any *result) {
  for (Any *entry = (Any *)(intptr_t)given[0].value; entry->type; entry += entry->value + 2) {
    Any ignored = {0, 0, 0};
    int status = TVMFFIFunctionCall((void *)(intptr_t)entry[1].value, entry + 2, (int32_t)entry->value, &ignored);
    if (status) return status;
  }
  return 0;
}
