/* Sorting and non-maximum suppression. Neither needs memory beyond its result. */
#define ROUTINE static __attribute__((noinline, unused))

/* One register. GCC compares wider vectors lane by lane. */
typedef i64 items_vector __attribute__((vector_size(LANES * 4)));
enum { FEW_VECTORS = 4, FEW_ITEMS = FEW_VECTORS * LANES / 2 };

/* An item's place is the number of those below it, which takes no branch to count. */
INLINE void sort_few(i64 *items, i64 count) {
    union {
        items_vector vectors[FEW_VECTORS];
        i64 each[FEW_ITEMS];
    } own = {0}, places;
    items_vector below[FEW_VECTORS] = {0};
    for (i64 i = 0; i < count; i++)
        own.each[i] = items[i];
    for (i64 i = 0; i < count; i++)
#pragma GCC unroll 4
        for (int v = 0; v < FEW_VECTORS; v++)
            below[v] -= (items_vector)(own.vectors[v] > items[i]);
#pragma GCC unroll 4
    for (int v = 0; v < FEW_VECTORS; v++)
        places.vectors[v] = below[v];
    for (i64 i = 0; i < count; i++)
        items[places.each[i]] = own.each[i];
}

/* Moves the items up to the pivot to the front, and returns how many they are. */
INLINE i64 partition(i64 *items, i64 count, i64 pivot) {
    i64 front = 0;
    for (i64 i = 0; i < count; i++) {
        i64 item = items[i];
        items[i] = items[front];
        items[front] = item;
        front += item <= pivot;
    }
    return front;
}

INLINE i64 median_of_three(i64 a, i64 b, i64 c) {
    return maximum_i64(minimum_i64(a, b), minimum_i64(maximum_i64(a, b), c));
}

INLINE i64 middle_of_range(const i64 *items, i64 count) {
    i64 low = items[0], high = low;
    for (i64 i = 1; i < count; i++) {
        low = minimum_i64(low, items[i]);
        high = maximum_i64(high, items[i]);
    }
    return (low & high) + ((low ^ high) >> 1);
}

/* A quicksort of distinct items, as far as the `wanted` least. After `tries` pivots it halves the
 * range of values instead, which no input can make it do more than 64 times. */
ROUTINE void sort_items(i64 *items, i64 count, i64 wanted, int tries) {
    while (count > FEW_ITEMS) {
        i64 pivot = tries-- > 0 ? median_of_three(items[count / 4], items[count / 2],
                                                  items[count - count / 4])
                                : middle_of_range(items, count);
        i64 front = partition(items, count, pivot);
        if (front < wanted)
            sort_items(items + front, count - front, wanted - front, tries);
        count = front;
    }
    sort_few(items, count);
}

/* Bits whose unsigned order is the keys'. All NaNs are one key, the greatest, and so are both
 * zeros. Negation keeps clear the low bits of what was a narrower float. */
INLINE u64 key_bits(i64 key, int is_float, int descending) {
    if (!is_float)
        return (u64)(descending ? ~key : key) ^ 1ull << 63;
    i64 size = key & 0x7fffffffffffffff, sign = key >> 63;
    key = size > 0x7ff0000000000000 ? 0x7ff8000000000000 : (size ^ sign) - sign;
    return (u64)(descending ? -key : key) ^ 1ull << 63;
}

typedef struct {
    const i64 *keys;
    int is_float, descending, position_bits;
} Row;

/* An item is as many of its key's bits as fit, after the first `done`, above its position. So ties
 * go by position, and a float32 key takes one pass. Items whose keys may still differ get another.
 */
ROUTINE void sort_positions(const Row *row, i64 *items, i64 count, i64 wanted, int done) {
    const i64 *keys = row->keys, positions = ((i64)1 << row->position_bits) - 1;
    const int is_float = row->is_float, descending = row->descending;
    u64 in_any = 0, in_all = ~0ull;
    for (i64 i = 0; i < count; i++) {
        i64 position = items[i] & positions;
        u64 bits = key_bits(keys[position], is_float, descending) << done;
        in_any |= bits;
        in_all &= bits;
        items[i] = ((i64)(bits ^ 1ull << 63) & ~positions) | position;
    }
    u64 varying = in_any ^ in_all;
    if (!(varying & positions)) {
        sort_items(items, count, wanted, 2 * row->position_bits);
        return;
    }
    int alike = __builtin_clzll(varying); /* leading bits that tell nothing, as in small integers */
    if (alike >= row->position_bits) {
        sort_positions(row, items, count, wanted, done + alike);
        return;
    }
    sort_items(items, count, wanted, 2 * row->position_bits);
    for (i64 start = 0, end; start < wanted && start < count; start = end) {
        i64 last_alike = items[start] | positions;
        for (end = start + 1; end < count && end < wanted && items[end] <= last_alike;)
            end++;
        if (end == wanted)
            end += partition(items + end, count - end, last_alike);
        if (end - start > 1)
            sort_positions(row, items + start, end - start, wanted - start,
                           done + 64 - row->position_bits);
    }
}

/* Lists the positions whose keys come no later than a bound, which a sample puts a little past the
 * `wanted` first. Returns how many, which may by chance be too few. */
INLINE i64 shortlist(const Row *row, i64 *order, i64 count, i64 wanted) {
    enum { APART = 17, MARGIN = 8 }; /* a prime, which few layouts repeat by */
    const i64 *keys = row->keys, rank = (wanted + wanted / 4) / APART + MARGIN;
    const int is_float = row->is_float, descending = row->descending;
    i64 samples = count / APART, listed = 0;
    if (rank > samples / 2)
        return 0;
    for (i64 i = 0; i < samples; i++)
        order[i] = i * APART;
    sort_positions(row, order, samples, rank + 1, 0);
    i64 position = order[rank] & (((i64)1 << row->position_bits) - 1);
    u64 bound = key_bits(keys[position], is_float, descending);
    for (i64 i = 0; i < count; i++) {
        order[listed] = i;
        listed += key_bits(keys[i], is_float, descending) <= bound;
    }
    return listed;
}

/* Stable. Only the first `wanted` of `order` are of use afterwards. */
ROUTINE void sort_row(i64 *order, const void *keys, i64 count, i64 wanted, int is_float,
                      int descending) {
    Row row = {keys, is_float, descending, 64 - __builtin_clzll((u64)count | 1)};
    i64 listed = shortlist(&row, order, count, wanted);
    if (listed < wanted)
        for (listed = 0; listed < count; listed++)
            order[listed] = listed;
    sort_positions(&row, order, listed, wanted, 0);
    for (i64 i = 0; i < count && i < wanted; i++)
        order[i] &= ((i64)1 << row.position_bits) - 1;
}
#define sort_i64(order, keys, count, wanted, down) sort_row(order, keys, count, wanted, 0, down)
#define sort_f64(order, keys, count, wanted, down) sort_row(order, keys, count, wanted, 1, down)

/* The rows of the table of the `suppress` op. */
enum { BOX_LEFT, BOX_TOP, BOX_RIGHT, BOX_BOTTOM, BOX_REACH };
#define LOAD_SOME(type, p, lanes) (lanes == LANES ? load_##type(p) : load_part_##type(p, lanes))

/* A box that is kept strikes out those that it overlaps too much. As that is mutual, none of them
 * was kept before. Only its neighbours in the table can overlap it at all, but a negative threshold
 * strikes out the others too. */
#define SUPPRESS(type) \
    INLINE void strike_##type(u8 *kept, const type *table, i64 count, i64 lanes, \
                              const v##type *box, type threshold) { \
        v##type left = LOAD_SOME(type, table + BOX_LEFT * count, lanes), \
                top = LOAD_SOME(type, table + BOX_TOP * count, lanes), \
                right = LOAD_SOME(type, table + BOX_RIGHT * count, lanes), \
                bottom = LOAD_SOME(type, table + BOX_BOTTOM * count, lanes), zero = {0}; \
        v##type width = \
            vminimum_##type(right, box[BOX_RIGHT]) - vmaximum_##type(left, box[BOX_LEFT]); \
        v##type height = \
            vminimum_##type(bottom, box[BOX_BOTTOM]) - vmaximum_##type(top, box[BOX_TOP]); \
        v##type shared = vmaximum_##type(width, zero) * vmaximum_##type(height, zero); \
        v##type areas = (box[BOX_RIGHT] - box[BOX_LEFT]) * (box[BOX_BOTTOM] - box[BOX_TOP]) + \
                        (right - left) * (bottom - top); \
        vi32 stays = LOAD_SOME(u8, kept, lanes) & \
                     ~CONVERT(shared / (areas - shared) > splat_##type(threshold), vi32); \
        if (lanes == LANES) \
            store_u8(kept, stays); \
        else \
            store_part_u8(kept, stays, lanes); \
    } \
    ROUTINE void suppress_##type(u8 *kept, const type *table, const i64 *turns, i64 count, \
                                 type threshold) { \
        const type *left = table + BOX_LEFT * count, *right = table + BOX_RIGHT * count, \
                   *reach = table + BOX_REACH * count; \
        for (i64 i = 0; i < count; i++) \
            kept[i] = 1; \
        for (i64 turn = 0; turn < count; turn++) { \
            i64 at = turns[turn], i = at - at % LANES; \
            if (!kept[at]) \
                continue; \
            v##type box[BOX_REACH]; \
            for (int side = 0; side < BOX_REACH; side++) \
                box[side] = splat_##type(table[side * count + at]); \
            while (i > 0 && (threshold < 0 || reach[i - 1] > left[at])) \
                i -= LANES; \
            for (; i < count && (threshold < 0 || left[i] < right[at]); i += LANES) { \
                if (count - i >= LANES) \
                    strike_##type(kept + i, table + i, count, LANES, box, threshold); \
                else \
                    strike_##type(kept + i, table + i, count, count - i, box, threshold); \
            } \
            kept[at] = 1; \
        } \
    }
SUPPRESS(f32)
SUPPRESS(f64)
