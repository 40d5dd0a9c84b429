#include "data/folder.h"

#include "base/map.h"
#include "base/text.h"
#include "data/format.h"
#include "data/picture_file.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <utf8proc.h>

enum { MAX_DEPTH = 16, NAMES_LISTED = 5 };

typedef LIST(const char *) Names;

static void close_directory(void *directory) {
    closedir(directory);
}

static int compare_names(const void *left, const void *right) {
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

/* What file managers and archivers leave behind. */
static bool is_hidden(const char *name) {
    return name[0] == '.' || string_equal(name, "__MACOSX") || string_equal(name, "Thumbs.db");
}

static Names read_names(Arena *arena, const char *path) {
    DIR *directory = opendir(path);
    if (!directory)
        fail_with(ERROR_IO, "%s: cannot open it: %s", path, strerror(errno));
    arena_defer(arena, close_directory, directory);
    Names names = {0};
    errno = 0;
    for (const struct dirent *entry; (entry = readdir(directory)); errno = 0)
        if (!is_hidden(entry->d_name) || names_a_picture(entry->d_name))
            PUSH(arena, names, string_copy(arena, entry->d_name));
    if (errno)
        fail_with(ERROR_IO, "%s: cannot read it: %s", path, strerror(errno));
    if (names.count)
        qsort(names.items, (size_t)names.count, sizeof *names.items, compare_names);
    return names;
}

static void add_file(Arena *arena, Folder *folder, const char *name, const char *path,
                     const struct stat *status, bool is_loose) {
    bool may_count = (!is_loose || folder->takes_loose) && S_ISREG(status->st_mode);
    if (is_hidden(name) && !(may_count && file_holds_a_picture(path)))
        return; /* such as the ._1.jpg in which macOS keeps a file's attributes */
    if (may_count && names_a_picture(name)) {
        if (!status->st_size)
            reject("%s: the picture is empty", path);
        PUSH(arena, folder->pictures, (PictureFile){path, status->st_size});
        folder->loose_count += is_loose;
    } else if (may_count && names_a_foreign_picture(name)) {
        reject("%s: taper does not read this format; convert it to " PICTURE_FORMATS
               ", or move it away",
               path);
    } else if (may_count && file_holds_a_picture(path)) {
        reject("%s: it holds a picture, but is not named like one; give it an ending such as .jpg "
               "or .png, or move it away",
               path);
    } else if (!folder->other_count++) {
        folder->first_other = path;
    }
}

static void walk(Arena *arena, Folder *folder, const char *path, int depth) {
    if (depth > MAX_DEPTH)
        reject("%.1000s: folders nest more than %d deep here; does a link lead back up?", path,
               MAX_DEPTH);
    Arena *scratch = arena_create(arena);
    Names names = read_names(scratch, path);
    FOR_EACH (name, names) {
        const char *inner =
            string_format(arena, "%s%s%s", path, string_ends_with(path, "/") ? "" : "/", *name);
        struct stat status;
        if (stat(inner, &status) != 0)
            fail_with(ERROR_IO, "%s: cannot open it: %s", inner, strerror(errno));
        if (!S_ISDIR(status.st_mode)) {
            add_file(arena, folder, *name, inner, &status, !depth);
        } else if (!is_hidden(*name)) {
            int before = folder->pictures.count;
            walk(arena, folder, inner, depth + 1);
            if (!depth)
                PUSH(arena, folder->classes,
                     (ClassFolder){string_copy(arena, *name), folder->pictures.count - before});
        }
    }
    arena_free(scratch);
}

typedef enum { SPLIT_NONE, SPLIT_TRAINING, SPLIT_VALIDATION, SPLIT_TEST, SPLIT_COUNT } Split;

/* By the words in a name such as "Train" or "seg_test2". `is_bare` says that it has no other. */
static Split split_named(Arena *arena, const char *name, bool *is_bare) {
    static const char *const names[SPLIT_COUNT] = {"", "train training",
                                                   "val valid validation dev eval", "test testing"};
    char *words = string_copy(arena, name);
    for (char *at = words; *at; at++)
        *at = isalpha((unsigned char)*at) || *at & 0x80 ? (char)tolower((unsigned char)*at) : ' ';
    Split found = SPLIT_NONE;
    int count = 0;
    for (const char *word; (word = strsep(&words, " "));) {
        count += word[0] != '\0';
        for (Split split = SPLIT_TRAINING; split < SPLIT_COUNT; split++)
            found = word_is_among(word, strlen(word), names[split], " ") ? split : found;
    }
    *is_bare = count == 1;
    return found;
}

/* "bullet train" and "test tube" are classes, so longer names count only if all are of splits. */
static void refuse_splits(Arena *arena, const Folder *folder) {
    Arena *scratch = arena_create(arena);
    const char *any[SPLIT_COUNT] = {0}, *bare[SPLIT_COUNT] = {0};
    FOR_EACH (class, folder->classes) {
        bool is_bare;
        Split split = split_named(scratch, class->name, &is_bare);
        if (class->picture_count) {
            any[split] = class->name;
            bare[split] = is_bare ? class->name : bare[split];
        }
    }
    arena_free(scratch);
    const char *const *splits = any[SPLIT_NONE] ? bare : any;
    const char *first = splits[splits[SPLIT_TRAINING] ? SPLIT_TRAINING : SPLIT_VALIDATION];
    const char *second =
        splits[splits[SPLIT_TRAINING] && splits[SPLIT_VALIDATION] ? SPLIT_VALIDATION : SPLIT_TEST];
    const char *path = folder->path, *slash = string_ends_with(path, "/") ? "" : "/";
    if (first && second)
        reject("%s: its folders '%s' and '%s' are splits, and not classes; name one at a time, as "
               "in --data %s%s%s and, to train or quantize, --val %s%s%s",
               path, first, second, path, slash, first, path, slash, second);
}

Folder *folder_list(Arena *arena, const char *path, bool takes_loose) {
    Folder *folder = NEW(arena, Folder);
    folder->path = string_copy(arena, path);
    folder->takes_loose = takes_loose;
    walk(arena, folder, path, 0);
    if (!folder->pictures.count && takes_loose)
        reject("%s: it has no pictures", path);
    if (!folder->pictures.count)
        reject("%s: it has no pictures in class folders, as in cat/1.jpg and dog/2.png", path);
    refuse_splits(arena, folder);
    return folder;
}

static _Noreturn void reject_name(Arena *arena, const char *name, int64_t count,
                                  const char *const *names, const char *advice) {
    Text known = text_start(arena);
    for (int64_t i = 0; i < count && i < NAMES_LISTED; i++)
        text_add(&known, "%s'%.100s'", i ? ", " : "", names[i]);
    reject("the folder '%.300s' is none of the %" PRId64 " classes (%s%s); %s", name, count,
           known.chars, count > NAMES_LISTED ? ", ..." : "", advice);
}

/* macOS stores an accent apart from its letter, and most editors write the two as one. */
static const char *composed(Arena *arena, const char *name) {
    utf8proc_uint8_t *result;
    utf8proc_ssize_t length = utf8proc_map((const utf8proc_uint8_t *)name, 0, &result,
                                           UTF8PROC_NULLTERM | UTF8PROC_STABLE | UTF8PROC_COMPOSE);
    if (length == UTF8PROC_ERROR_INVALIDUTF8)
        reject(
            "the name '%.300s' is not UTF-8, as those from Latin-1 systems and old zip files are "
            "not; rename the folder, as with convmv -f latin1 -t utf8 --notest",
            name);
    if (length < 0)
        fail_with(ERROR_MEMORY, "out of memory");
    arena_defer(arena, free, result);
    return (const char *)result;
}

const int64_t *folder_match(Arena *arena, const Folder *folder, int64_t count,
                            const char *const *names, const char *advice) {
    Blame blame;
    blame_push(&blame, NULL, folder->path);
    if (!names && folder->classes.count != count)
        reject("it has %d class folder%s, and the model has %" PRId64 " classes; %s",
               folder->classes.count, folder->classes.count == 1 ? "" : "s", count, advice);
    Arena *scratch = arena_create(arena);
    Map first = map_start(scratch), last = map_start(scratch);
    for (int64_t i = 0; names && i < count; i++) {
        const char *name = composed(scratch, names[i]);
        map_put(&last, name, (void *)&names[i]);
        if (!map_get(&first, name))
            map_put(&first, name, (void *)&names[i]);
    }
    int64_t *indices = NEW_ARRAY(arena, int64_t, folder->classes.count);
    for (int i = 0; i < folder->classes.count; i++) {
        const char *name = composed(scratch, folder->classes.items[i].name);
        const char *const *found = map_get(&first, name), *const *again = map_get(&last, name);
        if (names && !found)
            reject_name(scratch, name, count, names, advice);
        if (found != again)
            reject("the folder '%.300s' could be class %td or class %td, which have the same name",
                   name, found - names, again - names);
        indices[i] = names ? found - names : i;
    }
    arena_free(scratch);
    blame_pop(&blame);
    return indices;
}

static StoredArray labels_of(Arena *arena, const Folder *folder, const int64_t *indices) {
    StoredArray labels = {
        "y", .tensor = tensor_create(arena, I64, 1, &(int64_t){folder->pictures.count})};
    int64_t *label = labels.tensor.data;
    for (int i = 0; i < folder->classes.count; i++)
        for (int64_t n = 0; n < folder->classes.items[i].picture_count; n++)
            *label++ = indices[i];
    return labels;
}

Dataset *dataset_of_folder(Arena *arena, const Folder *folder, const int64_t *indices,
                           const Tensor *sample, const PictureLayout *layout) {
    Dataset *dataset = NEW(arena, Dataset);
    *dataset = (Dataset){.path = folder->path,
                         .count = folder->pictures.count,
                         .input_count = 1,
                         .pictures = folder->pictures.items,
                         .layout = *layout};
    PUSH(arena, dataset->columns, (Column){.sample = *sample});
    StoredArrays arrays = {0};
    if (indices)
        PUSH(arena, arrays, labels_of(arena, folder, indices));
    dataset->file = array_file_of(arena, arrays);
    if (folder->other_count)
        PUSH(arena, dataset->notes,
             string_format(arena, "only pictures%s are read, which leaves out %s%s",
                           folder->takes_loose ? "" : " in class folders", folder->first_other,
                           folder->other_count > 1 ? string_format(arena, " and %" PRId64 " more",
                                                                   folder->other_count - 1)
                                                   : ""));
    return dataset;
}
