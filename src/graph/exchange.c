#include "graph/exchange.h"

#include "graph/build.h"

#include <math.h>

int exchange_add(Exchange *exchange, Node *value) {
    Expr count = shape_count(&value->type.shape);
    ensure(expr_is_fixed(count) && !exchange->started);
    PUSH(value->graph->arena, exchange->parcels,
         (Parcel){value->type, op_reshape(widened(value), SHAPE(count)), exchange->count});
    exchange->count += count.constant;
    return exchange->parcels.count - 1;
}

void exchange_start(Exchange *exchange, Combine combine) {
    int count = exchange->parcels.count;
    if (!count)
        return;
    DType dtype = F32;
    FOR_EACH (parcel, exchange->parcels)
        dtype = dtype_of(parcel->flat) == F32 ? dtype : F64;
    Node **pieces = NEW_ARRAY(exchange->parcels.items[0].flat->graph->arena, Node *, count);
    for (int i = 0; i < count; i++)
        pieces[i] = op_cast(exchange->parcels.items[i].flat, dtype);
    Node *all = op_concat(count, pieces, 0);
    if (combine == COMBINE_MAX) /* MPI's own treatment of a NaN may differ from rank to rank */
        all = op_where(op_binary(OP_eq, all, all), all, op_like(all, INFINITY));
    exchange->started = op_make(OP_exchange, ((Attributes){.exchange = combine}), all);
}

Node *exchange_result(const Exchange *exchange, int index) {
    const Parcel *parcel = &exchange->parcels.items[index];
    Node *all = op_make_from(OP_await, NULL, 1, &exchange->started);
    Node *flat = op_slice(all, 0, fixed(parcel->start), extent_of(parcel->flat, 0), 1);
    return op_cast(op_reshape(flat, parcel->type.shape), parcel->type.dtype);
}

void exchange_now(Combine combine, int count, Node **values) {
    Exchange exchange = {0};
    for (int i = 0; i < count; i++)
        exchange_add(&exchange, values[i]);
    exchange_start(&exchange, combine);
    for (int i = 0; i < count; i++)
        values[i] = exchange_result(&exchange, i);
}
