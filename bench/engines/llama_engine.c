/* With the settings of llama-bench: the library's defaults, and one pool of threads. */
#include "engine.h"

#include <ggml-cpu.h>
#include <llama.h>

#include <stdio.h>

static struct llama_context *llama;

static void log_errors(enum ggml_log_level level, const char *text, void *unused) {
    (void)unused;
    if (level == GGML_LOG_LEVEL_ERROR)
        fputs(text, stderr);
}

int engine_open(const char *path, int threads, int context) {
    llama_log_set(log_errors, NULL);
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(path, llama_model_default_params());
    struct llama_context_params settings = llama_context_default_params();
    settings.n_ctx = (uint32_t)context;
    settings.n_threads = settings.n_threads_batch = threads;
    llama = model ? llama_init_from_model(model, settings) : NULL;
    if (!llama)
        stop("llama.cpp cannot load the model");
    struct ggml_threadpool_params pool = ggml_threadpool_params_default(threads);
    llama_attach_threadpool(llama, ggml_threadpool_new(&pool), NULL);
    return llama_vocab_n_tokens(llama_model_get_vocab(model));
}

void engine_forget(void) {
    llama_memory_clear(llama_get_memory(llama), false);
}

const float *engine_feed(const int32_t *tokens, int count) {
    if (llama_decode(llama, llama_batch_get_one((llama_token *)tokens, count)) != 0)
        stop("llama.cpp cannot decode the tokens");
    return llama_get_logits_ith(llama, -1);
}
