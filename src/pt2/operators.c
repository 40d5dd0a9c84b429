/* Finds an operator's row, and keeps count of those that have none. */
#include "pt2/importer.h"
#include "pt2/ops/families.h"

#include <stdio.h>
#include <string.h>

enum { OPERATOR_NAME_BYTES = 200 };

static const Operator *const families[] = {
#define X(family) family##_operators,
    FAMILIES(X)
#undef X
};

void operators_index(Importer *importer) {
    importer->operators = map_start(importer->scratch);
    for (int i = 0; i < COUNT_OF(families); i++)
        for (const Operator *row = families[i]; row->names; row++)
            for (const char *name = row->names; *name; name += strspn(name, " ")) {
                size_t length = strcspn(name, " ");
                void **slot = map_slot(&importer->operators, name, length);
                if (*slot)
                    fail_with(ERROR_INTERNAL, "two rows name the operator %.*s", (int)length, name);
                *slot = (void *)row;
                name += length;
            }
}

static const Operator *find_row(Importer *importer, const char *prefix, const char *base,
                                int base_length, const char *overload) {
    char key[2 * OPERATOR_NAME_BYTES];
    int length = snprintf(key, sizeof key, "%s%.*s%s", prefix, base_length, base, overload);
    const Operator *row = map_get(&importer->operators, key);
    return row ? row : map_find(&importer->operators, key, (size_t)length - strlen(overload));
}

const Operator *operators_find(Importer *importer, const char *name, bool *in_place) {
    *in_place = false;
    if (strlen(name) > OPERATOR_NAME_BYTES || !strchr(name, '.'))
        return NULL;
    if (!string_starts_with(name, "aten."))
        return map_get(&importer->operators, name);
    const char *base = name + strlen("aten.");
    int length = (int)strcspn(base, ".");
    const char *overload = base + length;
    const Operator *row = find_row(importer, "", base, length, overload);
    if (row || length < 2 || base[length - 1] != '_')
        return row;
    *in_place = true;
    if (string_starts_with(base, "__i")) /* __iand__ */
        return find_row(importer, "__", base + 3, length - 3, overload);
    return find_row(importer, "", base, length - 1, overload);
}

void importer_add_missing(Importer *importer, const char *name, const char *reason) {
    Model *model = importer->model;
    const int *place = map_get(&importer->missing, name);
    if (place) {
        model->missing.items[*place].uses++;
        return;
    }
    map_put(&importer->missing, name,
            arena_copy(importer->scratch, &model->missing.count, 1, sizeof(int)));
    PUSH(importer->arena, model->missing,
         (Missing){.name = string_copy(importer->arena, name),
                   .first_layer = importer->graph->layer,
                   .reason = reason ? string_copy(importer->arena, reason) : NULL,
                   .uses = 1});
}
