/* From an option's text to its value. */
#include "workflow/options.h"

#include "device/device.h"
#include "standalone/standalone.h"

#include <errno.h>
#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { MOST_THREADS = 1024, MOST_COUNT = 100000000 };

static const char *const ranges[] = {
#define X(type, holder, kind, range) range,
    OPTION_TYPES(X)
#undef X
};

static bool parse_integer(const char *text, int64_t least, int64_t most, int64_t *integer) {
    char *end;
    errno = 0;
    *integer = strtoll(text, &end, 10);
    return end != text && !*end && !errno && *integer >= least && *integer <= most;
}

static bool parse_real(const char *text, double least, double most, double *real) {
    char *end;
    *real = string_to_real(text, &end);
    return end != text && !*end && isfinite(*real) && *real >= least && *real <= most;
}

static bool parse_choice(const char *text, const char *words, int *choice) {
    for (*choice = 0; *words; ++*choice) {
        size_t length = strcspn(words, "|");
        if (strlen(text) == length && string_starts_with(words, text))
            return true;
        words += length + (words[length] == '|');
    }
    return false;
}

static bool parse_switch(const char *text, const char *words, bool *value) {
    int choice;
    bool is_known = parse_choice(text, words ? words : "false|true", &choice);
    *value = choice;
    return is_known;
}

/* A trainer's caller decides when to update, and says only whether it will accumulate. */
static bool parse_accumulation(const char *text, int64_t *count) {
    bool is_on;
    if (!parse_switch(text, NULL, &is_on))
        return parse_integer(text, 1, MOST_COUNT, count);
    *count = is_on ? -1 : 1;
    return true;
}

static bool parse_reals(Arena *arena, const char *text, double least, Reals *reals) {
    *reals = (Reals){0};
    for (char *rest = string_copy(arena, text); rest;) {
        double real;
        if (!parse_real(strsep(&rest, ","), least, INFINITY, &real) || !isfinite((float)real))
            return false;
        PUSH(arena, *reals, real);
    }
    return true;
}

static bool parse_channels(Arena *arena, const char *text, double least, Channels *channels) {
    Reals reals;
    if (!parse_reals(arena, text, least, &reals) ||
        (reals.count != 1 && reals.count != MAX_CHANNELS))
        return false;
    channels->count = reals.count;
    memcpy(channels->values, reals.items, (size_t)reals.count * sizeof(double));
    return true;
}

/* Skips spaces, then `mark` if it comes next. */
static bool take(const char **text, char mark) {
    *text += strspn(*text, " ");
    if (**text != mark)
        return false;
    *text += mark != '\0';
    return true;
}

static bool take_shape(const char **text, Tensor *tensor) {
    if (!take(text, '['))
        return false;
    if (take(text, ']'))
        return true;
    do {
        char *end;
        errno = 0;
        int64_t extent = strtoll(*text, &end, 10);
        if (end == *text || errno || extent < 0 || tensor->rank == MAX_RANK)
            return false;
        tensor->shape[tensor->rank++] = extent;
        *text = end;
    } while (take(text, ','));
    return take(text, ']');
}

static bool parse_shapes(Arena *arena, const char *text, Shapes *shapes) {
    *shapes = (Shapes){0};
    do {
        PUSH(arena, *shapes, (Tensor){0});
        if (!take_shape(&text, &shapes->items[shapes->count - 1]))
            return false;
    } while (take(&text, ','));
    return take(&text, '\0');
}

/* From the end, since a pattern may have colons of its own. */
static bool parse_group(Arena *arena, const char *text, GroupOptions *groups) {
    char *pattern = string_copy(arena, text);
    GroupOption group = {pattern, -1, -1};
    for (char *colon; (colon = strrchr(pattern, ':')) && strchr(colon, '='); *colon = '\0') {
        double *value = string_starts_with(colon, ":lr=")             ? &group.lr
                        : string_starts_with(colon, ":weight_decay=") ? &group.weight_decay
                                                                      : NULL;
        if (!value || *value >= 0 || !parse_real(strchr(colon, '=') + 1, 0, INFINITY, value))
            return false;
    }
    PUSH(arena, *groups, group);
    return pattern[0] && (group.lr >= 0 || group.weight_decay >= 0);
}

static bool names_a_loss(const char *text) {
    return loss_named(text).kind != LOSS_MODULE || string_ends_with(text, ".pt2") ||
           access(text, F_OK) == 0;
}

static bool store(Arena *arena, OptionType type, const char *words, const char *text,
                  void *member) {
    switch (type) {
    case TYPE_SWITCH: return parse_switch(text, words, member);
    case TYPE_CHOICE: return parse_choice(text, words, member);
    case TYPE_LOSS:
    case TYPE_TEXT:
    case TYPE_NAME:
    case TYPE_DEVICE:
    case TYPE_TARGET:
    case TYPE_FILE: *(const char **)member = text; return type != TYPE_LOSS || names_a_loss(text);
    case TYPE_PATTERNS:
    case TYPE_TARGETS:
    case TYPE_FILES: PUSH(arena, *(Strings *)member, text); return true;
    case TYPE_GROUPS: return parse_group(arena, text, member);
    case TYPE_COUNT: return parse_integer(text, 1, MOST_COUNT, member);
    case TYPE_THREADS: return parse_integer(text, 1, MOST_THREADS, member);
    case TYPE_ACCUMULATION: return parse_accumulation(text, member);
    case TYPE_WHOLE: return parse_integer(text, 0, INT64_MAX, member);
    case TYPE_INTEGER: return parse_integer(text, INT64_MIN, INT64_MAX, member);
    case TYPE_REAL: return parse_real(text, 0, INFINITY, member);
    case TYPE_POSITIVE: return parse_real(text, FLT_MIN, INFINITY, member);
    case TYPE_SHARE: return parse_real(text, 0, 1, member);
    case TYPE_FRACTION: return parse_real(text, 0, nextafter(1, 0), member);
    case TYPE_CROP: return parse_real(text, LEAST_CROP, 1, member);
    case TYPE_REALS: return parse_reals(arena, text, 0, member);
    case TYPE_CHANNELS: return parse_channels(arena, text, -INFINITY, member);
    case TYPE_SPREADS: return parse_channels(arena, text, FLT_TRUE_MIN, member);
    case TYPE_SHAPES: return parse_shapes(arena, text, member);
    case TYPE_DATA: *(DataOption *)member = (DataOption){text, .path = text}; return true;
    case TYPE_ARRAYS: return false;
    }
    unreachable();
}

const char *value_store(Arena *arena, OptionType type, const char *words, const char *text,
                        void *member) {
    if (type == TYPE_NAME)
        standalone_check_name(text);
    if (type == TYPE_DEVICE)
        device_check_names(arena, text, NULL);
    if (type == TYPE_TARGET || type == TYPE_TARGETS)
        device_check_names(arena, NULL, text);
    if (store(arena, type, words, string_copy(arena, text), member))
        return NULL;
    return words ? words : ranges[type];
}
