#include "pt2/metadata.h"

#include "base/json.h"
#include "base/text.h"
#include "pt2/damaged.h"

#include <inttypes.h>
#include <math.h>

/* It changes only if an older taper would misread the file: keys that it lacks are passed over.
 * A file has the lowest version that can hold it. */
enum { VERSION_WITHOUT_CROP = 1, VERSION = 2 };

static void print_channels(Text *text, const char *key, int count, const double *values) {
    text_add(text, ", \"%s\": [", key);
    for (int i = 0; i < count; i++) {
        ensure(isfinite(values[i]));
        text_add(text, "%s", i ? ", " : "");
        text_add_real(text, values[i]);
    }
    text_add(text, "]");
}

const char *metadata_print(Arena *arena, const ModelMetadata *metadata) {
    if (!metadata->class_count && !metadata->channels)
        return NULL;
    Text text = text_start(arena);
    text_add(&text, "{\"version\": %d", metadata->crop ? VERSION : VERSION_WITHOUT_CROP);
    if (metadata->channels) {
        text_add(&text, ",\n\"pictures\": {\"width\": %" PRId64 ", \"height\": %" PRId64,
                 metadata->width, metadata->height);
        print_channels(&text, "mean", metadata->channels, metadata->mean);
        print_channels(&text, "std", metadata->channels, metadata->std);
        if (metadata->crop) {
            text_add(&text, ", \"crop\": ");
            text_add_real(&text, metadata->crop);
        }
        text_add(&text, "}");
    }
    for (int i = 0; i < metadata->class_count; i++) {
        text_add(&text, "%s", i ? ", " : ",\n\"classes\": [");
        text_add_quoted(&text, metadata->class_names[i]);
    }
    text_add(&text, "%s}\n", metadata->class_count ? "]" : "");
    return text.chars;
}

static void read_pictures(Json *pictures, ModelMetadata *metadata) {
    Json *mean = json_field(pictures, "mean"), *std = json_field(pictures, "std");
    metadata->width = json_integer(json_field(pictures, "width"));
    metadata->height = json_integer(json_field(pictures, "height"));
    metadata->channels = json_count(mean);
    if (metadata->width < 0 || metadata->height < 0)
        damaged("its pictures have a negative size");
    if ((metadata->channels != 1 && metadata->channels != 3) ||
        json_count(std) != metadata->channels)
        damaged("its mean and std must both have 1 value, or both 3");
    for (int i = 0; i < metadata->channels; i++) {
        metadata->mean[i] = json_real(json_item(mean, i));
        metadata->std[i] = json_real(json_item(std, i));
        if (!isfinite(metadata->mean[i]) || !isfinite(metadata->std[i]))
            damaged("its mean and std must be finite");
    }
    Json *crop = json_find(pictures, "crop");
    metadata->crop = crop ? json_real(crop) : 0;
    if (crop && !(metadata->crop >= LEAST_CROP && metadata->crop <= 1))
        damaged("its crop must be from %g to 1", LEAST_CROP);
}

static void read_classes(Arena *arena, Json *classes, ModelMetadata *metadata) {
    const char **names = NEW_ARRAY(arena, const char *, json_count(classes));
    for (int i = 0; i < json_count(classes); i++)
        names[i] = string_copy(arena, json_text(json_item(classes, i)));
    metadata->class_count = json_count(classes);
    metadata->class_names = names;
}

ModelMetadata metadata_parse(Arena *arena, Bytes text) {
    Blame blame;
    blame_push(&blame, "extra file", METADATA_FILE);
    Arena *scratch = arena_create(arena);
    Json *root = json_try_parse(scratch, text.data, text.size);
    if (!root)
        damaged("it is not JSON");
    ModelMetadata metadata = {0};
    if (json_integer(json_field(root, "version")) > VERSION)
        unsupported("its class names and preprocessing come from a later release of taper");
    if (json_find(root, "pictures"))
        read_pictures(json_find(root, "pictures"), &metadata);
    if (json_find(root, "classes"))
        read_classes(arena, json_find(root, "classes"), &metadata);
    arena_free(scratch);
    blame_pop(&blame);
    return metadata;
}
