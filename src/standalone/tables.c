/* Prints a build as C: its kernels, and static tables that hold its routine and signature. */
#include "standalone/writer.h"

#include "base/integer.h"

#include <ctype.h>
#include <inttypes.h>
#include <string.h>

/* As in the cache: large enough to repay a compiler's start, and small enough to share out. */
enum { FILE_KERNEL_BYTES = 128 << 10 };

/* Whatever a table points to is defined first, once. */
typedef struct {
    Arena *arena;
    Text text;
    Map names; /* of those definitions, by the address of what they stand for */
} Tables;

const char *c_string(Arena *arena, const char *text) {
    Text literal = text_start(arena);
    for (const char *at = string_printable(arena, text); *at; at++) {
        bool plain = *at >= ' ' && *at <= '~' && !strchr("\"\\?", *at); /* "??/" is a trigraph */
        text_add(&literal, plain ? "%c" : "\\%03o", (unsigned char)*at);
    }
    return string_format(arena, "\"%s\"", literal.chars);
}

static const char *c_integer(Arena *arena, int64_t value) {
    return value == INT64_MIN ? "INT64_MIN" : string_format(arena, "%" PRId64, value);
}

static const char *known_name(const Tables *tables, const void *object) {
    return object ? map_find(&tables->names, &object, sizeof object) : "NULL";
}

/* Returns its address. */
static const char *define_object(Tables *tables, const void *object, const char *type,
                                 const char *members) {
    const char *kind = strrchr(type, ' ') ? strrchr(type, ' ') + 1 : type;
    char *address =
        string_format(tables->arena, "&%c%s%zu", tolower(kind[0]), kind + 1, tables->names.count);
    text_add(&tables->text, "static %s %s = {%s};\n", type, address + 1, members);
    return *map_slot(&tables->names, &object, sizeof object) = address;
}

static const char *expr_value(Tables *tables, Expr e);

static const char *atom_address(Tables *tables, const Atom *atom) {
    if (known_name(tables, atom))
        return known_name(tables, atom);
    const char *a = expr_value(tables, atom->a), *b = expr_value(tables, atom->b);
    return define_object(
        tables, atom, "const Atom",
        string_format(
            tables->arena, ".kind = %d, .id = %d, .is_count = %d, .a = %s, .b = %s, .hint = %s",
            atom->kind, atom->id, atom->is_count, a, b, c_integer(tables->arena, atom->hint)));
}

static const char *terms_address(Tables *tables, Expr e) {
    Arena *arena = tables->arena;
    if (known_name(tables, e.terms))
        return known_name(tables, e.terms);
    Text members = text_start(arena);
    text_add(&members, ".hint = %s, .count = %d, .has_count = %d, .term = {",
             c_integer(arena, expr_hint((Expr){0, e.terms})), expr_term_count(e),
             expr_has_count(e));
    for (int i = 0; i < expr_term_count(e); i++) {
        const Term *term = expr_term(e, i);
        text_add(&members, "{%s, %" PRId64 ", {", c_integer(arena, term->coefficient),
                 term->degree);
        for (int j = 0; j < term->degree; j++)
            text_add(&members, "%s%s", j ? ", " : "", atom_address(tables, term->factors[j]));
        text_add(&members, "}}, ");
    }
    text_add(&members, "}");
    return define_object(tables, e.terms, "const Terms", members.chars);
}

static const char *expr_value(Tables *tables, Expr e) {
    return string_format(tables->arena, "{%s, %s}", c_integer(tables->arena, e.constant),
                         terms_address(tables, e));
}

/* A LIST. Each item ends with a comma. */
static const char *list_value(Arena *arena, const char *type, Text items, int count) {
    return count ? string_format(arena, "{(%s[]){%s}, %d}", type, items.chars, count) : "{NULL}";
}

static const char *buffer_address(Tables *tables, const Buffer *buffer) {
    if (known_name(tables, buffer))
        return known_name(tables, buffer);
    const char *members = string_format(
        tables->arena,
        ".id = %d, .kind = %d, .dtype = %d, .count = %s, .port = %d, .first = %d, .last = %d, "
        ".kept = %d",
        buffer->id, buffer->kind, buffer->dtype, expr_value(tables, buffer->count), buffer->port,
        buffer->first, buffer->last, buffer->kept);
    return define_object(tables, buffer, "Buffer", members);
}

static const char *buffers_value(Tables *tables, const Buffers *buffers) {
    Text items = text_start(tables->arena);
    for (int i = 0; i < buffers->count; i++)
        text_add(&items, "%s,%s", buffer_address(tables, buffers->items[i]),
                 i % 8 == 7 ? "\n        " : " ");
    return list_value(tables->arena, "const Buffer *", items, buffers->count);
}

static const char *region_address(Tables *tables, const Region *region) {
    if (known_name(tables, region))
        return known_name(tables, region);
    const char *parent = region_address(tables, region->parent);
    const char *flag = buffer_address(tables, region->flag);
    const char *members = string_format(
        tables->arena,
        ".kind = %d, .parent = %s, .expected = %d, .flag = %s, .count = %s, .parallel = %d, "
        ".splits_rest = %d",
        region->kind, parent, region->expected, flag, expr_value(tables, region->count),
        region->parallel, region->splits_rest);
    if (region->kind == REGION_WHILE)
        members = string_format(tables->arena, "%s, .first = %d, .end = %d, .layer = %s", members,
                                region->first, region->end, c_string(tables->arena, region->layer));
    return define_object(tables, region, "Region", members);
}

static const char *c_string_or_null(Arena *arena, const char *string) {
    return string ? c_string(arena, string) : "NULL";
}

static const char *calls_value(Tables *tables, const KernelCalls *calls) {
    Arena *arena = tables->arena;
    Text items = text_start(arena);
    FOR_EACH (call, *calls) {
        Text extents = text_start(arena), sites = text_start(arena);
        FOR_EACH (extent, call->extents)
            text_add(&extents, "%s, ", expr_value(tables, *extent));
        FOR_EACH (site, call->sites)
            text_add(&sites, "{%s, %s}, ", c_string(arena, site->layer),
                     c_string_or_null(arena, site->assertion));
        /* One at a time, since they number the definitions in the order of their calls. */
        text_add(&items, "\n    {%d, %s, ", call->kernel, expr_value(tables, call->tasks));
        text_add(&items, "%s, %s, ", expr_value(tables, call->task_cycles),
                 list_value(arena, "Expr", extents, call->extents.count));
        text_add(&items, "%s, ", region_address(tables, call->region));
        text_add(&items, "%s, %s, %d, %d},", buffers_value(tables, &call->buffers),
                 list_value(arena, "FaultSite", sites, call->sites.count), call->first_symbol,
                 call->settles);
    }
    return list_value(arena, "KernelCall", items, calls->count);
}

static const char *ports_value(Tables *tables, const Port *ports, int count) {
    Arena *arena = tables->arena;
    Text items = text_start(arena);
    for (const Port *port = ports; port < ports + count; port++) {
        const Type *type = &port->node->type;
        text_add(&items, "\n    {%s, &(Node){.type = {.dtype = %d, .shape = {.rank = %d, .dim = {",
                 c_string(arena, port->name), type->dtype, type->shape.rank);
        for (int axis = 0; axis < max_int(type->shape.rank, 1); axis++)
            text_add(&items, "%s, ", expr_value(tables, type->shape.dim[axis]));
        text_add(&items, "}}}}},");
    }
    return list_value(arena, "Port", items, count);
}

static const char *signature_address(Tables *tables, const Graph *graph) {
    Arena *arena = tables->arena;
    Text symbols = text_start(arena), guards = text_start(arena), members = text_start(arena);
    FOR_EACH (symbol, graph->symbols)
        text_add(&symbols, "{%s, %" PRId64 ", %" PRId64 ", %d, %s}, ",
                 c_integer(arena, symbol->low), symbol->high, symbol->hint, symbol->is_count,
                 expr_value(tables, symbol->bound));
    FOR_EACH (guard, graph->guards) {
        text_add(&guards, "\n    {%s, %d, %s, %s, ", expr_value(tables, guard->value), guard->exact,
                 c_string(arena, guard->layer), c_string_or_null(arena, guard->reason));
        text_add(&guards, "%s},", expr_value(tables, guard->waiver));
    }
    text_add(&members, "\n  .has_counts = %d,", graph->has_counts);
    text_add(&members, "\n  .inputs = %s,",
             ports_value(tables, graph->inputs.items, graph->inputs.count));
    text_add(&members, "\n  .outputs = %s,\n  .symbols = %s,\n  .guards = %s",
             ports_value(tables, graph->outputs.items, graph->outputs.count),
             list_value(arena, "Symbol", symbols, graph->symbols.count),
             list_value(arena, "Guard", guards, graph->guards.count));
    return define_object(tables, graph, "const Graph", members.chars);
}

static const char *loans_value(Tables *tables, const Loans *loans) {
    Text items = text_start(tables->arena);
    FOR_EACH (loan, *loans)
        text_add(&items, "\n    {%s, %d, %d},", buffer_address(tables, loan->buffer), loan->lender,
                 loan->id);
    return list_value(tables->arena, "Loan", items, loans->count);
}

static const char *routine_address(Tables *tables, const Routine *routine, int method) {
    const struct {
        const char *name;
        const Buffers *buffers;
    } lists[] = {{"kept", &routine->kept},           {"mapped", &routine->mapped},
                 {"transient", &routine->transient}, {"state", &routine->state},
                 {"working", &routine->working},     {"ports", &routine->ports}};
    ensure(!routine->live.count);
    Text members = text_start(tables->arena);
    text_add(&members, "\n  .functions = functions_%d,\n  .prepare = %s,", method,
             calls_value(tables, &routine->prepare));
    text_add(&members, "\n  .signature = %s,", known_name(tables, routine->signature));
    text_add(&members, "\n  .run = %s,", calls_value(tables, &routine->run));
    for (int i = 0; i < COUNT_OF(lists); i++)
        text_add(&members, "\n  .%s = %s,", lists[i].name, buffers_value(tables, lists[i].buffers));
    text_add(&members, "\n  .loans = %s,", loans_value(tables, &routine->loans));
    text_add(&members, "\n  .buffer_count = %d, .symbol_count = %d, .most_arguments = %d",
             routine->buffer_count, routine->symbol_count, routine->most_arguments);
    return define_object(tables, routine, "const Routine", members.chars);
}

static void print_weights(const Part *part, int method, Text *text) {
    const Lowered *lowered = part->build->plan->lowered;
    text_add(text, "static const StoredWeight weights_%d[%d] = {\n", method,
             lowered->buffers.count + 1);
    FOR_EACH (buffer, lowered->buffers) {
        const StoredWeight *stored = &part->stored[(*buffer)->id];
        if (stored->as != STORED_NOWHERE)
            text_add(text, "  [%d] = {%d, %" PRId64 "},\n", (*buffer)->id, stored->as,
                     stored->offset);
    }
    text_add(text, "  [%d] = {STORED_NOWHERE}};\n", lowered->buffers.count);
}

static void write_kernels(Writer *writer, const Build *build, Words sources, int variant) {
    Arena *arena = writer->arena;
    const Device *device = build->options.device;
    writer_add(writer, string_format(arena, "src/%s/prelude.h", device->target), build->prelude);
    int64_t total = 0, done = 0;
    FOR_EACH (source, sources)
        total += (int64_t)strlen(*source);
    int64_t files = ceil_div(total, FILE_KERNEL_BYTES);
    for (int next = 0, file = 0; next < sources.count; file++) {
        Text text = text_start(arena);
        text_add(&text, "#include \"prelude.h\"\n");
        do {
            const char *source = sources.items[next];
            text_add(&text, "\n#define KERNEL kernel_%d_%d\n%s#undef KERNEL\n", variant, next++,
                     source);
            done += (int64_t)strlen(source);
        } while (next < sources.count && done * files < total * (file + 1));
        writer_add_source(writer, string_format(arena, "%s/kernels%d", device->target, file),
                          device, text.chars);
    }
}

static const char opening[] = "/* Generated by taper. */\n";

/* Adds the kernels that the method calls to `sources`, but for those that an earlier one has. */
static void print_functions(Text *text, const Build *build, const Routine *routine, int variant,
                            int method, Words *sources, Map *names) {
    Arena *arena = text->arena;
    Text functions = text_start(arena);
    bool *is_called = NEW_ARRAY(arena, bool, build->sources.count);
    FOR_EACH (call, routine->prepare)
        is_called[call->kernel] = true;
    FOR_EACH (call, routine->run)
        is_called[call->kernel] = true;
    FOR_EACH (source, build->sources) {
        if (!is_called[source - build->sources.items]) {
            text_add(&functions, "  NULL,\n");
            continue;
        }
        void **name = map_slot(names, *source, strlen(*source));
        if (!*name) {
            *name = string_format(arena, "kernel_%d_%d", variant, sources->count);
            text_add(text, "KernelFunction %s;\n", (char *)*name);
            PUSH(arena, *sources, *source);
        }
        text_add(&functions, "  %s,\n", (char *)*name);
    }
    text_add(text, "static KernelFunction *const functions_%d[] = {\n%s  NULL};\n", method,
             functions.chars);
}

void write_variant(Writer *writer, int index) {
    Arena *arena = writer->arena;
    const Builds *builds = &writer->result.variants.items[index];
    const Device *device = variant_device(builds);
    Tables tables = {arena, text_start(arena), map_start(arena)};
    Text *text = &tables.text, methods = text_start(arena);
    Words sources = {0};
    Map kernel_names = map_start(arena);
    text_add(text, "%s#include \"graph/expr_internal.h\"\n", opening);
    text_add(text, "#include \"standalone/shipped/bundle.h\"\n\n");
    for (int method = 0; method < builds->count; method++) {
        const Build *build = builds->items[method];
        const Part *part = writer_part(writer, index, method);
        const Routine *shipped = routine_to_ship(arena, part);
        print_functions(text, build, shipped, index, method, &sources, &kernel_names);
        print_weights(part, method, text);
        const char *signature = signature_address(&tables, build->graph);
        const char *routine = routine_address(&tables, shipped, method);
        text_add(&methods, "{%s, %s, weights_%d}, ", signature, routine, method);
    }
    text_add(text, "const Variant variant_%d = {%s, %s, {%d, %#llx, %#llx}, %s};\n", index,
             c_string(arena, device->target), c_string(arena, device->about),
             device->needs.x86_level, (unsigned long long)device->needs.x86_features,
             (unsigned long long)device->needs.arm_features,
             list_value(arena, "BundledMethod", methods, builds->count));
    write_kernels(writer, builds->items[0], sources, index);
    writer_add_source(writer, string_format(arena, "%s/tables", device->target), NULL, text->chars);
}

/* The assembler takes the file as it is, where a compiler would need minutes for an array. */
static void print_embedding(const Writer *writer, Text *text) {
    text_add(text,
             "__asm__(\".pushsection .rodata.weights, \\\"a\\\"\\n.balign %d\\n\"\n"
             "        \"embedded_weights: .incbin \\\"%s\\\"\\n.popsection\");\n"
             "extern const char embedded_weights[] __attribute__((visibility(\"hidden\")));\n\n",
             BLOCK_ALIGNMENT, writer->weights_path);
}

void write_bundle(Writer *writer) {
    Arena *arena = writer->arena;
    const StandaloneOptions *options = writer->options;
    bool embeds = writer->result.embeds;
    Text text = text_start(arena), variants = text_start(arena);
    text_add(&text, "%s#include \"%s.h\"\n#include \"standalone/shipped/bundle.h\"\n\n", opening,
             options->name);
    if (embeds)
        print_embedding(writer, &text);
    for (int i = 0; i < writer->result.variants.count; i++) {
        text_add(&text, "extern const Variant variant_%d;\n", i);
        text_add(&variants, "&variant_%d, ", i);
    }
    text_add(&text, "const Bundle bundle = {%s, %d, %s, \"%s.weights\", \"%s\", %" PRId64 "};\n",
             list_value(arena, "const Variant *", variants, writer->result.variants.count),
             options->fixes_threads ? options->compile.threads : 0,
             embeds ? "embedded_weights" : "NULL", options->name, writer->stamp,
             writer->result.weight_bytes);
    print_ports(writer, &text);
    writer_add_source(writer, "tables", NULL, text.chars);
}
