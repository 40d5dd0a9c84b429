/* A caller's batches. Each is matched to the model as the first was, and may have other sizes. */
#include "evaluate/source.h"

#include "base/checksum.h"
#include "base/integer.h"
#include "data/matching.h"

#include <inttypes.h>
#include <string.h>

struct Batches {
    Arena *arena;
    BatchReader reader;
    BatchesOptions options;
    ArrayFile *first;
    const Dataset *dataset;
    bool is_same;       /* on every rank, so that each takes a part */
    int64_t all_rows;   /* of the first */
    bool first_is_next; /* it has been read, and not yet handed out */
    bool has_told;      /* of a batch that was left out */
    bool mixes_labels;
    DType soft;
    Arena *raw, *memory; /* of the caller's latest batch; and of the columns' data */
    Tensor *columns;
    int64_t *room; /* each column's bytes */
};

static bool read_arrays(Batches *batches, StoredArrays *arrays) {
    if (batches->first_is_next) {
        batches->first_is_next = false;
        *arrays = batches->first->arrays;
        return true;
    }
    arena_free(batches->raw);
    batches->raw = NULL;
    batches->raw = arena_create(batches->arena);
    *arrays = (StoredArrays){0};
    return batches->reader.next(batches->reader.context, batches->raw, arrays);
}

Batches *batches_open(Arena *arena, const BatchReader *reader, const BatchesOptions *options) {
    Batches *batches = NEW(arena, Batches);
    *batches = (Batches){arena, *reader, .options = *options};
    reader->start(reader->context, 0);
    StoredArrays arrays;
    if (!read_arrays(batches, &arrays))
        reject("it is empty");
    FOR_EACH (array, arrays) {
        array->name = string_copy(arena, array->name);
        array->tensor.data =
            arena_copy(arena, array->tensor.data, (size_t)tensor_bytes(&array->tensor), 1);
    }
    batches->first = array_file_of(arena, arrays);
    batches->first->is_passing = batches->first_is_next = true;
    return batches;
}

ArrayFile *batches_first(const Batches *batches) {
    return batches->first;
}

const BatchReader *batches_reader(const Batches *batches) {
    return &batches->reader;
}

static void tell(const Batches *batches, const char *text) {
    batches->options.note(batches->options.context,
                          string_format(batches->arena, "%s: %s", batches->options.name, text));
}

int64_t batches_settle(Batches *batches, const Dataset *first) {
    Ranks *ranks = batches->options.ranks;
    batches->dataset = first;
    batches->all_rows = first->count;
    if (!ranks)
        return first->count;
    uint32_t checksum = 0;
    bool has_rows = true;
    FOR_EACH (column, first->columns) {
        const Tensor *tensor = &column->array->tensor;
        checksum = checksum_add(checksum, tensor->data, (size_t)tensor_bytes(tensor));
        has_rows &= !column->is_whole;
    }
    double most[] = {checksum, -(double)checksum, !has_rows, (double)batches->reader.count,
                     !batches->reader.count};
    double rows = (double)first->count;
    ranks_reduce(ranks, REDUCE_MAX, most, COUNT_OF(most));
    ranks_reduce(ranks, REDUCE_SUM, &rows, 1);
    batches->is_same = most[0] == -most[1];
    if (batches->is_same && most[2] > 0)
        unsupported("every rank has the same batches, and they cannot be cut up, since an array "
                    "has no row for each sample; give each rank batches of its own");
    batches->reader.count = most[4] > 0 ? 0 : (int64_t)most[3];
    batches->all_rows = batches->is_same ? first->count : (int64_t)rows;
    return batches->all_rows;
}

void batches_mix_labels(Batches *batches, DType soft) {
    batches->mixes_labels = true;
    batches->soft = soft;
}

int64_t batches_own_rows(const Batches *batches) {
    int ranks = batches->is_same ? ranks_count(batches->options.ranks) : 1;
    return ceil_div(batches->dataset->count, ranks);
}

static const StoredArray *array_for(StoredArrays arrays, const Column *column) {
    FOR_EACH (array, arrays)
        if (string_equal(array->name, column->array->name))
            return array;
    reject("a batch lacks the array '%.300s', which the first had", column->array->name);
}

static int64_t rows_of(const Batches *batches, StoredArrays arrays) {
    const Tensor *first = &array_for(arrays, batches->dataset->columns.items)->tensor;
    if (first->rank && !first->shape[0])
        reject("a batch is empty");
    return first->rank ? first->shape[0] : 1;
}

/* Labels that were given another shape keep to it, as a column that serves for a vector does. */
static Tensor column_for(Arena *arena, const Batches *batches, int index,
                         const StoredArray *array) {
    const Column *column = &batches->dataset->columns.items[index];
    const Tensor *first = &column->array->tensor, *given = &array->tensor;
    bool is_other_kind = is_float(given->dtype) != is_float(first->dtype);
    if (is_other_kind && !(batches->mixes_labels && index == batches->dataset->input_count))
        reject("'%.300s' is %s, and in the first batch it was %s", array->name,
               array_describe(arena, array), array_describe(arena, column->array));
    bool is_alike = given->rank == first->rank && !column->is_whole;
    for (int axis = 1; is_alike && axis < given->rank; axis++)
        is_alike = given->shape[axis] == first->shape[axis];
    Tensor tensor = is_alike ? column->sample : *given;
    tensor.dtype = !is_other_kind           ? column->sample.dtype
                   : is_float(given->dtype) ? batches->soft
                                            : I64;
    tensor.shape[0] = given->shape[0];
    return tensor;
}

static void make_room(Batches *batches, const int64_t *needed) {
    int count = batches->dataset->columns.count;
    bool fits = batches->memory;
    for (int i = 0; i < count; i++)
        fits &= needed[i] <= batches->room[i];
    if (fits)
        return;
    arena_free(batches->memory);
    batches->memory = NULL;
    Arena *memory = arena_create(batches->arena);
    for (int i = 0; i < count; i++) {
        batches->room[i] = max_int(batches->room[i], needed[i]);
        batches->columns[i].data = arena_alloc(memory, (size_t)batches->room[i], 1);
    }
    batches->memory = memory;
}

/* Copies `rows` of the batch from `first` on, in the dtypes that the model and the loss take. */
static void load(Batches *batches, StoredArrays arrays, int64_t first, int64_t rows) {
    Arena *scratch = arena_create(batches->arena);
    const Dataset *dataset = batches->dataset;
    int count = dataset->columns.count;
    if (!batches->columns) {
        batches->room = NEW_ARRAY(batches->arena, int64_t, count);
        batches->columns = NEW_ARRAY(batches->arena, Tensor, count);
    }
    int64_t all_rows = rows_of(batches, arrays), full = max_int(rows, batches_own_rows(batches));
    int64_t *needed = NEW_ARRAY(scratch, int64_t, count),
            *starts = NEW_ARRAY(scratch, int64_t, count);
    for (int i = 0; i < count; i++) {
        const Column *column = &dataset->columns.items[i];
        Tensor tensor = column_for(scratch, batches, i, array_for(arrays, column));
        bool has_rows = tensor.rank && tensor.shape[0] == all_rows;
        if (!has_rows && rows < all_rows)
            reject("'%.300s' has no row for each sample, so ranks cannot share its batch",
                   column->array->name);
        starts[i] = tensor_count(&tensor) / all_rows * first;
        needed[i] = has_rows ? tensor_bytes(&tensor) / all_rows * full : tensor_bytes(&tensor);
        tensor.data = batches->columns[i].data;
        batches->columns[i] = trim_rows(tensor, all_rows, rows);
    }
    make_room(batches, needed);
    for (int i = 0; i < count; i++) {
        Tensor *tensor = &batches->columns[i];
        if (tensor_count(tensor))
            array_read(scratch, array_for(arrays, &dataset->columns.items[i]), starts[i],
                       tensor_count(tensor), tensor->dtype, tensor->data);
    }
    const Graph *model = batches->options.model;
    FOR_EACH (array, arrays)
        if (match_constant(model, array->name))
            require_constant(scratch, match_constant(model, array->name), array);
    if (!batches->options.resizes)
        require_exported_sizes(scratch, model, batches->columns, false);
    arena_free(scratch);
}

typedef struct {
    Source source;
    Batches *batches;
    Dealing dealing;
    Batch batch; /* the one in hand */
} Reader;

/* `rows` is 0 on a rank whose batches have ended. The shard has none in all if all have. */
static Shard deal(const Reader *reader, int64_t rows) {
    const Batches *batches = reader->batches;
    Ranks *ranks = batches->options.ranks;
    if (!ranks)
        return (Shard){0, rows, rows, false};
    Arena *scratch = arena_create(batches->arena);
    double *all = NEW_ARRAY(scratch, double, ranks_count(ranks));
    all[ranks_own(ranks)] = (double)rows;
    ranks_reduce(ranks, REDUCE_SUM, all, ranks_count(ranks));
    Shard shard = {0, rows ? rows : batches->dataset->count, 0, !rows};
    for (int rank = 0; rank < ranks_count(ranks); rank++) {
        if (batches->is_same && all[rank] != (double)rows)
            reject("the ranks began with the same batch, and now have different ones");
        shard.first += rank < ranks_own(ranks) && rows ? (int64_t)all[rank] : 0;
        shard.all_rows += (int64_t)all[rank];
    }
    arena_free(scratch);
    if (!batches->is_same || !rows)
        return shard;
    Sampling one = {
        .batch = max_int(rows, batches->all_rows), .per_epoch = rows, .dealing = reader->dealing};
    return sampling_shard(&one, 0);
}

static void check_short(void *argument) {
    const Reader *reader = argument;
    reader->source.check(reader->source.context, &reader->batch);
}

static bool is_over(Reader *reader) {
    StoredArrays arrays;
    return !ranks_any(reader->batches->options.ranks, read_arrays(reader->batches, &arrays));
}

/* As with one sample through a batch norm. */
static bool is_left_out(Reader *reader) {
    Batches *batches = reader->batches;
    if (!reader->source.check || reader->batch.shard.all_rows >= batches->all_rows)
        return false;
    Error error;
    bool failed = !accepts(check_short, reader, &error);
    if (!ranks_any(batches->options.ranks, failed))
        return false;
    const char *cause = failed ? error_cause(&error) : "another rank's part of it is too small";
    if (!is_over(reader))
        reject("%s", cause);
    if (!batches->has_told)
        tell(batches,
             string_format(batches->arena, "the last batch, of %" PRId64 ", is left out: %s",
                           reader->batch.shard.all_rows, cause));
    batches->has_told = true;
    return true;
}

static bool next(Source *source, Batch *batch) {
    Reader *reader = (Reader *)source;
    Batches *batches = reader->batches;
    Blame blame;
    blame_push(&blame, NULL, batches->options.name);
    StoredArrays arrays;
    bool has_one = read_arrays(batches, &arrays);
    Shard shard = deal(reader, has_one ? rows_of(batches, arrays) : 0);
    if (shard.all_rows) {
        load(batches, has_one ? arrays : batches->first->arrays, batches->is_same ? shard.first : 0,
             shard.rows);
        *batch = reader->batch = batch_of(batches->dataset, batches->columns, shard);
    }
    bool goes_on = shard.all_rows && !is_left_out(reader);
    blame_pop(&blame);
    return goes_on;
}

/* Batches that can be read only once go on from where they are. */
static void seek(Source *source, int64_t epoch, int64_t place) {
    Batches *batches = ((Reader *)source)->batches;
    if (source->repeats && (epoch || !batches->first_is_next)) {
        batches->first_is_next = false;
        batches->reader.start(batches->reader.context, epoch);
    }
    for (StoredArrays arrays; place > 0 && read_arrays(batches, &arrays);)
        place--;
}

Source *batches_source(Arena *arena, Batches *batches, Dealing dealing) {
    Reader *reader = NEW(arena, Reader);
    *reader = (Reader){{NULL, batches->reader.count, batches->reader.repeats, seek, .next = next},
                       batches,
                       .dealing = dealing};
    return &reader->source;
}
