#include "api/api.h"

struct taper_options {
    Handle handle;
    Given given;
};

const Given *options_given(const taper_options *options) {
    return options ? &options->given : NULL;
}

const Options *options_for(Arena *arena, const taper_options *options, int reader) {
    const Options *read = options_read(arena, options_given(options), reader);
    options_check(arena, read, reader);
    return read;
}

CompileOptions options_to_compile(Arena *arena, const Options *options) {
    return compile_options(options, device_find(arena, options->device, options->target), NULL);
}

/* 0 for an unknown one. */
static int reader_named(const char *name) {
    if (!name)
        return NO_WORKFLOW;
    for (int i = 0; i < WORKFLOW_COUNT; i++)
        if (string_equal(name, taper_workflow_at(i)->name))
            return 1 << i;
    return string_equal(name, "program")     ? PROGRAM
           : string_equal(name, "trainer")   ? TRAINER
           : string_equal(name, "quantizer") ? QUANTIZER
                                             : 0;
}

const taper_option *taper_option_at(const char *reader, int index) {
    return index < 0 ? NULL : option_row(reader_named(reader), index);
}

/* Each function below fills in what it has. */
typedef struct {
    Call call;
    taper_options *options;
    const char *name, *value;
    bool adds;
    const void *table;
    taper_listener *listener;
    void *context;
} Change;

static Option option_of(Change *change) {
    REQUIRE(change->options, "options");
    REQUIRE(change->name, "name");
    return option_named(api_scratch(&change->call), change->name);
}

static void set(void *argument) {
    Change *change = argument;
    Option option = option_of(change);
    if (change->adds)
        REQUIRE(change->value, "value");
    given_set(change->options->handle.arena, api_scratch(&change->call), &change->options->given,
              option, change->value, change->adds);
}

taper_status taper_options_set(taper_options *options, const char *name, const char *value) {
    return api_call(&(Change){{0}, options, name, .value = value}.call, set);
}

taper_status taper_options_add(taper_options *options, const char *name, const char *value) {
    return api_call(&(Change){{0}, options, name, value, .adds = true}.call, set);
}

static void set_flag(void *argument) {
    Change *change = argument;
    REQUIRE(change->options, "options");
    REQUIRE(change->table, "option");
    given_set_flag(change->options->handle.arena, api_scratch(&change->call),
                   &change->options->given, change->table, change->value);
}

taper_status taper_options_set_flag(taper_options *options, const taper_option *option,
                                    const char *value) {
    return api_call(&(Change){{0}, options, .value = value, .table = option}.call, set_flag);
}

static void set_arrays(void *argument) {
    Change *change = argument;
    Option option = option_of(change);
    REQUIRE(change->table, "arrays");
    given_set_data(
        &change->options->given, option,
        (DataOption){.arrays = view_arrays(change->options->handle.arena, change->table)});
}

taper_status taper_options_set_arrays(taper_options *options, const char *name,
                                      const taper_arrays *arrays) {
    return api_call(&(Change){{0}, options, name, .table = arrays}.call, set_arrays);
}

static void set_batches(void *argument) {
    Change *change = argument;
    Option option = option_of(change);
    REQUIRE(change->table, "batches");
    given_set_data(
        &change->options->given, option,
        (DataOption){.batches = view_batches(change->options->handle.arena, change->table)});
}

taper_status taper_options_set_batches(taper_options *options, const char *name,
                                       const taper_batches *batches) {
    return api_call(&(Change){{0}, options, name, .table = batches}.call, set_batches);
}

static void set_listener(void *argument) {
    Change *change = argument;
    REQUIRE(change->options, "options");
    change->options->given.listener = change->listener;
    change->options->given.context = change->context;
}

taper_status taper_options_set_listener(taper_options *options, taper_listener *listener,
                                        void *context) {
    return api_call(&(Change){{0}, options, .listener = listener, .context = context}.call,
                    set_listener);
}

typedef struct {
    Call call;
    const taper_options *options;
    const char *reader;
} Check;

static void check(void *argument) {
    Check *given = argument;
    REQUIRE(given->reader, "reader");
    if (!reader_named(given->reader))
        reject("no workflow or handle is named '%.100s'", given->reader);
    options_for(api_scratch(&given->call), given->options, reader_named(given->reader));
}

taper_status taper_options_check(const taper_options *options, const char *reader) {
    return api_call(&(Check){{0}, options, reader}.call, check);
}

typedef struct {
    Call call;
    taper_options **result;
} Creation;

static void create(void *argument) {
    Creation *given = argument;
    REQUIRE(given->result, "options");
    api_create_handle(&given->call, sizeof(taper_options));
}

taper_status taper_options_create(taper_options **options) {
    Creation given = {{0}, options};
    taper_status status = api_call(&given.call, create);
    if (options)
        *options = (taper_options *)given.call.created;
    return status;
}

void taper_options_free(taper_options *options) {
    handle_release(options);
}
