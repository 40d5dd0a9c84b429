/* Parameters, buffers and constant tensors. Their bytes stay in the file until they are needed. */
#ifndef TAPER_GRAPH_WEIGHT_H
#define TAPER_GRAPH_WEIGHT_H

#include "base/tensor.h"

/* Bytes that one or several weights view. */
typedef struct Storage {
    int64_t bytes;
    /* Fills `destination` with all the bytes, or fails. Any thread may call it at any time. */
    void (*read)(const struct Storage *storage, void *destination);
    void *source;
    /* The same for some of the bytes, so that many weights in one storage cost no more than in
     * their own. NULL where reading all is cheap. */
    void (*read_part)(const struct Storage *storage, int64_t offset, int64_t bytes,
                      void *destination);
    const char *text; /* how a graph's text stated the values, if one did */
    bool has_checksum;
    uint32_t checksum; /* as its archive records it, so known without reading */
} Storage;

typedef enum { WEIGHT_PARAMETER, WEIGHT_BUFFER, WEIGHT_CONSTANT } WeightRole;

typedef struct {
    const char *name;
    WeightRole role;
    DType dtype;
    int rank;
    int64_t shape[MAX_RANK];
    int64_t strides[MAX_RANK], offset; /* in elements */
    const Storage *storage;
    bool fixed;    /* a parameter that was exported with requires_grad off */
    bool unlisted; /* state_dict() leaves it out: a constant, or a buffer that is not persistent */
    const char *part_of; /* the name of the tensor subclass that holds it, or NULL */
    /* If not NULL, the dense values, which programs read and update where they lie, not in a copy.
     */
    void *live;
    bool is_shared;  /* several methods have it (compile/methods.h) */
    bool is_written; /* by one of those, so it is state even where a graph only reads it */
} Weight;

/* Rejects a weight that reaches outside its storage. */
void weight_check(const Weight *weight);
/* The byte of its storage after its last, or 0 if it is empty. */
int64_t weight_end(const Weight *weight);
/* Whether their ranges of one storage meet. Views that interleave count, too. */
bool weights_overlap(const Weight *a, const Weight *b);
/* A parameter that views the tensor's data, which must outlive it. */
Weight *weight_of_tensor(Arena *arena, const char *name, const Tensor *tensor);
/* The same weight in a row-major storage of its own, which reads the old one only when it is read
 * and serves one thread at a time. */
Weight *weight_made_dense(Arena *arena, const Weight *weight);
/* A dense copy of its values. */
Tensor weight_read(Arena *arena, const Weight *weight);
/* The same into the caller's memory. Nothing stays in `arena`. */
void weight_read_into(Arena *arena, const Weight *weight, void *destination);

#endif
