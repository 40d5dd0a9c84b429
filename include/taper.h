/* taper compiles, runs, trains and quantizes the .pt2 files that torch.export.save writes.
 *
 * A model is a loaded file. A program is a model compiled for a device. An instance is a program's
 * working memory, state and threads. A trainer is a model's changing weights and their optimizer.
 * A quantizer is a model on its way to 8 bits. Threads may share models and programs; any other
 * handle, while it is being changed, serves one thread at a time. Handles may be freed in any
 * order.
 *
 * No function exits or prints. One that returns a status sets its result to NULL on failure. */
#ifndef TAPER_H
#define TAPER_H

#include <dlpack/dlpack.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#if defined(__GNUC__)
#define TAPER_API __attribute__((visibility("default")))
#else
#define TAPER_API
#endif

/* The library's version, such as "0.1.0". */
TAPER_API const char *taper_version(void);

/* Later versions may add codes, so treat anything but TAPER_OK as a failure. */
typedef int taper_status;
enum {
    TAPER_OK = 0,
    TAPER_ERROR_INVALID = 1,     /* a damaged file, a wrong shape, a bad option or argument */
    TAPER_ERROR_UNSUPPORTED = 2, /* sound input that taper cannot handle */
    TAPER_ERROR_IO = 3,
    TAPER_ERROR_MEMORY = 4,
    TAPER_ERROR_TOOLCHAIN = 5, /* no compiler, or it failed */
    TAPER_ERROR_INTERNAL = 6,  /* a bug in taper */
    TAPER_ERROR_DEVICE = 7     /* a GPU or its driver failed */
};

/* What this thread's latest failure was, or "". It is safe to print, and lasts until the next. */
TAPER_API const char *taper_last_error(void);

/* ---- Models ---- */

typedef struct taper_model taper_model;

/* Weights are read when the model is compiled, so do not overwrite the file in between.
 *
 * The path may also be a folder from `taper compile`. Its program needs no compiler, and it cannot
 * be trained or quantized. It is machine code, so load only a folder that you trust. */
TAPER_API taper_status taper_model_load(const char *path, taper_model **model);
/* One of the models of an archive that holds several. With NULL, the same as taper_model_load,
 * whose error then lists their names. */
TAPER_API taper_status taper_model_load_named(const char *path, const char *name,
                                              taper_model **model);
TAPER_API void taper_model_free(taper_model *model);

enum {
    TAPER_DYNAMIC = -1, /* an extent that depends on the inputs */
    TAPER_DL_BOOL = 6   /* DLPack's kDLBool, which its older headers lack: 8 bits, 0 or 1 */
};

/* An input or output. It lasts as long as its model, and later versions may add fields. */
typedef struct taper_port {
    const char *name;
    DLDataType dtype;
    int ndim;
    const int64_t *shape;         /* may hold TAPER_DYNAMIC */
    const int64_t *example_shape; /* as the model was exported */
    int is_written;               /* an input that the model changes in place, and so does a run */
} taper_port;

/* An argument that is no tensor, which the export has fixed. It is not among the inputs. */
typedef struct taper_constant {
    const char *name;
    int position;      /* among the inputs and constants together */
    const char *value; /* JSON as Python writes it: 2.5, true, "mean", null, Infinity */
} taper_constant;

/* Tensors nested in tuples, lists and dictionaries are flattened, in torch.export's order. A
 * Python int n that was exported as dynamic is an input with no elements: an int64[n, 0]. */
TAPER_API int taper_model_input_count(const taper_model *model);
TAPER_API int taper_model_output_count(const taper_model *model);
/* NULL if there is no such index. */
TAPER_API const taper_port *taper_model_input(const taper_model *model, int index);
TAPER_API const taper_port *taper_model_output(const taper_model *model, int index);
TAPER_API const taper_constant *taper_model_constant(const taper_model *model, int index);
/* 1 if an output depends on earlier runs, through a buffer that the model writes. */
TAPER_API int taper_model_has_state(const taper_model *model);
/* 1 if it depends on their inputs, and not only on their number: the batches' order matters. */
TAPER_API int taper_model_carries_state(const taper_model *model);

/* ---- Options ---- */

typedef struct taper_options taper_options;

TAPER_API taper_status taper_options_create(taper_options **options);
TAPER_API void taper_options_free(taper_options *options);

/* Copies the value; NULL restores the default. A bad name or value fails and changes nothing.
 *
 *   device        "cpu" (the default), "cuda", "hip" or "opencl". Tensors are always the host's
 *   target        "x86-64-v3", "sm_90" and so on; by default the best that this machine runs
 *   threads       for each instance; by default the processors that the process may use
 *   cache         the folder for compiled kernels
 *   autocast      "bf16" or "fp16": products take 16-bit operands. Inputs and outputs keep their
 *                 dtypes, and a trainer its float32 weights
 *   tuning        a database from `taper tune`; by default the one in the cache
 *   winograd      "false" convolves directly, which is slower but keeps the weights smaller
 *   input_shapes  "[1,3,224,224],[1,8]": compiles for these shapes alone, one for each input
 *   resize        "true" allows another batch or RNN length than the export fixed, if no layer
 *                 pins it: in input_shapes, or in a trainer's or a quantizer's batches. Without
 *                 it, those may only be short, and only after a full one
 *   mode          needed for the program of a file that was exported for training. "eval"
 *                 switches it as model.eval() does. "exported" leaves dropout on, drawn from
 *                 `seed`, and normalizes with each batch's statistics
 *   state         for a trainer or a quantizer: the buffers that inference writes "carry" from
 *                 batch to batch (the default), or "reset" to the file's values
 *
 * A trainer has no use for input_shapes or mode, and reads these. The defaults are PyTorch's.
 *
 *   loss             of the first output: "cross-entropy" (the default), "mse", or "next-token",
 *                    which scores each position by the next one's label. Labels that repeat the
 *                    input's tokens are refused until this is set
 *   label_smoothing  of cross-entropy, from 0 to 1
 *   ignore_index     a label that counts for nothing; "-100"
 *   optimizer        "adamw" (the default) or "sgd"
 *   momentum         SGD's, or AdamW's first beta
 *   weight_decay     of every parameter
 *   clip             the greatest L2 norm of all gradients together
 *   accumulate       "true" allows taper_trainer_accumulate, for another copy of the parameters
 *   freeze           "stem,layer1.*.weight": modules, and patterns for parameters, to leave alone
 *   freeze_norms     "true" keeps batch norms in eval mode; their weights and biases still train
 *   classes          start with a fresh last layer of that many outputs
 *   seed             for dropout and that layer; "0"
 *
 * A quantizer alone reads these.
 *
 *   preset                  whose conventions to follow: "x86" (the default) or "xnnpack"
 *   observer                for activations' ranges: "histogram" (the default), whose ranges
 *                           training leaves alone, "moving-average" or "min-max"
 *   weight_bits             "8" or "4"
 *   per_tensor              "true" gives a weight one scale, and not one for each channel
 *   weights_only            "true" leaves activations in float, and needs no calibration
 *   skip                    "stem,head.*": modules, and patterns for layers, to leave in float
 *   freeze_norms_after      how many steps move the batch norms' statistics; by default all
 *   freeze_observers_after  the same for the ranges
 *   like_torchao            "true" trains with torchao's arithmetic, and needs no calibration
 *   max_drop                the points of accuracy that may be lost; by default 2, beyond chance
 *   min_snr                 the least SNR, in decibels, of any output or part of one; "10"
 *   check                   "false" saves the model, whatever it has lost
 */
TAPER_API taper_status taper_options_set(taper_options *options, const char *name,
                                         const char *value);

/* ---- Programs ---- */

typedef struct taper_program taper_program;

/* Compiles the model for inference. `options` may be NULL, and is not kept. Kernels that are not in
 * the cache need a C compiler, which runs as a child process. */
TAPER_API taper_status taper_program_create(const taper_model *model, const taper_options *options,
                                            taper_program **program);
TAPER_API void taper_program_free(taper_program *program);

/* What a user should know, such as a layer that was not optimized or a cache that could not be
 * used. A note is safe to print and lasts as long as the program. NULL if there is no such index.
 */
TAPER_API int taper_program_note_count(const taper_program *program);
TAPER_API const char *taper_program_note(const taper_program *program, int index);

/* ---- Instances ---- */

typedef struct taper_instance taper_instance;

TAPER_API taper_status taper_instance_create(const taper_program *program,
                                             taper_instance **instance);
TAPER_API void taper_instance_free(taper_instance *instance);

/* Describes the outputs for inputs of these shapes, and reserves working memory. Sets every field
 * of each output but `data`; its `shape` is the instance's, and changes with the next bind. No
 * tensor's `data` is read. */
TAPER_API taper_status taper_instance_bind(taper_instance *instance, const DLTensor *inputs,
                                           int input_count, DLTensor *outputs, int output_count);

/* Runs the model on the caller's buffers, with or without a bind before it. Tensors are dense,
 * row-major and aligned to their elements, and an output overlaps no other tensor. After a failure
 * the outputs hold nothing of use. */
TAPER_API taper_status taper_instance_run(taper_instance *instance, const DLTensor *inputs,
                                          int input_count, const DLTensor *outputs,
                                          int output_count);

/* Buffers that the model writes, such as a KV cache, persist between runs. This puts them back to
 * their values in the file. */
TAPER_API taper_status taper_instance_reset(taper_instance *instance);

/* ---- Trainers ---- */

typedef struct taper_trainer taper_trainer;

/* Starts from the model's weights, and never changes the model. `options` may be NULL, and is not
 * kept. The first batch of each size is compiled for, as by taper_program_create. */
TAPER_API taper_status taper_trainer_create(const taper_model *model, const taper_options *options,
                                            taper_trainer **trainer);
TAPER_API void taper_trainer_free(taper_trainer *trainer);

/* Runs a batch in train mode and updates the weights. Tensors are as for taper_instance_run. The
 * labels are int64 and shaped like the first output less its axis of classes; soft labels, and
 * those of mse, are like that output. Unless it is NULL, *loss gets the batch's mean loss. A bad
 * batch, or a loss that is not finite, fails and leaves the parameters as they were. In float16,
 * though, a batch whose loss or gradients overflow is skipped, with a note, and only a long series
 * of them fails.
 */
TAPER_API taper_status taper_trainer_step(taper_trainer *trainer, const DLTensor *inputs,
                                          int input_count, const DLTensor *labels,
                                          double learning_rate, double *loss);
/* Only adds a batch's gradient to the next step's, in which each label weighs the same. */
TAPER_API taper_status taper_trainer_accumulate(taper_trainer *trainer, const DLTensor *inputs,
                                                int input_count, const DLTensor *labels,
                                                double *loss);
/* Only compiles for a batch of these shapes, as its first step would, and reads no data. So it
 * tells whether the model can train on a smaller batch, such as an epoch's last. */
TAPER_API taper_status taper_trainer_prepare(taper_trainer *trainer, const DLTensor *inputs,
                                             int input_count, const DLTensor *labels);
/* The steps that succeeded, those before a checkpoint that was resumed included. */
TAPER_API int64_t taper_trainer_step_count(const taper_trainer *trainer);

/* Writes the model in eval mode for torch.export.load; or, if the path ends in ".safetensors", its
 * weights for load_state_dict. The file is either as it was or complete. */
TAPER_API taper_status taper_trainer_save(taper_trainer *trainer, const char *path);
/* Saving refuses a path that names another format, such as "weights.pth". This tells beforehand. */
TAPER_API taper_status taper_check_save_path(const char *path);
/* Writes all of the trainer's state, in the same manner. A trainer of the same model and options
 * that resumes it continues to the same bits; any other is refused. */
TAPER_API taper_status taper_trainer_checkpoint(taper_trainer *trainer, const char *path);
TAPER_API taper_status taper_trainer_resume(taper_trainer *trainer, const char *path);

/* As for a program. Most come with the first batch. */
TAPER_API int taper_trainer_note_count(const taper_trainer *trainer);
TAPER_API const char *taper_trainer_note(const taper_trainer *trainer, int index);

/* ---- Quantizers ---- */

typedef struct taper_quantizer taper_quantizer;

/* Decides what to quantize, and fails if that is nothing. It never changes the model. `options` may
 * be NULL, and is not kept. */
TAPER_API taper_status taper_quantizer_create(const taper_model *model,
                                              const taper_options *options,
                                              taper_quantizer **quantizer);
TAPER_API void taper_quantizer_free(taper_quantizer *quantizer);

/* Runs the float model on a batch, and observes its activations. Tensors are as for
 * taper_instance_run. A NaN or an infinity fails, and leaves the quantizer as it was. */
TAPER_API taper_status taper_quantizer_calibrate(taper_quantizer *quantizer, const DLTensor *inputs,
                                                 int input_count);
/* Keeps a copy of a batch to judge the quantized model by; best one that it is not calibrated on.
 * `labels` are as a trainer takes them for the quantizer's option `loss`, or NULL for every batch.
 * Without this call, the first batches of calibration serve, or of training. */
TAPER_API taper_status taper_quantizer_validate(taper_quantizer *quantizer, const DLTensor *inputs,
                                                int input_count, const DLTensor *labels);
/* Writes the quantized model for torch.export.load, unless it is past max_drop or min_snr: the
 * error then names the layers that cost most. The file is either as it was or complete. */
TAPER_API taper_status taper_quantizer_save(taper_quantizer *quantizer, const char *path);

/* As taper_trainer_create, for quantization-aware training from the calibrated ranges. That
 * trainer's checkpoints hold the ranges, and the .pt2 that it saves is quantized and judged. If the
 * calibrated model is the better, it saves that, with a note. The quantizer takes no more batches,
 * and cannot save or train after this. */
TAPER_API taper_status taper_quantizer_train(taper_quantizer *quantizer,
                                             const taper_options *options, taper_trainer **trainer);

/* As for a program: each layer that stays in float, and why. */
TAPER_API int taper_quantizer_note_count(const taper_quantizer *quantizer);
TAPER_API const char *taper_quantizer_note(const taper_quantizer *quantizer, int index);

/* ---- Ranks ---- */

/* Which of the copies that mpirun or srun started this process is: 0 of 1 without them, and on
 * failure. Either pointer may be NULL. Call it at any time, and as often as you like.
 *
 * Among several copies the first call starts MPI, which waits for all of them, and MPI is finalized
 * when the process exits with status 0. If the program has initialized MPI, it finalizes it too. */
TAPER_API taper_status taper_ranks_join(int *rank, int *count);
/* How many copies there are. It does not start MPI. */
TAPER_API int taper_ranks_launched(void);
/* For a program that is about to exit in failure, with a status from 1 to 255. Of the ranks that
 * give up first, the lowest calls `tell`, and all return its status once it has. `origin` is "", or
 * such as "rank 1 on HOST: ". A rank that wants a job meanwhile is refused, and should give up too.
 *
 * A process calls `tell` itself if it gets no answer for 20 seconds, or has not joined. Where the
 * program initialized MPI, only a job counts as joining. */
TAPER_API int taper_ranks_give_up(int exit_status, void (*tell)(const char *origin, void *context),
                                  void *context);

#ifdef __cplusplus
}
#endif

#endif
