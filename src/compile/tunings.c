#include "compile/tunings.h"

#include "base/checksum.h"
#include "base/file.h"
#include "cache/folder.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

static const char stem[] = "taper tuning ", heading[] = "taper tuning 1";

enum { FIELD_TARGET, FIELD_THREADS, FIELD_KEY, FIELD_GENERATION, FIELD_STATE, FIELD_KNOBS, FIELDS };

typedef struct {
    const char *whole, *fields[FIELDS];
} Line;

typedef struct {
    LIST(Line) lines;
    int damaged;
} Lines;

const char *tunings_path(Arena *arena, const TuningPlace *place) {
    const char *root = cache_root(arena, place->cache_directory);
    return place->path ? place->path : root ? string_format(arena, "%s/tuning", root) : NULL;
}

static char *sealed(Arena *arena, const char *body) {
    return string_format(arena, "%s %08x", body, checksum_add(0, body, strlen(body)));
}

static bool split_line(Arena *arena, char *text, Line *line) {
    line->whole = string_copy(arena, text);
    char *seal = strrchr(text, ' ');
    if (!seal)
        return false;
    *seal = '\0';
    if (!string_equal(sealed(arena, text), line->whole))
        return false;
    for (int i = 0; i < FIELDS; i++)
        if (!(line->fields[i] = strsep(&text, " ")))
            return false;
    return true;
}

static char *next_line(char **rest, const char *end) {
    char *line = *rest, *stop = memchr(line, '\n', (size_t)(end - line));
    stop = stop ? stop : (char *)end;
    *rest = stop + 1;
    stop[stop > line && stop[-1] == '\r' ? -1 : 0] = '\0';
    return line;
}

/* A file that the user names is refused if it is something else, and so is never written over. In
 * the cache, that is only damage. */
static Lines read_lines(Arena *arena, const TuningPlace *place, const char *path) {
    static const char byte_order_mark[] = "\xef\xbb\xbf";
    Lines result = {0};
    Bytes bytes = file_read(arena, path);
    char *rest = bytes.data + (string_starts_with(bytes.data, byte_order_mark) ? 3 : 0);
    const char *end = bytes.data + bytes.size, *first = next_line(&rest, end);
    if (string_starts_with(first, stem) && !string_equal(first, heading))
        unsupported("the tuning database %s has a format that this taper does not know", path);
    if (bytes.size && !string_equal(first, heading) && place->path)
        reject("%s is not a tuning database", path);
    result.damaged = bytes.size && !string_equal(first, heading);
    while (rest < end) {
        char *text = next_line(&rest, end);
        Line line;
        if (split_line(arena, text, &line))
            PUSH(arena, result.lines, line);
        else
            result.damaged += line.whole[0] != '\0';
    }
    return result;
}

/* How the place's lines begin. A GPU's kernels do not depend on the host's threads. */
static char *opening_of(Arena *arena, const TuningPlace *place) {
    return string_format(arena, "%s %d ", place->device->target,
                         place->device->gpu ? 0 : place->threads);
}

typedef struct {
    Arena *arena;
    const TuningPlace *place;
    const char *path;
    Tunings tunings;
} Reading;

static void read_entries(void *argument) {
    Reading *reading = argument;
    Arena *arena = reading->arena;
    Tunings *tunings = &reading->tunings;
    Lines all = read_lines(arena, reading->place, reading->path);
    KnobRows rows = device_knobs(arena, reading->place->device);
    const char *opening = opening_of(arena, reading->place);
    const char *generation = string_format(arena, "%d", TUNING_GENERATION);
    FOR_EACH (line, all.lines) {
        const char *const *fields = line->fields, *key = fields[FIELD_KEY];
        if (!string_starts_with(line->whole, opening))
            continue;
        Setting *setting = NEW(arena, Setting);
        bool usable = string_equal(fields[FIELD_GENERATION], generation) &&
                      setting_parse(arena, &rows, fields[FIELD_KNOBS], setting);
        map_put(usable ? &tunings->settings : &tunings->stale, key, setting);
        bool finished = usable && string_equal(fields[FIELD_STATE], "finished");
        if (usable)
            PUSH(arena, tunings->entries, (Tuning){key, *setting, finished});
        if (finished)
            map_put(&tunings->finished, key, setting);
    }
    if (all.damaged)
        tunings->note = string_format(arena, "%d damaged line%s of the tuning database %s ignored",
                                      all.damaged, all.damaged > 1 ? "s" : "", reading->path);
}

Tunings tunings_read(Arena *arena, const TuningPlace *place, bool must_exist) {
    Reading reading = {
        arena, place, tunings_path(arena, place),
        .tunings = {.settings = map_start(arena), map_start(arena), map_start(arena)}};
    Error error;
    bool is_wanted = reading.path && ((place->path && must_exist) || !access(reading.path, F_OK));
    if (is_wanted && !place->path) /* the cache's own note tells of an exposed one */
        is_wanted = is_private(cache_root(arena, place->cache_directory));
    if (!is_wanted || attempt(read_entries, &reading, &error))
        return reading.tunings;
    if (place->path || error.kind == ERROR_MEMORY)
        fail_again(&error);
    reading.tunings.note = string_format(arena, "%s; it is ignored", error.message);
    return reading.tunings;
}

static void close_file(void *file) {
    close(*(int *)file);
}

/* The file itself is replaced by each writer, so the lock is on its folder. */
static void lock_folder_of(Arena *arena, const char *path) {
    const char *slash = strrchr(path, '/');
    const char *folder = slash ? string_format(arena, "%.*s", (int)(slash - path) + 1, path) : ".";
    int *file = NEW(arena, int);
    *file = open(folder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (*file < 0)
        fail_with(ERROR_IO, "cannot write the tuning database %s: %s", path, strerror(errno));
    arena_defer(arena, close_file, file);
    /* Where a file system has no locks the file stays whole, but one writer's entries may go. */
    while (flock(*file, LOCK_EX) != 0 && errno == EINTR)
        continue;
}

typedef struct {
    Arena *arena;
    const TuningPlace *place;
    int count;
    const Tuning *entries;
} Writing;

static void write_entries(void *argument) {
    const Writing *writing = argument;
    Arena *arena = writing->arena;
    const TuningPlace *place = writing->place;
    const char *problem =
        place->path ? NULL : cache_folder_open(arena, place->cache_directory).problem;
    if (problem)
        fail_with(ERROR_IO, "%s; --tuning FILE keeps the results elsewhere", problem);
    const char *path = tunings_path(arena, place);
    lock_folder_of(arena, path);
    KnobRows rows = device_knobs(arena, place->device);
    Text text = text_start(arena);
    Map written = map_start(arena);
    text_add(&text, "%s\n", heading);
    for (const Tuning *entry = writing->entries; entry < writing->entries + writing->count;
         entry++) {
        const char *name = string_format(arena, "%s%s %d", opening_of(arena, place), entry->key,
                                         TUNING_GENERATION);
        map_put(&written, name, arena);
        text_add(&text, "%s\n",
                 sealed(arena, string_format(arena, "%s %s %s", name,
                                             entry->finished ? "finished" : "begun",
                                             setting_describe(arena, &rows, &entry->setting))));
    }
    Lines old = access(path, F_OK) ? (Lines){0} : read_lines(arena, place, path);
    FOR_EACH (line, old.lines) {
        const char *const *fields = line->fields;
        if (!map_get(&written, string_format(arena, "%s %s %s %s", fields[FIELD_TARGET],
                                             fields[FIELD_THREADS], fields[FIELD_KEY],
                                             fields[FIELD_GENERATION])))
            text_add(&text, "%s\n", line->whole);
    }
    file_write(arena, path, text.chars, text.length);
}

void tunings_write(Arena *arena, const TuningPlace *place, int count, const Tuning *entries) {
    Writing writing = {arena_create(arena), place, count, entries};
    Error error;
    bool written = attempt(write_entries, &writing, &error);
    arena_free(writing.arena); /* and so the lock */
    if (!written)
        fail_again(&error);
}
