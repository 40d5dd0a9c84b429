/* taper compiles, runs, trains and quantizes the .pt2 files that torch.export.save writes.
 *
 * A workflow does a whole job on files, as the command does: taper_train, taper_quantize and so on.
 * For finer control there are handles. A model is a loaded file. A program is a model compiled for
 * a device. An instance is a program's working memory, state and threads. A trainer is a model's
 * changing weights and their optimizer. A quantizer is a model on its way to 8 bits. Threads may
 * share models and programs; any other handle, while it is being changed, serves one thread at a
 * time. Handles may be freed in any order.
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
    TAPER_ERROR_DEVICE = 7,    /* a GPU or its driver failed */
    TAPER_ERROR_STOPPED = 8    /* a listener asked for it, or a batch could not be had */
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
/* All of them, such as an encoder and a decoder, as the methods of one model. A buffer that any
 * writes is one piece of state for all that have a buffer of its name, and equal weights are held
 * once. Its inputs and outputs are its first method's. It cannot be trained or quantized. */
TAPER_API taper_status taper_model_load_all(const char *path, taper_model **model);
TAPER_API void taper_model_free(taper_model *model);

/* In the archive's order; NULL if there is no such index. It lasts as long as `model`, and is not
 * to be freed. A model that was loaded alone is its own only method. */
TAPER_API const taper_model *taper_model_method(const taper_model *model, int index);
/* Its name in the archive, which is "model" from torch.export.save. It may not be safe to print. */
TAPER_API const char *taper_model_name(const taper_model *model);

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
    const int64_t *example_shape; /* as the model was exported; a size from data is at its bound */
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
 * docs/options.md lists the options, as does taper_option_at. Most are named as the command's
 * flags: "weight_decay" for --weight-decay. A switch is "true" or "false", and a list has commas
 * between its items. A workflow or a handle ignores those that it does not read. */
TAPER_API taper_status taper_options_set(taper_options *options, const char *name,
                                         const char *value);
/* One more item of a list, such as "freeze" or "inputs", which may have commas of its own. */
TAPER_API taper_status taper_options_add(taper_options *options, const char *name,
                                         const char *value);

/* An option, as one reader has it. Later versions may add fields. */
typedef struct taper_option {
    const char *name; /* NULL for one that only the command heeds */
    const char *flag; /* "--weight-decay", or NULL */
    /* "switch", "choice", "loss", "text", "file", "integer", "real", "reals", "shapes", "data" or
     * "arrays"; or for a list "texts", "files" or "groups" */
    const char *kind;
    const char *default_value; /* or NULL, and `help` then tells of any */
    const char *placeholder;   /* "N"; "a|b" for a choice; "" if its flag takes no value */
    const char *help;
} taper_option;

/* The reader is a workflow's name, "program", "trainer" or "quantizer"; or NULL for the command
 * before any workflow is named. NULL if there is no such index. An option may come twice, with two
 * flags. */
TAPER_API const taper_option *taper_option_at(const char *reader, int index);
/* Does what that option's flag does on the command line, and messages then speak of flags. `value`
 * is NULL for a flag that takes none. */
TAPER_API taper_status taper_options_set_flag(taper_options *options, const taper_option *option,
                                              const char *value);
/* Whether the options go together for that reader, which checks this itself too. */
TAPER_API taper_status taper_options_check(const taper_options *options, const char *reader);

/* ---- Data in memory ---- */

/* The model's inputs and the loss's targets, as a .npz file would hold them. Those without names,
 * or all if `names` is NULL, go in order: the inputs, and then the targets. Tensors are dense,
 * row-major, aligned to their elements and in host memory. */
typedef struct taper_arrays {
    int count;
    const DLTensor *tensors;
    const char *const *names;
} taper_arrays;

/* Gives "data" or "val" arrays with a row for each sample, or "example" the inputs of one run.
 * Their data is not copied, and must stay as it is for as long as the options are used. */
TAPER_API taper_status taper_options_set_arrays(taper_options *options, const char *name,
                                                const taper_arrays *arrays);

/* Batches that the caller makes, which may differ in their sizes. The functions are called on the
 * thread that runs the workflow, and return a negative number if they fail. */
typedef struct taper_batches {
    void *context;
    int64_t count; /* in an epoch, by which a schedule is planned; 0 if it is not known */
    /* Goes to the start of that epoch, counted from 0. NULL if there is only one pass. A resumed
     * run skips the batches that it has had, so it is exact if the epoch's number settles them. */
    int (*start)(void *context, int64_t epoch);
    /* Fills in a batch, which must last until the next call, and returns 1; or 0 at the end. */
    int (*next)(void *context, taper_arrays *batch);
} taper_batches;

/* For "data" or "val". The table is copied. */
TAPER_API taper_status taper_options_set_batches(taper_options *options, const char *name,
                                                 const taper_batches *batches);

/* ---- Workflows ---- */

/* What came of a workflow, three ways. Later versions may add fields. */
typedef struct taper_report {
    const char *text; /* what the command prints, which is safe to print */
    const char *json; /* an object, as with --json */
    const char *html; /* a page that needs no other file and no script */
} taper_report;

TAPER_API void taper_report_free(taper_report *report);

/* Later versions may add kinds, which a listener should ignore. */
enum {
    TAPER_EVENT_NOTE = 0,    /* what a user should know, such as a layer that was left alone */
    TAPER_EVENT_INFO = 1,    /* what is about to be done, such as how many steps */
    TAPER_EVENT_WARNING = 2, /* a failure that the job outlives, such as a log that is full */
    TAPER_EVENT_PROGRESS = 3,
    TAPER_EVENT_STEP = 4,  /* `done` is a training step's number, and `loss` its mean */
    TAPER_EVENT_EPOCH = 5, /* an epoch or a validation has ended, and `text` says how */
    /* The report is complete. It also comes when taper_verify finds a difference and fails; and a
     * quantized model gets its name only after it. */
    TAPER_EVENT_REPORT = 6
};

/* It lasts until the listener returns, and later versions may add fields. */
typedef struct taper_event {
    int kind;
    const char *text; /* safe to print. For progress, such as "step 3/10" */
    /* Of progress: "training", "evaluating", "calibrating", "rounding", "comparing", "ranking"
     * or "tuning"; how far that
     * has come, where `total` is 0 if it is not known; and its samples and its loss so far, or NaN.
     */
    const char *phase;
    int64_t done, total, samples;
    double loss;
    int keeps_work; /* TAPER_STOP would keep what is done so far */
    const taper_report *report;
} taper_event;

/* A listener's answers. Either of the last two ends the workflow with TAPER_ERROR_STOPPED. */
enum {
    TAPER_GO_ON = 0,
    TAPER_STOP = 1,   /* after the batch in hand, with a checkpoint or the tunings so far */
    TAPER_ABANDON = 2 /* at once */
};

/* It is called on the thread that runs the workflow. Under MPI, only rank 0's gets notes. */
typedef int taper_listener(void *context, const taper_event *event);
TAPER_API taper_status taper_options_set_listener(taper_options *options, taper_listener *listener,
                                                  void *context);

/* Each does what the command of its name does, on the model at that path, and writes the same
 * bytes. `options` and `report` may be NULL. Under mpirun or srun, the first three share their
 * work. */
typedef taper_status taper_workflow_function(const char *model, const taper_options *options,
                                             taper_report **report);
TAPER_API taper_workflow_function taper_train, taper_evaluate, taper_quantize;
TAPER_API taper_workflow_function taper_tune, taper_compile, taper_inspect;
TAPER_API taper_workflow_function taper_run, taper_bench, taper_verify;
TAPER_API taper_workflow_function taper_devices; /* which reads no model */

/* Later versions may add fields. */
typedef struct taper_workflow {
    const char *name, *command; /* "evaluate", "eval" */
    const char *about;
    int takes_model, takes_inputs, takes_data;
    taper_workflow_function *function;
} taper_workflow;

/* NULL if there is no such index. */
TAPER_API const taper_workflow *taper_workflow_at(int index);

/* ---- Programs ---- */

typedef struct taper_program taper_program;

/* Compiles the model for inference. `options` may be NULL, and is not kept. Kernels that are not in
 * the cache need a C compiler, which runs as a child process. */
TAPER_API taper_status taper_program_create(const taper_model *model, const taper_options *options,
                                            taper_program **program);
TAPER_API void taper_program_free(taper_program *program);

/* The GPU whose tensors its instances take beside those in host memory, as kDLCUDA or kDLROCM. It
 * is kDLCPU if they take only the latter, as on a CPU and with OpenCL. */
TAPER_API DLDevice taper_program_device(const taper_program *program);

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

/* Later binds and runs are of the method with that name; at first, of the first. All the methods
 * have one state, one set of threads and one working memory. */
TAPER_API taper_status taper_instance_select(taper_instance *instance, const char *method);

/* Describes the outputs for inputs of these shapes, and reserves working memory. Sets every field
 * of each output but `data`; its `shape` is the instance's, and changes with the next bind. No
 * tensor's `data` is read. A size that depends on data, such as the number of boxes found, is at
 * its bound, and that is the shape which a run takes. The outputs' `device` is the program's if any
 * input is there, and otherwise kDLCPU. */
TAPER_API taper_status taper_instance_bind(taper_instance *instance, const DLTensor *inputs,
                                           int input_count, DLTensor *outputs, int output_count);

/* Runs the model on the caller's buffers, with or without a bind before it. Tensors are dense,
 * row-major and aligned to their elements, and an output overlaps no other tensor. After a failure
 * the outputs hold nothing of use.
 *
 * Each tensor is in host memory or on the program's device. If any is on a GPU, this is
 * taper_instance_enqueue on the default stream, and then taper_instance_wait. */
TAPER_API taper_status taper_instance_run(taper_instance *instance, const DLTensor *inputs,
                                          int input_count, const DLTensor *outputs,
                                          int output_count);

/* The same run, behind the work of `stream`: a cudaStream_t or hipStream_t of the program's GPU,
 * where NULL is the legacy default one. Later work on that stream sees the outputs. It may return
 * before the run ends, so until then only that stream may change or free the tensors' memory.
 *
 * It waits if a tensor is in host memory, or if the model can fail on its data, as by a bad index.
 * An instance's runs keep their order, whatever their streams. A stream that is being captured is
 * refused. If the program's device is kDLCPU, the stream is ignored. */
TAPER_API taper_status taper_instance_enqueue(taper_instance *instance, const DLTensor *inputs,
                                              int input_count, const DLTensor *outputs,
                                              int output_count, void *stream);
/* Until all of its runs have ended. Resetting and freeing an instance wait too. */
TAPER_API taper_status taper_instance_wait(taper_instance *instance);

/* The shape that an output came to in the last run that succeeded, until the next. Its elements are
 * dense in that shape, from the start of `data`. NULL if there is no such run or index. */
TAPER_API const int64_t *taper_instance_result_shape(const taper_instance *instance, int index);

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

/* How many tensors a step's `labels` are: one for a built-in loss, none for "output", and for a
 * module its inputs after the model's outputs, but for the teacher's. */
TAPER_API int taper_trainer_target_count(const taper_trainer *trainer);

/* Runs a batch in train mode and updates the weights. Tensors are as for taper_instance_run, but in
 * host memory. Class labels are int64 and shaped like the first output less its axis of classes;
 * soft labels, and those of the other built-in losses, are like that output. With a teacher, a
 * built-in loss also takes NULL. Unless it is NULL, *loss gets the batch's mean loss. A bad batch,
 * or a loss that is not finite, fails and leaves the parameters as they were. In float16, though, a
 * batch whose loss or gradients overflow is skipped, with a note, and only a long series of them
 * fails. */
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
/* The same for the module of the option `loss`, whose parameters are trained too. */
TAPER_API taper_status taper_trainer_save_loss(taper_trainer *trainer, const char *path);
/* Saving refuses a path that names another format, such as "weights.pth". This tells beforehand. */
TAPER_API taper_status taper_check_save_path(const char *path);
/* Writes all of the trainer's state, in the same manner. A trainer of the same model and options
 * that resumes it continues to the same bits; any other is refused. So do taper_train and
 * taper_quantize, whose own checkpoints a trainer resumes too. */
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
 * taper_trainer_step. A NaN, or an infinity that a layer would multiply, fails and leaves the
 * quantizer as it was. */
TAPER_API taper_status taper_quantizer_calibrate(taper_quantizer *quantizer, const DLTensor *inputs,
                                                 int input_count);
/* Keeps a copy of a batch to judge the quantized model by; best one that it is not calibrated on.
 * `labels` are as a trainer takes them for the quantizer's option `loss`, or NULL for every batch.
 * Without this call, the first batches of calibration serve, or of training. */
TAPER_API taper_status taper_quantizer_validate(taper_quantizer *quantizer, const DLTensor *inputs,
                                                int input_count, const DLTensor *labels);
/* Writes the quantized model for torch.export.load, with layers widened until it keeps max_drop and
 * min_snr. If it cannot, the error names the layers that cost most. The file is either as it was or
 * complete. */
TAPER_API taper_status taper_quantizer_save(taper_quantizer *quantizer, const char *path);

/* As taper_trainer_create, for quantization-aware training from the calibrated model. That
 * trainer's checkpoints hold the plan, and the .pt2 that it saves is quantized and judged. If the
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
