/* A model that taper compiled. It needs only libc, libm and threads.
 *
 *     model_program *program;
 *     model_instance *instance;
 *     if (model_program_create(NULL, &program) || model_instance_create(program, &instance) ||
 *         model_instance_run(instance, inputs, outputs))
 *         fprintf(stderr, "%s\n", model_last_error());
 *
 * A program holds the weights, and threads may share it. An instance holds working memory, the
 * model's state and its own worker threads, and serves one thread at a time; any number may run at
 * once. Handles may be freed in any order. No function exits or prints. */
#ifndef MODEL_TAPER_H
#define MODEL_TAPER_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#define MODEL_API __attribute__((visibility("default")))
#else
#define MODEL_API
#endif

/* The places of the inputs and outputs, in torch.export's order. */
enum { MODEL_INPUT_COUNT = 1, MODEL_OUTPUT_COUNT = 1, MODEL_METHOD_COUNT = 1 }; /* $ports */

/* Later versions may add codes, so treat anything but MODEL_OK as a failure. */
typedef int model_status;
enum {
    MODEL_OK = 0,
    MODEL_ERROR_INVALID = 1,     /* a bad argument, shape or index, or the wrong file of weights */
    MODEL_ERROR_UNSUPPORTED = 2, /* this processor runs none of the library's targets */
    MODEL_ERROR_IO = 3,
    MODEL_ERROR_MEMORY = 4,
    MODEL_ERROR_INTERNAL = 6
};

/* What this thread's latest failure was, or "". It lasts until the next. */
MODEL_API const char *model_last_error(void);

enum { MODEL_DYNAMIC = -1 }; /* an extent that a bind settles */

/* An input or output. Later versions may add fields. */
typedef struct model_port {
    const char *name;
    const char *dtype; /* as PyTorch says it: "float32", "int64", "bool" (a byte, 0 or 1), ... */
    int element_bytes;
    int ndim;
    const int64_t *shape;         /* may hold MODEL_DYNAMIC */
    const int64_t *example_shape; /* as the model was exported; a size from data is at its bound */
} model_port;

/* NULL if there is no such index. */
MODEL_API const model_port *model_input(int index);
MODEL_API const model_port *model_output(int index);

/* The library of an archive with several models has a method for each, and those two functions
 * describe the first. These give NULL if there is no such method or index. */
MODEL_API const char *model_method_name(int method);
MODEL_API const model_port *model_method_input(int method, int index);
MODEL_API const model_port *model_method_output(int method, int index);

typedef struct model_program model_program;

/* Checks the processor and prepares the weights. `options` is NULL, or names and values in turn
 * with NULL at the end, such as {"threads", "4", NULL}:
 *
 *   threads  for each instance, counting its caller. By default as `taper compile --threads` said,
 *            or else the processors that the process may use
 *   target   one of the library's; by default the best that this processor runs
 *   weights  the path of their file, if they are not embedded. By default it is looked for beside
 *            the library, or beside the program that the static library was linked into
 *
 * On failure *program is NULL. */
MODEL_API model_status model_program_create(const char *const *options, model_program **program);
MODEL_API void model_program_free(model_program *program);
/* The one that was chosen, such as "x86-64-v3". */
MODEL_API const char *model_program_target(const model_program *program);

typedef struct model_instance model_instance;

/* It starts out bound to the example's shapes. On failure *instance is NULL. */
MODEL_API model_status model_instance_create(const model_program *program,
                                             model_instance **instance);
MODEL_API void model_instance_free(model_instance *instance);

/* Later binds, shapes and runs are of this method; at first, of method 0. Each keeps the shapes
 * that it was bound to, and all have one state. */
MODEL_API model_status model_instance_select(model_instance *instance, int method);

/* Sets the shapes of later runs, and reserves working memory. shapes[i] has the ndim extents of
 * input i, or is NULL for the example's. After a failure, runs fail until a bind succeeds. */
MODEL_API model_status model_instance_bind(model_instance *instance, const int64_t *const *shapes);
/* For the shapes that are bound; the next bind changes it. NULL if there is no such index. A size
 * that depends on data, such as the number of boxes found, is at its bound. */
MODEL_API const int64_t *model_instance_output_shape(const model_instance *instance, int index);

/* Runs the model on the caller's arrays, and allocates nothing. They are dense, row-major and
 * aligned to their elements, and an output overlaps no other. After a failure the outputs hold
 * nothing of use. An input is left alone, unless a comment above says that a run writes to it: that
 * one must be writable, and overlap no other. */
MODEL_API model_status model_instance_run(model_instance *instance, const void *const *inputs,
                                          void *const *outputs);
/* The shape that an output came to in the last run that succeeded. Its elements are dense in that
 * shape, from the start of the array. NULL if there is no such index. */
MODEL_API const int64_t *model_instance_result_shape(const model_instance *instance, int index);
/* Buffers that the model writes, such as a KV cache, persist between runs. This puts them back to
 * their first values. */
MODEL_API model_status model_instance_reset(model_instance *instance);

#ifdef __cplusplus
}
#endif

#endif
