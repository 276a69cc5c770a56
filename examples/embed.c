/* Prints a sentence's embedding, the mean of its tokens' vectors, with all-MiniLM-L6-v2 or another BERT.
 *
 *   tilescout export model.onnx --shape batch_size=1 --shape sequence_length=1..512 --format c --name encoder -o out
 *   cc examples/embed.c -Iout -Lout -lts_encoder -Wl,-rpath,"$PWD/out" -pthread -o embed
 *   ./embed out/ts_encoder.weights 101 7592 2088 102
 */
#include <stdio.h>
#include <stdlib.h>

#include "ts_encoder.h"

static void *zeros(size_t bytes) {
  void *memory = calloc(1, bytes);
  if (!memory) perror("calloc"), exit(1);
  return memory;
}

static int report_failure(void) {
  fprintf(stderr, "%s\n", ts_encoder_error());
  return 1;
}

int main(int count, char **arguments) {
  if (count < 3) return fprintf(stderr, "Usage: %s WEIGHTS TOKEN...\n", arguments[0]), 2;
  ts_encoder *encoder = ts_encoder_load(arguments[1]);
  if (!encoder) return report_failure();

  /* Each input is int64[1, length]. Token types stay 0. */
  int length = count - 2;
  tilescout_tensor inputs[TS_ENCODER_INPUTS], outputs[TS_ENCODER_OUTPUTS];
  for (int at = 0; at < TS_ENCODER_INPUTS; at++) {
    inputs[at] = ts_encoder_input(at);
    inputs[at].shape[0] = 1;
    inputs[at].shape[1] = length;
    inputs[at].bytes = length * sizeof(int64_t);
    inputs[at].data = zeros(inputs[at].bytes);
  }
  int64_t *ids = inputs[TS_ENCODER_INPUT_INPUT_IDS].data, *mask = inputs[TS_ENCODER_INPUT_ATTENTION_MASK].data;
  for (int token = 0; token < length; token++) {
    ids[token] = atoi(arguments[2 + token]);
    mask[token] = 1;
  }

  /* Only the first output is wanted. It gets room for the longest sentence. */
  for (int at = 0; at < TS_ENCODER_OUTPUTS; at++) outputs[at] = ts_encoder_output(at);
  float *vectors = outputs[0].data = zeros(outputs[0].bytes);
  if (ts_encoder_run(encoder, inputs, outputs)) return report_failure();

  for (int64_t column = 0, width = outputs[0].shape[2]; column < width; column++) {
    float sum = 0;
    for (int token = 0; token < length; token++) sum += vectors[token * width + column];
    printf("%.8g\n", sum / length);
  }
  for (int at = 0; at < TS_ENCODER_INPUTS; at++) free(inputs[at].data);
  free(vectors);
  ts_encoder_free(encoder);
  return 0;
}
