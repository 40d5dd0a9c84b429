/* What runner.c asks of taper or of llama.cpp. A failure ends the process. */
#ifndef ENGINE_H
#define ENGINE_H

#include <stdint.h>

_Noreturn void stop(const char *message);

/* Returns the size of the vocabulary. */
int engine_open(const char *path, int threads, int context);
void engine_forget(void);
/* The logits of the token after these, which last until the next call. */
const float *engine_feed(const int32_t *tokens, int count);

#endif
