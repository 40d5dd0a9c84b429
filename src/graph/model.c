#include "graph/model.h"

/* What the message keeps free for its opening words, the path and the closing count. */
enum { LIST_BYTES = ERROR_MESSAGE_BYTES - 1400 };

static void describe(Text *text, const Missing *missing) {
    text_add(text, "%.120s (", missing->name);
    if (missing->uses > 1)
        text_add(text, "%d uses, first ", missing->uses);
    if (missing->first_layer && missing->first_layer[0])
        text_add(text, "in layer '%.120s'", missing->first_layer);
    else
        text_add(text, "in the model's own forward");
    if (missing->reason)
        text_add(text, ": %.400s", missing->reason);
    text_add(text, ")");
}

void model_require_complete(Arena *arena, const Model *model) {
    if (!model->missing.count)
        return;
    Text list = text_start(arena);
    int listed = 0;
    for (; listed < model->missing.count && list.length < LIST_BYTES; listed++) {
        text_add(&list, "%s", listed ? "; " : "");
        describe(&list, &model->missing.items[listed]);
    }
    if (listed < model->missing.count)
        text_add(&list, "; and %d more, which `taper inspect` lists",
                 model->missing.count - listed);
    bool is_named = model->name && !string_equal(model->name, USUAL_MODEL_NAME);
    unsupported("%.500s: %s%d unsupported operator%s: %s", model->path,
                is_named ? string_format(arena, "model '%.100s': ", model->name) : "",
                model->missing.count, model->missing.count == 1 ? "" : "s", list.chars);
}

void reject_model_name(Arena *arena, const char *wanted, int count, const char *const *names) {
    enum { MODELS_LISTED = 20 };
    Text list = text_start(arena);
    for (int i = 0; i < count && i < MODELS_LISTED; i++)
        text_add(&list, "%s'%.100s'", i ? ", " : "", names[i]);
    if (count > MODELS_LISTED)
        text_add(&list, " and %d more", count - MODELS_LISTED);
    if (wanted)
        reject("it has no model '%.100s'; it holds %s", wanted, list.chars);
    reject("it holds %d models: %s. Choose one with --model NAME (in Python, model_name; in C, "
           "taper_model_load_named), or run them together with taper.load_all (in C, "
           "taper_model_load_all)",
           count, list.chars);
}

void model_require_nodes(const Model *model) {
    if (model->manifest)
        reject("a folder from 'taper compile' can only be run; this needs the .pt2 file");
}

void model_require_plain_weights(const Model *model) {
    FOR_EACH (weight, model->weights)
        if ((*weight)->part_of)
            unsupported(
                "the weight '%.200s' is a tensor subclass, which taper runs but can neither "
                "train nor write; start from the float model",
                (*weight)->part_of);
}
