/* Usage: llama_quantize IN.gguf OUT.gguf Q4_0|Q4_K_M|Q8_0 THREADS
 * What llama-quantize does by default, without the minutes that building its helpers takes. */
#include <llama.h>

#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv) {
    static const char *const names[] = {"Q4_0", "Q4_K_M", "Q8_0"};
    static const enum llama_ftype types[] = {LLAMA_FTYPE_MOSTLY_Q4_0, LLAMA_FTYPE_MOSTLY_Q4_K_M,
                                             LLAMA_FTYPE_MOSTLY_Q8_0};
    for (size_t i = 0; argc == 5 && i < sizeof names / sizeof *names; i++) {
        if (strcmp(argv[3], names[i]) != 0)
            continue;
        llama_backend_init();
        llama_model_quantize_params settings = llama_model_quantize_default_params();
        settings.ftype = types[i];
        settings.nthread = atoi(argv[4]);
        return llama_model_quantize(argv[1], argv[2], &settings) != 0;
    }
    return 2;
}
