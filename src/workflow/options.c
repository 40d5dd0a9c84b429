/* Options are kept as text, which is checked when it is given, and read when a job starts. */
#include "workflow/options.h"

#include <stddef.h>
#include <string.h>

typedef struct {
    const char *name, *usual;
    OptionType type;
    size_t offset;
} Info;

static const Info infos[OPTION_COUNT] = {
#define OPTION(name, type, usual, ...) {#name, usual, TYPE_##type, offsetof(Options, name)},
#define ALSO(...)
#define COMMAND(...)
#include "workflow/options.def"
#undef OPTION
#undef ALSO
#undef COMMAND
};

typedef struct {
    taper_option public; /* first, so that a caller's pointer leads back here */
    Option option;       /* OPTION_COUNT for the command's own */
    int readers;
} Row;

#define X(type, holder, kind, range) static const char kind_##type[] = kind;
OPTION_TYPES(X)
#undef X

static const Row rows[] = {
#define OPTION(name, type, usual, readers, flag, placeholder, help) \
    {{#name, flag, kind_##type, usual, placeholder, help}, OPTION_##name, readers},
#define ALSO OPTION
#define COMMAND(readers, flag, help) \
    {{NULL, flag, kind_SWITCH, NULL, "", help}, OPTION_COUNT, readers},
#include "workflow/options.def"
#undef OPTION
#undef ALSO
#undef COMMAND
};

const taper_option *option_row(int reader, int index) {
    for (const Row *row = rows; row < rows + COUNT_OF(rows); row++)
        if (row->readers & reader && !index--)
            return &row->public;
    return NULL;
}

/* The first that the reader has for the option, or NULL. */
static const Row *row_for(Option option, int reader) {
    for (const Row *row = rows; row < rows + COUNT_OF(rows); row++)
        if (row->option == option && row->readers & reader)
            return row;
    return NULL;
}

Option option_named(Arena *scratch, const char *name) {
    Text known = text_start(scratch);
    for (Option option = 0; option < OPTION_COUNT; option++) {
        if (string_equal(name, infos[option].name))
            return option;
        text_add(&known, "%s%s", option ? ", " : "", infos[option].name);
    }
    reject("unknown option '%.100s'; the options are %s", name, known.chars);
}

static bool is_list(Option option) {
    OptionType type = infos[option].type;
    return type == TYPE_PATTERNS || type == TYPE_TARGETS || type == TYPE_FILES ||
           type == TYPE_GROUPS;
}

static const char *store(Arena *arena, Option option, const char *text, Options *options) {
    const Info *info = &infos[option];
    bool has_words = info->type == TYPE_CHOICE || info->type == TYPE_LOSS;
    return value_store(arena, info->type,
                       has_words ? row_for(option, ~0)->public.placeholder : NULL, text,
                       (char *)options + info->offset);
}

/* "a|b|c" as "a, b or c". */
static const char *in_words(Arena *arena, const char *choices) {
    Text text = text_start(arena);
    for (const char *at = choices; *at; at++)
        if (*at == '|')
            text_add(&text, "%s", strchr(at + 1, '|') ? ", " : " or ");
        else
            text_add_bytes(&text, at, 1);
    return text.chars;
}

void given_set(Arena *arena, Arena *scratch, Given *given, Option option, const char *text,
               bool adds) {
    Blame blame;
    blame_push(&blame, "option", infos[option].name);
    if (text && !text[0])
        reject("the value is empty; NULL gives the default");
    if (adds && !is_list(option))
        reject("it is no list");
    Strings texts = {0};
    for (char *rest = text ? string_copy(scratch, text) : NULL; rest;)
        PUSH(scratch, texts, strsep(&rest, is_list(option) && !adds ? "," : ""));
    FOR_EACH (item, texts) {
        const char *wanted = store(scratch, option, *item, NEW(scratch, Options));
        if (wanted)
            reject("expected %s, got '%.100s'", in_words(scratch, wanted), *item);
    }
    blame_pop(&blame);
    GivenOption kept = adds ? given->options[option] : (GivenOption){0};
    FOR_EACH (item, texts) {
        const char *copy = string_copy(arena, *item);
        PUSH(arena, kept.texts, copy);
    }
    given->options[option] = kept;
}

void given_set_flag(Arena *arena, Arena *scratch, Given *given, const taper_option *public,
                    const char *text) {
    const Row *row = (const Row *)public;
    if (row < rows || row >= rows + COUNT_OF(rows) || !public->flag)
        reject("the option is none that taper_option_at has given with a flag");
    bool takes_text = public->placeholder[0];
    if (takes_text && !(text && text[0]))
        reject("%s needs a value: %s %s", public->flag, public->flag, public->placeholder);
    if (text && !takes_text)
        reject("%s takes no value, not '%.100s'", public->flag, text);
    if (row->option == OPTION_COUNT) {
        given->by_flags = true;
        return;
    }
    bool is_switch = infos[row->option].type == TYPE_SWITCH;
    bool is_on = !string_starts_with(public->flag, "--no-");
    const char *wanted = !is_switch ? store(scratch, row->option, text, NEW(scratch, Options))
                         : takes_text
                             ? value_store(scratch, TYPE_SWITCH, public->placeholder, text, &is_on)
                             : NULL;
    if (wanted)
        reject("%s takes %s, not '%.100s'", public->flag, wanted, text);
    if (is_switch)
        text = is_on ? "true" : "false";
    Strings before = given->options[row->option].texts;
    if (!takes_text && before.count && !string_equal(before.items[0], text))
        reject("give --%s or --no-%s, not both", public->name, public->name);
    given_set(arena, scratch, given, row->option, text, is_list(row->option));
    given->by_flags = true;
}

void given_set_data(Given *given, Option option, DataOption data) {
    OptionType type = infos[option].type;
    if (type != TYPE_DATA && (type != TYPE_ARRAYS || data.batches))
        reject("the option '%s' takes no %s", infos[option].name,
               data.batches ? "batches" : "arrays");
    data.name = option == OPTION_data  ? "the data"
                : option == OPTION_val ? "the validation data"
                                       : "the example";
    given->options[option] = (GivenOption){.data = data};
}

static const char *spelling_of(const Given *given, Option option, int reader) {
    const Row *row = row_for(option, reader) ? row_for(option, reader) : row_for(option, ~0);
    if (!given->by_flags || !row->public.flag)
        return infos[option].name;
    return option == OPTION_output ? "-o" : row->public.flag;
}

static bool is_default(const Row *row, const GivenOption *own) {
    const char *usual = row->public.default_value;
    usual = usual || infos[row->option].type != TYPE_SWITCH ? usual : "false";
    return usual && own->texts.count == 1 && string_equal(own->texts.items[0], usual);
}

Options *options_read(Arena *arena, const Given *given, int reader) {
    static const Given nothing;
    given = given ? given : &nothing;
    Options *options = NEW(arena, Options);
    options->by_flags = given->by_flags;
    for (Option option = 0; option < OPTION_COUNT; option++) {
        const Info *info = &infos[option];
        const GivenOption *own = &given->options[option];
        const Row *row = row_for(option, reader);
        void *member = (char *)options + info->offset;
        options->spelling[option] = spelling_of(given, option, reader);
        options->has[option] = row && (own->texts.count || own->data.name);
        if (info->usual)
            ensure(!store(arena, option, info->usual, options));
        else if (info->type == TYPE_CHOICE)
            *(int *)member = -1;
        if (!options->has[option])
            continue;
        ensure(row);
        FOR_EACH (text, own->texts)
            if (store(arena, option, *text, options))
                reject("%.1000s: there is no such file",
                       *text); /* it was there when it was given */
        if (own->data.name)
            *(DataOption *)member = own->data;
        /* Of what `tune` reads, that is all that a trainer does and a program does not. */
        bool trains = reader == TUNE ? row->readers & TRAINER && !(row->readers & PROGRAM)
                                     : row->readers & IF_IT_TRAINS;
        if (trains && !is_default(row, own))
            options->needs_training = options->spelling[option];
    }
    return options;
}

/* Each host may have its own. */
static bool is_private(Option option) {
    return option == OPTION_threads || option == OPTION_target || option == OPTION_tuning ||
           option == OPTION_cache || option == OPTION_device;
}

/* A file may have another name on another host, and is compared by its content later. */
const char *options_describe(Arena *arena, const Given *given, int reader) {
    Text text = text_start(arena);
    for (Option option = 0; given && option < OPTION_COUNT; option++) {
        const GivenOption *own = &given->options[option];
        OptionType type = infos[option].type;
        if (is_private(option) || !row_for(option, reader) || !(own->texts.count || own->data.name))
            continue;
        text_add(&text, "%s", spelling_of(given, option, reader));
        FOR_EACH (value, own->texts)
            if (type != TYPE_FILE && type != TYPE_DATA &&
                !(type == TYPE_LOSS && loss_named(*value).kind == LOSS_MODULE))
                text_add(&text, " %s", *value);
        text_add(&text, "\n");
    }
    return text.chars;
}
