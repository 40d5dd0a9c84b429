/* A file that taper writes holds what its name says. */
#ifndef TAPER_DATA_OUTPUT_NAME_H
#define TAPER_DATA_OUTPUT_NAME_H

typedef enum {
    OUTPUT_ARRAYS,    /* a run's results */
    OUTPUT_MODEL,     /* a model, or its weights alone */
    OUTPUT_QUANTIZED, /* a model */
    OUTPUT_PAGE,
    OUTPUT_LOG,
    OUTPUT_FOLDER,
} OutputKind;

/* Rejects a path whose ending promises another format. It may be NULL, or promise none. */
void output_check_name(const char *path, OutputKind kind);

#endif
