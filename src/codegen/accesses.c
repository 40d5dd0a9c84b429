/* Loads and stores: whole vectors where the lanes adjoin, and lane by lane elsewhere. */
#include "codegen/coder.h"

#include "base/integer.h"
#include "codegen/lanes.h"

static int argument_of(const Kernel *kernel, const Buffer *buffer) {
    int argument = 0;
    while (kernel->buffers.items[argument] != buffer)
        argument++;
    return argument;
}

/* The part that holds still through a tile's reductions is a pointer, made outside them. */
const char *address_of(Coder *coder, const Buffer *buffer, Expr offset) {
    Variables lookups = VARIABLE(VARIABLE_FREE) - VARIABLE(VARIABLE_LOOKUP);
    Variables moving =
        (ALL_KERNEL_VARIABLES & ~coder->kernel->axes) | lookups | VARIABLE(VARIABLE_LANE);
    Expr rest = expr_plus(expr_part(offset, moving), offset.constant);
    struct {
        const Buffer *buffer;
        Expr offset;
    } key = {buffer, expr_sub(offset, rest)};
    const Value *known = recall(coder, &key, sizeof key);
    Value pointer = known ? *known : (Value){fresh_name(coder, 'p'), false};
    if (!known) {
        Scope *here = coder->scope;
        coder->scope = scope_defining(coder, expr_variables(key.offset));
        emit(coder, "%s *%s = b%d + (%s);", memory_type(buffer->dtype), pointer.name,
             argument_of(coder->kernel, buffer), spell(coder, key.offset));
        remember(coder, &key, sizeof key, pointer);
        coder->scope = here;
    }
    return expr_is(rest, 0)
               ? pointer.name
               : string_format(coder->arena, "%s + (%s)", pointer.name, spell(coder, rest));
}

typedef struct {
    Expr offset;
    Value lookups[MAX_RANK];
    bool vector, regular; /* a regular one's lanes lie `stride` apart */
    Expr stride;
} Site;

static Site locate(Coder *coder, const Access *access, const Point *point) {
    Site site = {.offset = expr_rejoin(at_point(access->offset, point))};
    site.vector = expr_variables(site.offset) & VARIABLE(VARIABLE_LANE);
    site.regular = expr_stride(site.offset, VARIABLE_LANE, &site.stride);
    for (int i = 0; i < access->lookup_count; i++) {
        site.lookups[i] = value_of(coder, access->lookups[i], point);
        site.vector |= site.lookups[i].vector;
        site.regular &= !site.lookups[i].vector;
    }
    return site;
}

static const char *address_in_lane(Coder *coder, const Access *access, const Site *site,
                                   Expr offset) {
    for (int i = 0; i < access->lookup_count; i++)
        emit(coder, "i%d = %s;", VARIABLE_LOOKUP + i, in_lane(coder, site->lookups[i]));
    return address_of(coder, access->buffer, offset);
}

static const char *first_address(Coder *coder, const Access *access, const Site *site) {
    return address_in_lane(coder, access, site,
                           expr_sub(site->offset, expr_mul(site->stride, lane_variable(coder))));
}

typedef struct {
    const Buffer *buffer;
    Expr offset, active;
} LoadKey;

/* Loads a whole vector if that is known to stay inside the buffer, and else only what is picked. */
static Value load_shuffled(Coder *coder, const Buffer *buffer, Expr start, int64_t *picks) {
    int lanes = coder->device->lanes;
    int64_t low = 0, high = lanes - 1;
    if (!expr_proves_le(fixed(0), start) ||
        !expr_proves_le(expr_plus(start, lanes), buffer->count)) {
        low = high = picks[0];
        for (int lane = 0; lane < lanes; lane++) {
            low = min_int(low, picks[lane]);
            high = max_int(high, picks[lane]);
        }
    }
    LoadKey key = {buffer, expr_add(expr_plus(start, low), lane_variable(coder)),
                   fixed(high - low + 1)};
    const Value *known = recall(coder, &key, sizeof key);
    const char *address = address_of(coder, buffer, expr_plus(start, low));
    Value source = known                     ? *known
                   : high - low + 1 == lanes ? define(coder, F32, true, "load_f32(%s)", address)
                                             : define(coder, F32, true, "load_part_f32(%s, %d)",
                                                      address, (int)(high - low + 1));
    remember(coder, &key, sizeof key, source);
    Text pattern = text_start(coder->arena);
    for (int lane = 0; lane < lanes; lane++)
        text_add(&pattern, ", %d", (int)(picks[lane] - low));
    return define(coder, F32, true, "SHUFFLE(%s, %s%s)", source.name, source.name, pattern.chars);
}

static Value load_from(Coder *coder, const Formula *load, const Site *site, const Point *point) {
    const Access *access = &load->access;
    DType dtype = load->dtype;
    const char *type = dtype_info[dtype].short_name;
    bool whole = load->padded || expr_is(point->active, coder->device->lanes);
    bool adjoining = site->regular && expr_is(site->stride, 1);
    if (!site->vector)
        return define(coder, dtype, false, "read_%s(%s)", type, first_address(coder, access, site));
    if (adjoining && whole)
        return define(coder, dtype, true, "load_%s(%s)", type, first_address(coder, access, site));
    Expr start;
    int64_t picks[MAX_LANES];
    if (dtype == F32 && !adjoining && expr_is_fixed(point->active) && !access->lookup_count &&
        lanes_are_shuffled(site->offset, coder->device->lanes, &start, picks)) {
        for (int64_t lane = point->active.constant; lane < coder->device->lanes; lane++)
            picks[lane] = picks[0];
        return load_shuffled(coder, access->buffer, start, picks);
    }
    if (adjoining || (site->regular && whole)) {
        const char *address = first_address(coder, access, site);
        return define(coder, dtype, true, "load_%s_%s(%s, %s)", adjoining ? "part" : "strided",
                      type, address, spell(coder, adjoining ? point->active : site->stride));
    }
    const char *lanes = lanes_open(coder, dtype, point);
    const char *address = address_in_lane(coder, access, site, site->offset);
    return lanes_close(coder, dtype, lanes,
                       string_format(coder->arena, "read_%s(%s)", type, address));
}

/* Loads are known by their address, so neighbouring windows share theirs. */
Value load_value(Coder *coder, const Formula *load, const Point *point) {
    Site site = locate(coder, &load->access, point);
    if (load->access.lookup_count)
        return load_from(coder, load, &site, point);
    LoadKey key = {load->access.buffer, site.offset, site.vector ? point->active : fixed(0)};
    const Value *known = recall(coder, &key, sizeof key);
    return known ? *known : remember(coder, &key, sizeof key, load_from(coder, load, &site, point));
}

void load_square(Coder *coder, const Formula *load, const Point *rows) {
    int lanes = coder->device->lanes;
    if (load->dtype != F32 || load->access.lookup_count || !expr_is(rows[0].active, lanes))
        return;
    Site first = locate(coder, &load->access, &rows[0]);
    LoadKey key = {load->access.buffer, first.offset, rows[0].active};
    bool square = first.vector && first.regular && !expr_is(first.stride, 1) &&
                  !recall(coder, &key, sizeof key);
    for (int i = 1; square && i < lanes; i++)
        square =
            expr_same(locate(coder, &load->access, &rows[i]).offset, expr_plus(first.offset, i));
    if (!square)
        return;
    const char *name = fresh_name(coder, 't'),
               *address = first_address(coder, &load->access, &first);
    emit(coder, "vf32 %s[LANES];", name);
    emit(coder, "load_transposed(%s, %s, %s);", name, address, spell(coder, first.stride));
    for (int i = 0; i < lanes; i++) {
        key.offset = expr_plus(first.offset, i);
        remember(coder, &key, sizeof key,
                 (Value){string_format(coder->arena, "%s[%d]", name, i), true});
    }
}

/* A processor gathers only a few part-filled lines at once, and sends the others off in pieces. */
static bool fills_lines(const Coder *coder) {
    enum { GATHERED_LINES = 2 };
    const Schedule *schedule = coder->schedule;
    return schedule->vectors * coder->device->lanes * sizeof(float) % CACHE_LINE_BYTES == 0 ||
           schedule->rows * coder->kernel->stores.count <= GATHERED_LINES;
}

/* A tensor that no cache could keep is written around them, which saves reading its lines first. */
static bool streams(Coder *coder, const Access *access, const Site *site) {
    const Buffer *buffer = access->buffer;
    Expr lanes = fixed(coder->device->lanes), first = expr_sub(site->offset, lane_variable(coder));
    bool streams = buffer->kind == BUFFER_WORKING && buffer->dtype == F32 && !access->reread &&
                   fills_lines(coder) &&
                   expr_hint(buffer->count) > coder->schedule->streamed_bytes / 4 &&
                   coder->kernel->kind == KERNEL_MAP && !coder->kernel->sites.count &&
                   expr_is(expr_mod(first, lanes), 0) && expr_is(expr_mod(buffer->count, lanes), 0);
    coder->streams |= streams;
    return streams;
}

void store_value(Coder *coder, const Access *access, Value value, const Point *point) {
    Site site = locate(coder, access, point);
    DType dtype = access->buffer->dtype;
    const char *type = dtype_info[dtype].short_name;
    if (!site.vector) { /* any other lanes are past the end */
        emit(coder, "write_%s(%s, %s%s);", type, first_address(coder, access, &site), value.name,
             value.vector ? "[0]" : "");
    } else if (site.regular && expr_is(site.stride, 1)) {
        const char *vector = as_vector(coder, dtype, value).name;
        const char *address = first_address(coder, access, &site);
        if (expr_is(point->active, coder->device->lanes))
            emit(coder, "%s_%s(%s, %s);", streams(coder, access, &site) ? "stream" : "store", type,
                 address, vector);
        else
            emit(coder, "store_part_%s(%s, %s, %s);", type, address, vector,
                 spell(coder, point->active));
    } else {
        scope_open(coder, 0, "for (i64 i%d = 0; i%d < %s; i%d++) {", VARIABLE_LANE, VARIABLE_LANE,
                   spell(coder, point->active), VARIABLE_LANE);
        const char *address = address_in_lane(coder, access, &site, site.offset);
        emit(coder, "write_%s(%s, %s);", type, address, in_lane(coder, value));
        scope_close(coder);
    }
}

void prefetch_access(Coder *coder, const Access *access, const Point *point) {
    if (access->lookup_count)
        return;
    Site site = locate(coder, access, point);
    if (site.regular && expr_is(site.stride, 1))
        emit(coder, "prefetch(%s);", first_address(coder, access, &site));
}

void claim_access(Coder *coder, const Access *access, const Point *point) {
    if (access->lookup_count || access->buffer->kind == BUFFER_LOCAL)
        return;
    Site site = locate(coder, access, point);
    if (site.regular && expr_is(site.stride, 1) && !streams(coder, access, &site))
        emit(coder, "claim(%s);", first_address(coder, access, &site));
}
