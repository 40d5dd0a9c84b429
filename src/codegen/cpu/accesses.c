/* Loads and stores: whole vectors where the lanes adjoin, and lane by lane elsewhere. */
#include "codegen/cpu/backend.h"

#include "base/integer.h"
#include "codegen/cpu/lanes.h"

/* The part that holds still through a tile's reductions is a pointer, made outside them. */
Value address_of(Builder *b, const Buffer *buffer, Expr offset) {
    Variables lookups = VARIABLE(VARIABLE_LANE) - VARIABLE(VARIABLE_LOOKUP);
    Variables moving =
        (ALL_KERNEL_VARIABLES & ~b->kernel->axes) | lookups | VARIABLE(VARIABLE_LANE);
    Expr rest = expr_plus(expr_part(offset, moving), offset.constant);
    struct {
        const Buffer *buffer;
        Expr offset;
    } key = {buffer, expr_sub(offset, rest)};
    Value pointer = recall(b, &key, sizeof key);
    if (!pointer) {
        Scope *here = b->scope;
        b->scope = scope_defining(b, expr_variables(key.offset));
        Value start = ir_add(buffer_pointer(b, buffer), index_of(b, key.offset));
        pointer = declare(b, fresh_variable(b, start->type, "p"), start);
        remember(b, &key, sizeof key, pointer);
        b->scope = here;
    }
    return ir_add(pointer, index_of(b, rest));
}

typedef struct {
    Expr offset;
    Value lookups[MAX_RANK];
    bool vector, regular; /* a regular one's lanes lie `stride` apart */
    Expr stride;
} Site;

static Site locate(Builder *b, const Access *access, const Point *point) {
    Site site = {.offset = offset_at(access, point)};
    site.vector = expr_variables(site.offset) & VARIABLE(VARIABLE_LANE);
    site.regular = expr_stride(site.offset, VARIABLE_LANE, &site.stride);
    for (int i = 0; i < access->lookup_count; i++) {
        site.lookups[i] = value_of(b, access->lookups[i], point);
        site.vector |= site.lookups[i]->type.vector;
        site.regular &= !site.lookups[i]->type.vector;
    }
    return site;
}

static Value address_in_lane(Builder *b, const Access *access, const Site *site, Expr offset) {
    for (int i = 0; i < access->lookup_count; i++)
        assign(b, index_variable(b, VARIABLE_LOOKUP + i), in_lane(b, site->lookups[i]));
    return address_of(b, access->buffer, offset);
}

static Value first_address(Builder *b, const Access *access, const Site *site) {
    return address_in_lane(b, access, site,
                           expr_sub(site->offset, expr_mul(site->stride, lane_variable(b))));
}

typedef struct {
    const Buffer *buffer;
    Expr offset, active;
} LoadKey;

static Value read_element(Builder *b, DType dtype, Value address) {
    return CALL_FOR(b, register_type(dtype, false), "read", dtype, address);
}

static Value load_adjoining(Builder *b, DType dtype, Value address, Expr count) {
    ValueType type = register_type(dtype, true);
    return define(b, expr_is(count, b->device->lanes)
                         ? CALL_FOR(b, type, "load", dtype, address)
                         : CALL_FOR(b, type, "load_part", dtype, address, index_of(b, count)));
}

/* Loads a whole vector if that is known to stay inside the buffer, and else only what is picked. */
static Value load_shuffled(Builder *b, const Buffer *buffer, Expr start, int64_t *picks) {
    int lanes = b->device->lanes;
    int64_t low = 0, high = lanes - 1;
    if (!expr_proves_le(fixed(0), start) ||
        !expr_proves_le(expr_plus(start, lanes), buffer->count)) {
        low = high = picks[0];
        for (int lane = 0; lane < lanes; lane++) {
            low = min_int(low, picks[lane]);
            high = max_int(high, picks[lane]);
        }
    }
    LoadKey key = {buffer, expr_add(expr_plus(start, low), lane_variable(b)),
                   fixed(high - low + 1)};
    Value source = recall(b, &key, sizeof key);
    Value address = address_of(b, buffer, expr_plus(start, low));
    if (!source)
        source = remember(b, &key, sizeof key, load_adjoining(b, F32, address, key.active));
    Value operands[MAX_LANES + 3] = {source, source};
    for (int lane = 0; lane < lanes; lane++)
        operands[2 + lane] = number(b, picks[lane] - low);
    return define(b, call_with(b, source->type, "SHUFFLE", ANY_DTYPE, operands));
}

static Value load_from(Builder *b, const Formula *load, const Site *site, const Point *point) {
    const Access *access = &load->access;
    DType dtype = load->dtype;
    Expr count = load->padded ? fixed(b->device->lanes) : point->active;
    if (!site->vector)
        return define(b, read_element(b, dtype, first_address(b, access, site)));
    if (site->regular && expr_is(site->stride, 1))
        return load_adjoining(b, dtype, first_address(b, access, site), count);
    Expr start;
    int64_t picks[MAX_LANES];
    if (dtype == F32 && expr_is_fixed(point->active) && !access->lookup_count &&
        lanes_are_shuffled(site->offset, b->device->lanes, &start, picks)) {
        for (int64_t lane = point->active.constant; lane < b->device->lanes; lane++)
            picks[lane] = picks[0];
        return load_shuffled(b, access->buffer, start, picks);
    }
    if (site->regular && expr_is(count, b->device->lanes))
        return define(b, CALL_FOR(b, register_type(dtype, true), "load_strided", dtype,
                                  first_address(b, access, site), index_of(b, site->stride)));
    Value lanes = start_vector(b, dtype, point);
    return finish_vector(b, dtype, lanes,
                         read_element(b, dtype, address_in_lane(b, access, site, site->offset)));
}

/* Loads are known by their address, so neighbouring windows share theirs. */
Value load_value(Builder *b, const Formula *load, const Point *point) {
    Site site = locate(b, &load->access, point);
    if (load->access.lookup_count)
        return load_from(b, load, &site, point);
    LoadKey key = {load->access.buffer, site.offset, site.vector ? point->active : fixed(0)};
    Value known = recall(b, &key, sizeof key);
    return known ? known : remember(b, &key, sizeof key, load_from(b, load, &site, point));
}

void load_square(Builder *b, const Formula *load, const Point *rows) {
    int lanes = b->device->lanes;
    if (load->dtype != F32 || load->access.lookup_count || !expr_is(rows[0].active, lanes))
        return;
    Site first = locate(b, &load->access, &rows[0]);
    LoadKey key = {load->access.buffer, first.offset, rows[0].active};
    bool square =
        first.vector && first.regular && !expr_is(first.stride, 1) && !recall(b, &key, sizeof key);
    for (int i = 1; square && i < lanes; i++)
        square = expr_same(locate(b, &load->access, &rows[i]).offset, expr_plus(first.offset, i));
    if (!square)
        return;
    Value address = first_address(b, &load->access, &first);
    Value vectors = fresh_variable(b, array_of(register_type(F32, true), lanes), "t");
    declare(b, vectors, NULL);
    PERFORM(b, "load_transposed", ANY_DTYPE, vectors, address, index_of(b, first.stride));
    for (int i = 0; i < lanes; i++) {
        key.offset = expr_plus(first.offset, i);
        remember(b, &key, sizeof key, ir_element_at(vectors, i));
    }
}

/* A processor gathers only a few part-filled lines at once, and sends the others off in pieces. */
static bool fills_lines(const Builder *b) {
    enum { GATHERED_LINES = 2 };
    const Schedule *schedule = b->cpu->schedule;
    return schedule->vectors * b->device->lanes * sizeof(float) % CACHE_LINE_BYTES == 0 ||
           schedule->rows * b->kernel->stores.count <= GATHERED_LINES;
}

/* A tensor that no cache could keep is written around them, which saves reading its lines first. */
static bool streams(Builder *b, const Access *access, const Site *site) {
    const Buffer *buffer = access->buffer;
    Expr lanes = fixed(b->device->lanes), first = expr_sub(site->offset, lane_variable(b));
    bool streams = buffer->kind == BUFFER_WORKING && buffer->dtype == F32 && !access->reread &&
                   fills_lines(b) &&
                   expr_hint(buffer->count) > b->cpu->schedule->streamed_bytes / 4 &&
                   b->kernel->kind == KERNEL_MAP && !b->kernel->sites.count &&
                   expr_is(expr_mod(first, lanes), 0) && expr_is(expr_mod(buffer->count, lanes), 0);
    b->cpu->streams |= streams;
    return streams;
}

void store_value(Builder *b, const Access *access, Value value, const Point *point) {
    Site site = locate(b, access, point);
    DType dtype = access->buffer->dtype;
    if (!site.vector) { /* any other lanes are past the end */
        PERFORM(b, "write", dtype, first_address(b, access, &site),
                value->type.vector ? ir_element_at(value, 0) : value);
    } else if (site.regular && expr_is(site.stride, 1)) {
        Value vector = as_vector(b, dtype, value), address = first_address(b, access, &site);
        if (expr_is(point->active, b->device->lanes))
            PERFORM(b, streams(b, access, &site) ? "stream" : "store", dtype, address, vector);
        else
            PERFORM(b, "store_part", dtype, address, vector, index_of(b, point->active));
    } else {
        open_lanes(b, point);
        PERFORM(b, "write", dtype, address_in_lane(b, access, &site, site.offset),
                in_lane(b, value));
        close_scopes(b, 1);
    }
}

void prefetch_access(Builder *b, const Access *access, const Point *point) {
    if (access->lookup_count)
        return;
    Site site = locate(b, access, point);
    if (site.regular && expr_is(site.stride, 1))
        PERFORM(b, "prefetch", ANY_DTYPE, first_address(b, access, &site));
}

void claim_access(Builder *b, const Access *access, const Point *point) {
    if (access->lookup_count || access->buffer->kind == BUFFER_LOCAL)
        return;
    Site site = locate(b, access, point);
    if (site.regular && expr_is(site.stride, 1) && !streams(b, access, &site))
        PERFORM(b, "claim", ANY_DTYPE, first_address(b, access, &site));
}
