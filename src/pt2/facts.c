#include "pt2/facts.h"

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

const char *facts_print(Arena *arena, const DataFacts *facts) {
    if (!facts->class_count && !facts->channels)
        return NULL;
    Text text = text_start(arena);
    text_add(&text, "{\"version\": %d", facts->crop ? VERSION : VERSION_WITHOUT_CROP);
    if (facts->channels) {
        text_add(&text, ",\n\"pictures\": {\"width\": %" PRId64 ", \"height\": %" PRId64,
                 facts->width, facts->height);
        print_channels(&text, "mean", facts->channels, facts->mean);
        print_channels(&text, "std", facts->channels, facts->std);
        if (facts->crop) {
            text_add(&text, ", \"crop\": ");
            text_add_real(&text, facts->crop);
        }
        text_add(&text, "}");
    }
    for (int i = 0; i < facts->class_count; i++) {
        text_add(&text, "%s", i ? ", " : ",\n\"classes\": [");
        text_add_quoted(&text, facts->class_names[i]);
    }
    text_add(&text, "%s}\n", facts->class_count ? "]" : "");
    return text.chars;
}

static void read_pictures(Json *pictures, DataFacts *facts) {
    Json *mean = json_field(pictures, "mean"), *std = json_field(pictures, "std");
    facts->width = json_integer(json_field(pictures, "width"));
    facts->height = json_integer(json_field(pictures, "height"));
    facts->channels = json_count(mean);
    if (facts->width < 0 || facts->height < 0)
        damaged("its pictures have a negative size");
    if ((facts->channels != 1 && facts->channels != 3) || json_count(std) != facts->channels)
        damaged("its mean and std must both have 1 value, or both 3");
    for (int i = 0; i < facts->channels; i++) {
        facts->mean[i] = json_real(json_item(mean, i));
        facts->std[i] = json_real(json_item(std, i));
        if (!isfinite(facts->mean[i]) || !isfinite(facts->std[i]))
            damaged("its mean and std must be finite");
    }
    Json *crop = json_find(pictures, "crop");
    facts->crop = crop ? json_real(crop) : 0;
    if (crop && !(facts->crop >= LEAST_CROP && facts->crop <= 1))
        damaged("its crop must be from %g to 1", LEAST_CROP);
}

static void read_classes(Arena *arena, Json *classes, DataFacts *facts) {
    const char **names = NEW_ARRAY(arena, const char *, json_count(classes));
    for (int i = 0; i < json_count(classes); i++)
        names[i] = string_copy(arena, json_text(json_item(classes, i)));
    facts->class_count = json_count(classes);
    facts->class_names = names;
}

DataFacts facts_parse(Arena *arena, Bytes text) {
    Blame blame;
    blame_push(&blame, "extra file", FACTS_FILE);
    Arena *scratch = arena_create(arena);
    Json *root = json_try_parse(scratch, text.data, text.size);
    if (!root)
        damaged("it is not JSON");
    DataFacts facts = {0};
    if (json_integer(json_field(root, "version")) > VERSION)
        unsupported("its class names and preprocessing come from a later release of taper");
    if (json_find(root, "pictures"))
        read_pictures(json_find(root, "pictures"), &facts);
    if (json_find(root, "classes"))
        read_classes(arena, json_find(root, "classes"), &facts);
    arena_free(scratch);
    blame_pop(&blame);
    return facts;
}
