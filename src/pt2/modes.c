#include "pt2/modes.h"

#include "pt2/records.h"

#include <string.h>

static const char MODE_KEY[] = "taper_training", RATE_KEY[] = "taper_dropout_p";

/* The metadata's values are strings, and this one holds JSON. NULL unless that is an object. */
static Json *custom_of(Arena *arena, Json *node) {
    Json *text = json_find(json_find(node, "metadata"), "custom");
    Json *custom = text ? json_try_parse(arena, json_text(text), strlen(json_text(text))) : NULL;
    return custom && json_is_object(custom) ? custom : NULL;
}

static void add_custom(Arena *arena, Json *node, const char *key, Json *value) {
    Json *custom = custom_of(arena, node);
    custom = custom ? custom : json_empty_object(arena);
    json_set(custom, key, value);
    if (!json_find(node, "metadata"))
        json_set(node, "metadata", json_empty_object(arena));
    json_set(json_field(node, "metadata"), "custom", json_of_text(arena, json_print(custom).data));
}

void modes_record(Arena *arena, Json *node) {
    Json *rate = json_find(record_argument(node, "dropout_p"), "as_float");
    Json *flag = json_find(record_argument(node, "train training use_input_stats"), "as_bool");
    bool is_on = record_calls(node, "_native_batch_norm_legit_functional _batch_norm_with_update "
                                    "_batch_norm_with_update_functional");
    bool is_off = record_calls(node, "_native_batch_norm_legit_no_training _batch_norm_no_update");
    if (rate && json_real(rate) > 0)
        add_custom(arena, node, RATE_KEY, json_of_real(arena, json_real(rate)));
    else if (flag || is_on || is_off)
        add_custom(arena, node, MODE_KEY, json_of_bool(arena, flag ? json_truth(flag) : is_on));
}

CallModes modes_read(Arena *arena, Json *node) {
    Json *custom = custom_of(arena, node);
    Json *flag = json_find(custom, MODE_KEY), *rate = json_find(custom, RATE_KEY);
    CallModes modes = {.dropout_rate = rate ? json_real(rate) : 0};
    if (!(modes.dropout_rate >= 0 && modes.dropout_rate <= 1))
        damaged("a call records a dropout rate that is not from 0 to 1");
    if (flag)
        modes.mode = json_truth(flag) ? SOURCE_TRAINING : SOURCE_EVAL;
    return modes;
}
