/* Follows the size forward from the inputs and rebuilds each node on the way. An operand that must
 * have the size but does not get it from an input, such as an RNN's zero state, is rebuilt backward
 * as far as the broadcast that made it. Dead nodes are followed too, since axis notes name them,
 * and so a pin is passed along like a value and counts only if it reaches a result. */
#include "passes/resize.h"

#include "graph/build.h"
#include "graph/counts.h"
#include "graph/rewrite.h"
#include "passes/resize_axes.h"

#include <string.h>

enum { DEEPEST_STRETCH = 200 };

/* What a value depends on. */
enum {
    ON_OTHER_INPUT = 1,
    ON_STEPS = 2,   /* an RNN has run along the size */
    ON_SUMMARY = 4, /* the first or last step, or a mean or extreme of the steps */
    ON_COUNT = 8,   /* a range of one element, which may have been counted by a size of 1 */
};

typedef struct {
    Node *node; /* in the new graph; NULL if pinned */
    Pin pin;
    bool carries;
    Place place; /* if it carries the size */
    int depends;
    bool is_mask; /* made of random numbers, as in stochastic depth: each row draws its own */
    LIST(const AxisNote *) arrivals;
    Axes dropped;     /* by some axis note */
    Node *stretched;  /* the latest result of stretch(), */
    Place stretch_at; /* and its argument */
} Track;

typedef struct {
    const Graph *from;
    Graph *to;
    Arena *scratch;
    SizeChange change;
    Track *tracks; /* by old id */
    int depth;
    bool lost_draws; /* a stretch could not reach them, so nothing made of draws may be repeated */
    Resized result;
    const bool *is_computed; /* by node id: for more than an assertion */
} Changer;

static Track *track_of(const Changer *changer, const Node *old) {
    return &changer->tracks[old->id];
}

static bool place_same(Place a, Place b) {
    return a.axis == b.axis && expr_same(a.inner, b.inner);
}

static Shape resized_shape(const Changer *changer, const Node *old, int axis) {
    Shape shape = old->type.shape;
    shape.dim[axis] =
        expr_times(expr_div(shape.dim[axis], fixed(changer->change.from)), changer->change.to);
    return shape;
}

static Attributes attributes_of(const Node *node) {
    Attributes at = {0};
    if (node->at)
        memcpy(&at, node->at, attribute_bytes(op_info[node->op].attributes));
    return at;
}

static Node **mapped_inputs(const Changer *changer, const Node *old) {
    Node **inputs = NEW_ARRAY(changer->scratch, Node *, old->input_count);
    for (int i = 0; i < old->input_count; i++)
        inputs[i] = old->inputs[i] ? track_of(changer, old->inputs[i])->node : NULL;
    return inputs;
}

static Node *repeat_at(const Changer *changer, const Node *old, Place place) {
    Node *node = track_of(changer, old)->node;
    Shape shape = resized_shape(changer, old, place.axis);
    Expr extent = extent_of(old, place.axis);
    if (old->op == OP_broadcast && expr_is(extent_of(old->inputs[0], place.axis), 1))
        return op_broadcast(track_of(changer, old->inputs[0])->node, shape);
    if (!expr_is(extent, 1)) {
        Shape before = shape_part(&shape, 0, place.axis),
              after = shape_part(&shape, place.axis + 1, shape.rank);
        Expr outer = expr_mul(shape_count(&before), expr_div(extent, place.inner));
        Expr inner = expr_mul(place.inner, shape_count(&after));
        node = op_broadcast(op_reshape(node, SHAPE(outer, fixed(1), inner)),
                            SHAPE(outer, fixed(changer->change.to), inner));
        return op_reshape(node, shape);
    }
    return op_broadcast(node, shape);
}

/* `node`, which is shaped like `old` but for its number of rows, as [before, rows, after]. */
static Node *by_rows(const Changer *changer, const Node *old, Place place, Node *node,
                     int64_t rows) {
    const Shape *shape = &old->type.shape;
    Expr after = expr_mul(place.inner, shape_count_after(shape, place.axis));
    Expr before = expr_div(shape_count(shape), expr_times(after, changer->change.from));
    return op_reshape(node, SHAPE(before, fixed(rows), after));
}

static Node *first_rows_at(const Changer *changer, const Node *old, Place place) {
    Node *all = by_rows(changer, old, place, track_of(changer, old)->node, changer->change.from);
    return op_reshape(op_slice(all, 1, fixed(0), fixed(changer->change.to), 1),
                      resized_shape(changer, old, place.axis));
}

/* The buffer's other rows keep their values. */
static Node *write_first_rows(const Changer *changer, const Update *update) {
    const Track *value = track_of(changer, update->value);
    int64_t from = changer->change.from, to = changer->change.to;
    Node *buffer = track_of(changer, update->target)->node;
    Node *all = by_rows(changer, update->value, value->place, buffer, from);
    Node *parts[] = {by_rows(changer, update->value, value->place, value->node, to),
                     op_slice(all, 1, fixed(to), fixed(from - to), 1)};
    return op_reshape(op_concat(2, parts, 1), buffer->type.shape);
}

static Node *rebuild(Changer *changer, const Node *old, Place place);

/* A node that does not carry the size, with the new size at `place`. NULL unless it is the same at
 * each position there. */
static Node *stretch(Changer *changer, const Node *old, Place place) {
    Track *track = track_of(changer, old);
    if (changer->change.meaning == FIRST_ROWS)
        return first_rows_at(changer, old, place);
    if (track->depends & (ON_SUMMARY | ON_COUNT))
        return NULL;
    bool from_one = changer->change.from == 1;
    if (from_one && !track->is_mask)
        return repeat_at(changer, old, place);
    if (changer->depth == DEEPEST_STRETCH || old->op == OP_final) {
        changer->lost_draws |= track->is_mask;
        return NULL;
    }
    if (!track->stretched || !place_same(track->stretch_at, place)) {
        changer->depth++;
        track->stretched = rebuild(changer, old, place);
        track->stretch_at = place;
        changer->depth--;
    }
    bool repeats = from_one && !track->stretched && !changer->lost_draws;
    return repeats ? repeat_at(changer, old, place) : track->stretched;
}

/* An input that kept a size of 1 may meet the new size only where PyTorch would broadcast it. */
static bool may_stretch(const Changer *changer, const Node *user, const Node *operand) {
    return changer->change.from > 1 || is_elementwise(user->op) || user->op == OP_matmul ||
           !(track_of(changer, operand)->depends & ON_OTHER_INPUT);
}

static bool relink(Changer *changer, const Node *old, Place place, Node **inputs) {
    int *links = NEW_ARRAY(changer->scratch, int, old->input_count);
    const Track *first = old->input_count ? track_of(changer, old->inputs[0]) : NULL;
    if (!first || !axes_link(old, place.axis, first->carries ? first->place.axis : -1, links))
        return false;
    for (int i = 0; i < old->input_count; i++) {
        const Track *track = old->inputs[i] ? track_of(changer, old->inputs[i]) : NULL;
        if (track && track->carries && !place_same(track->place, (Place){links[i], place.inner}))
            return false;
    }
    for (int i = 0; i < old->input_count; i++) {
        const Node *operand = old->inputs[i];
        if (!operand || links[i] == LINK_NONE || track_of(changer, operand)->carries)
            continue;
        if (links[i] == LINK_POSITION) {
            int axis = old->op == OP_scatter ? links[1] : place.axis;
            inputs[i] = op_position(changer->to, resized_shape(changer, operand, axis), axis);
        } else if (!may_stretch(changer, old, operand) ||
                   !(inputs[i] = stretch(changer, operand, (Place){links[i], place.inner}))) {
            return false;
        }
    }
    return true;
}

/* The node with the new size at `place`, or NULL. */
static Node *rebuild(Changer *changer, const Node *old, Place place) {
    Node **inputs = mapped_inputs(changer, old);
    Attributes at = attributes_of(old);
    if (old->op != OP_reshape) {
        if (!relink(changer, old, place, inputs))
            return NULL;
    } else if (!track_of(changer, old->inputs[0])->carries) {
        Place source = place;
        if (!place_reshape(&old->type.shape, &old->inputs[0]->type.shape, changer->change.from,
                           &source) ||
            !(inputs[0] = stretch(changer, old->inputs[0], source)))
            return NULL;
    }
    if (op_info[old->op].attributes == ATTRIBUTES_SHAPE)
        at.shape = resized_shape(changer, old, place.axis);
    return graph_make(changer->to, old->op, old->input_count, inputs, &at);
}

static void pin_at(Changer *changer, const Node *old, const char *why) {
    Track *track = track_of(changer, old);
    track->node = NULL;
    track->pin = (Pin){old->layer,
                       string_format(changer->to->arena, "%s (%s %s)", why, op_info[old->op].name,
                                     type_describe(changer->scratch, &old->type))};
}

static void follow_reshape(Changer *changer, const Node *old, Place place) {
    Track *track = track_of(changer, old);
    track->carries =
        place_reshape(&old->inputs[0]->type.shape, &old->type.shape, changer->change.from, &place);
    FOR_EACH (note, track->arrivals) {
        const Track *source = track_of(changer, (*note)->from);
        Place known = source->place;
        if (source->carries && (*note)->from != old && place_follow(*note, &known))
            place = known;
    }
    track->place = place;
    if (track->carries)
        track->node = rebuild(changer, old, place);
    else
        pin_at(changer, old, "splits or drops that dimension");
}

/* An RNN's result may end in one step, or in a value that no count of steps went into. */
static bool summarize_steps(Changer *changer, const Node *old, Place place) {
    Attributes at = attributes_of(old);
    int64_t steps = changer->change.from;
    Track *track = track_of(changer, old);
    if (!(track->depends & ON_STEPS) || !expr_is(extent_of(old->inputs[0], place.axis), steps))
        return false;
    if (old->op == OP_slice && at.slice.axis == place.axis && expr_is(at.slice.count, 1)) {
        /* Of two steps, taking the first may be the start of a loop over all of them. */
        bool first = expr_is(at.slice.start, 0) && steps > 2;
        if (!first && !expr_is(at.slice.start, steps - 1))
            return false;
        at.slice.start = fixed(first ? 0 : changer->change.to - 1);
    } else if ((old->op != OP_mean && old->op != OP_max && old->op != OP_min) ||
               !(at.axes & AXIS(place.axis))) {
        return false;
    }
    track->depends |= ON_SUMMARY;
    track->node = graph_make(changer->to, old->op, 1, mapped_inputs(changer, old), &at);
    return true;
}

static void follow_size(Changer *changer, const Node *old, Place place) {
    Track *track = track_of(changer, old);
    for (int axis = 0; axis < rank_of(old); axis++) {
        bool steps = old->op == OP_rnn && axis == 0;
        if (steps && !expr_is(extent_of(old, 0), changer->change.from))
            continue;
        track->place = (Place){axis, place.inner};
        if (!(track->node = rebuild(changer, old, track->place)))
            continue;
        track->carries = true;
        track->depends |= steps ? ON_STEPS : 0;
        changer->result.is_length |= steps;
        changer->result.is_batch |= !steps && (old->op == OP_rnn || old->op == OP_attention);
        return;
    }
    if (!track_of(changer, old->inputs[0])->carries || !summarize_steps(changer, old, place))
        pin_at(changer, old, "works across that dimension, or pairs it with a fixed size");
}

/* Whether a summary of the steps is spread over as many steps again, as a decoder's would be. */
static bool repeats_summary(const Changer *changer, const Node *old) {
    int64_t steps = changer->change.from;
    if (!old->input_count || !(track_of(changer, old)->depends & ON_SUMMARY))
        return false;
    for (int axis = 0; old->op == OP_broadcast && axis < rank_of(old); axis++)
        if (expr_is(extent_of(old, axis), steps) && expr_is(extent_of(old->inputs[0], axis), 1))
            return true;
    if (old->op == OP_rnn)
        return expr_is(extent_of(old, 0), steps) &&
               !(track_of(changer, old->inputs[0])->depends & ON_OTHER_INPUT);
    return old->op == OP_concat && old->input_count == steps;
}

/* As x / x.shape[0] does, where the file has only the number. Attention's scores are let through,
 * since their divisor is the root of a head's width, and 8 is a usual batch too. */
static bool divides_by_size(const Changer *changer, const Node *old) {
    Scalar divisor;
    if (old->op != OP_div || !node_is_constant(old->inputs[1], &divisor))
        return false;
    const Node *dividend = old->inputs[0];
    while (is_view(dividend->op))
        dividend = dividend->inputs[0];
    double value = is_float(dtype_of(old)) ? divisor.real : (double)divisor.integer;
    return value == (double)changer->change.from && dividend->op != OP_matmul;
}

static bool may_be_counted(const Changer *changer, const Node *old) {
    const Track *track = track_of(changer, old);
    if (changer->change.from != 1)
        return false;
    if (old->op == OP_iota)
        return expr_is(old->at->extent, 1);
    return old->op == OP_slice && !track->depends && expr_is(old->at->slice.start, 0) &&
           expr_is(old->at->slice.count, 1) && !(track->dropped & AXIS(old->at->slice.axis));
}

/* An index into a unit axis is 0, however it was counted. */
static bool indexes_unit_axis(const Node *user, int operand) {
    int first = user->op == OP_gather ? 1 : user->op == OP_scatter ? 2 : user->input_count;
    return operand >= first && expr_is(extent_of(user->inputs[0], operand - first), 1);
}

static bool is_mask(const Changer *changer, const Node *old) {
    Scalar value;
    if (old->op == OP_random)
        return true;
    if (old->op == OP_dropout)
        return node_is_constant(old->inputs[0], &value);
    bool found = false;
    for (int i = 0; i < old->input_count; i++)
        found |= old->inputs[i] && track_of(changer, old->inputs[i])->is_mask;
    return found;
}

/* What only an assertion reads may sum up the rows, however many they are. */
static bool gathers_for_assertion(const Changer *changer, const Node *old, Place place) {
    return op_info[old->op].class == CLASS_REDUCTION && old->at->axes & AXIS(place.axis) &&
           !changer->is_computed[old->id];
}

static void follow_node(Changer *changer, const Node *old) {
    Track *track = track_of(changer, old);
    const Track *carrier = NULL;
    for (const Node *count = NULL; (count = next_count_read(old, count));) {
        track->depends |= track_of(changer, count)->depends;
        if (!track_of(changer, count)->node) {
            track->pin = track_of(changer, count)->pin;
            return;
        }
    }
    for (int i = 0; i < old->input_count; i++) {
        ensure(old->inputs[0]);
        const Track *operand = old->inputs[i] ? track_of(changer, old->inputs[i]) : NULL;
        if (operand && !operand->node) {
            track->pin = operand->pin;
            return;
        }
        if (operand)
            track->depends |= operand->depends & ~(indexes_unit_axis(old, i) ? ON_COUNT : 0);
        carrier = !carrier && operand && operand->carries ? operand : carrier;
    }
    graph_stand_at(changer->to, old);
    if (carrier && gathers_for_assertion(changer, old, carrier->place))
        carrier = NULL;
    if (carrier && changer->change.meaning == AS_THE_MODULE && divides_by_size(changer, old)) {
        pin_at(changer, old, "divides by a number that may be that size");
    } else if (carrier) {
        (old->op == OP_reshape ? follow_reshape : follow_size)(changer, old, carrier->place);
    } else if (repeats_summary(changer, old)) {
        pin_at(changer, old, "repeats a value for each step");
    } else {
        track->depends |= may_be_counted(changer, old) ? ON_COUNT : 0;
        track->is_mask = is_mask(changer, old);
        track->node = graph_make(changer->to, old->op, old->input_count,
                                 mapped_inputs(changer, old), old->at);
    }
}

static void follow_inputs(Changer *changer) {
    for (int i = 0; i < changer->from->inputs.count; i++) {
        const Port *input = &changer->from->inputs.items[i];
        Track *track = track_of(changer, input->node);
        Type type = input->node->type;
        track->place = (Place){changer->change.axes[i], fixed(1)};
        track->carries = track->place.axis >= 0;
        if (track->carries)
            type.shape = resized_shape(changer, input->node, track->place.axis);
        else
            track->depends = ON_OTHER_INPUT;
        changer->result.is_batch |= track->place.axis == 0;
        track->node = graph_add_input(changer->to, input->name, type);
    }
}

static bool refuse(Changer *changer, Pin pin) {
    changer->result.pin = pin;
    return false;
}

/* Whether place_reshape had a choice, which an output's order of elements would show. */
static bool is_guessed(const Changer *changer, const Node *old, Place place) {
    Expr extent = extent_of(old, place.axis);
    return changer->change.from == 1 && !expr_is(extent, 1) &&
           (place.axis > 0 || !expr_same(place.inner, extent));
}

static bool finish_results(Changer *changer) {
    FOR_EACH (output, changer->from->outputs) {
        const Track *track = track_of(changer, output->node);
        if (track->node && !track->carries && !(track->depends & ON_SUMMARY))
            pin_at(changer, output->node, "gives an output whose sizes do not follow the input's");
        if (track->node && track->carries && is_guessed(changer, output->node, track->place))
            pin_at(changer, output->node, "gives an output with no axis for that dimension");
        if (!track->node)
            return refuse(changer, track->pin);
        graph_add_output(changer->to, output->name, track->node);
    }
    FOR_EACH (update, changer->from->updates) {
        const Track *track = track_of(changer, update->value);
        bool has_rows = track->node && track->carries;
        if (has_rows && changer->change.meaning != FIRST_ROWS)
            pin_at(changer, update->value, "writes a buffer that has the old size");
        if (!track->node)
            return refuse(changer, track->pin);
        graph_add_update(changer->to, track_of(changer, update->target)->node,
                         has_rows ? write_first_rows(changer, update) : track->node);
    }
    FOR_EACH (update, changer->from->input_updates) {
        const Track *track = track_of(changer, update->value),
                    *input = track_of(changer, update->target);
        if (track->node && !shape_same(&track->node->type.shape, &input->node->type.shape))
            pin_at(changer, update->value, "writes values of the old size to an input");
        if (!track->node)
            return refuse(changer, track->pin);
        graph_add_update(changer->to, input->node, track->node);
    }
    FOR_EACH (assertion, changer->from->assertions) {
        const Track *track = track_of(changer, assertion->violated);
        if (!track->node)
            return refuse(changer, track->pin);
        changer->to->layer = assertion->layer;
        graph_add_assertion(changer->to, track->node, assertion->message);
    }
    FOR_EACH (guard, changer->from->guards) {
        FOR_EACH_COUNT (id, guard->waiver) {
            const Track *track = track_of(changer, changer->from->symbols.items[id].node);
            if (!track->node)
                return refuse(changer, track->pin);
        }
    }
    return true;
}

static bool finish_axis_notes(Changer *changer) {
    const bool *live = graph_live_nodes(changer->scratch, changer->from);
    FOR_EACH (note, changer->from->axis_notes) {
        const Track *from = track_of(changer, note->from), *to = track_of(changer, note->to);
        Place place = from->place;
        if (!from->node && live[note->to->id])
            return refuse(changer, from->pin);
        if (from->carries && !place_follow(note, &place))
            return refuse(changer, (Pin){note->layer, "reduces, slices or drops that dimension"});
        if (from->carries && to->carries && !place_same(place, to->place))
            return refuse(changer, (Pin){note->layer, "uses that dimension in two places"});
        if (from->node && to->node)
            PUSH(changer->to->arena, changer->to->axis_notes,
                 (AxisNote){from->node, to->node, note->dropped, note->added, note->inferred,
                            note->layer});
    }
    int *axes = NEW_ARRAY(changer->scratch, int, changer->from->nodes.count);
    for (int id = 0; id < changer->from->nodes.count; id++)
        axes[id] = changer->tracks[id].carries ? changer->tracks[id].place.axis : -1;
    const AxisNote *open = find_open_wildcard(changer->scratch, changer->from, axes);
    return !open || refuse(changer, (Pin){open->layer, "has a view whose -1 may take that size"});
}

Resized pass_resize(const Graph *graph, SizeChange change) {
    Graph *to = graph_with_symbols_of(graph);
    FOR_EACH (guard, graph->guards)
        graph_add_guard(to, *guard);
    FOR_EACH (constant, graph->constants)
        PUSH(to->arena, to->constants, *constant);
    FOR_EACH (note, graph->notes)
        PUSH(to->arena, to->notes, *note);

    Arena *scratch = arena_create(graph->arena);
    Changer changer = {graph, to, scratch, change,
                       .tracks = NEW_ARRAY(scratch, Track, graph->nodes.count)};
    changer.is_computed = graph_live_nodes(scratch, graph_without_assertions(scratch, graph));
    FOR_EACH (note, graph->axis_notes) {
        PUSH(scratch, track_of(&changer, note->to)->arrivals, note);
        track_of(&changer, note->from)->dropped |= note->dropped;
    }
    follow_inputs(&changer);
    FOR_EACH (node, graph->nodes)
        if ((*node)->op != OP_input)
            follow_node(&changer, *node);
    FOR_EACH (node, graph->tracked)
        PUSH(to->arena, to->tracked, *node ? track_of(&changer, *node)->node : NULL);
    /* Axis notes tell what the module might do, and change nothing that the file computes. */
    if (finish_results(&changer) &&
        (change.meaning != AS_THE_MODULE || finish_axis_notes(&changer)))
        changer.result.graph = to;
    graph_stand_at(to, NULL);
    arena_free(scratch);
    return changer.result;
}
