/* Options that do not go together, which can be told before any file is opened. */
#include "workflow/options.h"

#include "data/output_name.h"
#include "device/device.h"
#include "workflow/settings.h"

static void refuse_both(const Options *options, Option first, Option second) {
    if (options->has[first] && options->has[second])
        reject("give %s or %s, not both", options->spelling[first], options->spelling[second]);
}

static void require_with(const Options *options, Option option, Option needed) {
    if (options->has[option] && !options->has[needed])
        reject("%s goes with %s", options->spelling[option], options->spelling[needed]);
}

static void check_objective(const Options *options, int reader) {
    Loss loss = loss_named(options->loss ? options->loss : "cross-entropy");
    bool is_tuned = options->label_smoothing > 0 || options->ignore_index != DEFAULT_IGNORE_INDEX ||
                    HAS(options, class_weights);
    if (is_tuned && loss.kind != LOSS_CROSS_ENTROPY)
        reject("%s, %s and %s go with cross-entropy, and not with %s",
               SPELT(options, label_smoothing), SPELT(options, ignore_index),
               SPELT(options, class_weights), loss_name(&loss));
    if (HAS(options, temperature) &&
        (loss.kind == LOSS_MSE || loss.kind == LOSS_L1 || loss.kind == LOSS_COSINE))
        reject("%s softens scores for classes, and %s has none", SPELT(options, temperature),
               loss_name(&loss));
    if (reader != QUANTIZE) /* whose teacher may be the float model */
        require_with(options, OPTION_temperature, OPTION_teacher);
    require_with(options, OPTION_teacher_weight, OPTION_teacher);
    if (options->save_loss && loss.kind != LOSS_MODULE)
        reject("%s writes the module of %s FILE.pt2", SPELT(options, save_loss),
               SPELT(options, loss));
    FOR_EACH (group, options->param_groups)
        if (group->lr >= 0 && HAS(options, lr) && options->lr == 0)
            reject(
                "a group's rate follows %s, which is 0; leave the other parameters alone with %s",
                SPELT(options, lr), SPELT(options, freeze));
}

static void check_data(const Options *options, int reader) {
    bool trains = options->epochs || options->steps;
    if (!options->data.name && reader != QUANTIZE)
        reject("%s is needed: a .npz or .safetensors file, or a folder of class folders",
               SPELT(options, data));
    if (!options->data.name && (trains || !options->weights_only))
        reject("%s is needed%s%s%s: a .npz or .safetensors file, or a folder of pictures",
               SPELT(options, data), trains ? " to train" : ", unless ",
               trains ? "" : SPELT(options, weights_only), trains ? "" : " is given");
    if (options->data.batches &&
        (HAS(options, batch) || HAS(options, shuffle) || HAS(options, drop_last)))
        reject("%s, %s and %s go with arrays; batches are taken as they come",
               SPELT(options, batch), SPELT(options, shuffle), SPELT(options, drop_last));
    if (options->val.batches && !options->val.batches->repeats && (trains || reader == TRAIN))
        reject("the batches of %s are read again and again, and these can be read only once",
               SPELT(options, val));
}

static void check_loop(const Options *options) {
    refuse_both(options, OPTION_epochs, OPTION_steps);
    if (options->resume && options->restart)
        refuse_both(options, OPTION_resume, OPTION_restart);
    if (options->accumulate < 0)
        reject("%s takes the number of batches in each update", SPELT(options, accumulate));
    require_with(options, OPTION_val_every, OPTION_val);
    require_with(options, OPTION_patience, OPTION_val);
    require_with(options, OPTION_metric, OPTION_val);
    if (options->keep_best)
        require_with(options, OPTION_keep_best, OPTION_val);
}

static void check_quantizing(const Options *options, int reader) {
    if (reader == QUANTIZE && !options->epochs && !options->steps && options->needs_training)
        reject("%s goes with training: give %s or %s", options->needs_training,
               SPELT(options, epochs), SPELT(options, steps));
    if (!options->check && (HAS(options, max_drop) || HAS(options, min_snr)))
        reject("%s and %s are bounds of the check, which %s%s turns off", SPELT(options, max_drop),
               SPELT(options, min_snr), SPELT(options, check), options->by_flags ? "" : "=false");
    if (options->by_flags && options->weights_only && HAS(options, observer))
        reject("--observer is for activations, which --weights-only leaves in float");
    if (options->group_size % 8 || options->group_size > MAX_ELEMENTS)
        reject("%s takes a multiple of 8, or 0 for no groups", SPELT(options, group_size));
    if (options->group_size && (options->per_tensor || options->preset != PRESET_X86 ||
                                options->method == METHOD_PLAIN || options->like_torchao))
        reject("%s goes with the best %s and the x86 %s, and not with %s",
               SPELT(options, group_size), SPELT(options, method), SPELT(options, preset),
               SPELT(options, per_tensor));
    if (options->like_torchao && HAS(options, method) && options->method != METHOD_PLAIN)
        reject("%s goes with the plain %s", SPELT(options, like_torchao), SPELT(options, method));
}

static void check_outputs(const Options *options, int reader) {
    if (reader & (TRAIN | QUANTIZE | COMPILE) && !options->output)
        reject("%s is needed: the %s to write", SPELT(options, output),
               reader == TRAIN      ? ".pt2 or .safetensors file"
               : reader == QUANTIZE ? ".pt2 file"
                                    : "folder");
    if (reader & (COMPILE | QUANTIZE) && options->all_models && options->model_name)
        reject("%s picks one model, and %s takes all", SPELT(options, model_name),
               SPELT(options, all_models));
    if (reader == INSPECT && options->output && options->stage != STAGE_BINARY)
        reject("%s goes with %s binary; the other stages are in the report", SPELT(options, output),
               SPELT(options, stage));
    output_check_name(options->output, reader == RUN        ? OUTPUT_ARRAYS
                                       : reader == TRAIN    ? OUTPUT_MODEL
                                       : reader == QUANTIZE ? OUTPUT_QUANTIZED
                                                            : OUTPUT_FOLDER);
    output_check_name(options->save_loss, OUTPUT_MODEL);
    output_check_name(options->report, OUTPUT_PAGE);
    output_check_name(options->log, OUTPUT_LOG);
}

static void check_tuning(const Options *options) {
    if (HAS(options, seconds) && options->seconds == 0)
        reject("%s must be above zero", SPELT(options, seconds));
    bool has_inputs = HAS(options, inputs) || HAS(options, example);
    if (options->data.name ? has_inputs : HAS(options, batch))
        reject("give inputs to tune inference, or %s and %s to tune training", SPELT(options, data),
               SPELT(options, batch));
    if (!options->data.name && options->needs_training)
        reject("%s goes with training: give %s", options->needs_training, SPELT(options, data));
}

void options_check(Arena *arena, const Options *options, int reader) {
    device_check_names(arena, options->device, options->target);
    FOR_EACH (target, options->targets)
        device_check_names(arena, options->device, *target);
    refuse_both(options, OPTION_target, OPTION_targets);
    refuse_both(options, OPTION_inputs, OPTION_example);
    refuse_both(options, OPTION_runs, OPTION_seconds);
    if (reader & WITH_DATA)
        check_data(options, reader);
    check_outputs(options, reader);
    if (reader & QUANTIZERS)
        check_quantizing(options, reader);
    if (reader & (TRAIN | QUANTIZE))
        check_loop(options);
    if (reader == TUNE)
        check_tuning(options);
    check_objective(options, reader);
}
