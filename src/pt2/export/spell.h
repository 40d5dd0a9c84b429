/* Spells a graph's nodes as PyTorch's operators, in the forms that its own modules export to, since
 * those are what back ends look for. A speller may look through its node's inputs to write several
 * nodes as one call, or build simpler nodes and spell those. */
#ifndef TAPER_PT2_EXPORT_SPELL_H
#define TAPER_PT2_EXPORT_SPELL_H

#include "graph/build.h"
#include "pt2/export/listing.h"

/* spell.c */
/* Gives a node, such as an input, its item. */
void spell_as(Listing *listing, const Node *node, Item *item);
/* The node's item, which is listed the first time. NULL for NULL. */
Item *spelled(Listing *listing, Node *node);
/* The same in memory of its own. */
Item *spelled_copy(Listing *listing, Node *node);
/* What a node repeats, as small as PyTorch's own broadcasting allows. */
Node *left_to_broadcast(Node *node);

/* An argument that is a node's item, with a `listing` in scope. */
#define NODE(name, node) TENSOR(name, spelled(listing, node))

/* weights.c */
Item *spell_weight(Listing *listing, Node *node);
/* Gives a weight's node an item that is `written`, with the name, role and strides that it has. */
void spell_weight_as(Listing *listing, Node *node, const Weight *written);
bool is_updated(const Node *node);

/* counts.c */
/* Before spelling adds guards of its own, which hold wherever the graph's do. */
void counts_take_guards(Listing *listing);
/* An empty tensor whose first extent is the count. */
Item *spell_count(Listing *listing, Node *node);
/* Adds the counts that only guards read. */
void counts_list_waivers(Listing *listing, Items *results);

/* complex.c: a program keeps its source's complex inputs, outputs and state. */
/* Makes an input complex, and gives its pairs. */
Item *spell_pairs_of(Listing *listing, Item *input);
Item *spell_as_complex(Listing *listing, Item *pairs);

/* quantized.c */
Item *spell_quantization(Listing *listing, Node *node);

/* elementwise.c */
Item *spell_filled(Listing *listing, const Node *node, Scalar value);
Item *spell_elementwise(Listing *listing, Node *node);
Json *scalar_record(Arena *arena, DType dtype, Scalar value);

/* movement.c */
Item *spell_reshape(Listing *listing, Node *node);
Item *spell_slice(Listing *listing, Node *node);
Item *spell_unfold(Listing *listing, Node *node);
Item *spell_pad(Listing *listing, Node *node);
Item *spell_concat(Listing *listing, Node *node);
Item *spell_gather(Listing *listing, Node *node);
Item *spell_scatter(Listing *listing, Node *node);

/* reductions.c */
Item *spell_reduction(Listing *listing, Node *node);
Item *spell_along_axis(Listing *listing, Node *node);

/* boxes.c */
Item *spell_nms(Listing *listing, Node *node);

/* layers.c */
/* A linear layer, layer norm or RMS norm that ends at this node; otherwise NULL. */
Item *spell_whole_layer(Listing *listing, Node *node);
Item *spell_conv(Listing *listing, Node *node);
Item *spell_pool(Listing *listing, Node *node);
/* In eval mode, where an instance norm that has running statistics computes the same. */
Item *spell_batch_norm(Listing *listing, Node *node, bool as_instance_norm);
Item *spell_normalize(Listing *listing, Node *node);
Item *spell_attention(Listing *listing, Node *node);

/* loops.c */
Item *spell_loop_node(Listing *listing, Node *node);

/* random.c */
Item *spell_random(Listing *listing, Node *node);

/* recurrent.c */
Item *spell_rnn(Listing *listing, Node *node);
/* The part of an LSTM's result that this slice takes; NULL if it slices something else. */
Item *spell_lstm_part(Listing *listing, Node *slice);

#endif
