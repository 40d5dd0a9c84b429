/* What emulated kernels, which are C++, share with the stand-in driver that runs them. */
#ifndef TAPER_TESTS_STAND_IN_EMULATED_H
#define TAPER_TESTS_STAND_IN_EMULATED_H

typedef enum {
    OPERANDS_F32,
    OPERANDS_F16,
    OPERANDS_BF16,
    OPERANDS_I8,
    OPERANDS_U8_I8
} EmulatedOperands;

typedef enum { KIND_MMA, KIND_MFMA, KIND_WMMA, KIND_WMMA_4 } EmulatedKind;

typedef struct {
    EmulatedKind kind;
    EmulatedOperands operands;
    int m, n, k;
    int flushes; /* takes subnormal operands of 16 bits for zeros */
} EmulatedMatrix;

/* Each module has one, named `emulated`, which the driver fills in. */
typedef struct {
    struct {
        unsigned x;
    } thread, block;
    unsigned char *shared; /* the block's dynamic shared memory */
    void (*barrier)(void);
    unsigned (*shuffle)(unsigned value, int from_lane);
    void (*multiply)(EmulatedMatrix shape, void *d, const void *a, const void *b);
    void (*copy_start)(void *shared, const void *global, int exists, int size);
    void (*copy_commit)(void);
    void (*copy_wait)(int groups);
    void (*load_matrices)(unsigned *to, const void *row, int count, int transposes);
    void (*cluster_barrier)(void);
    unsigned char *(*in_block)(unsigned char *place, unsigned block);
    void (*await_launch)(void);
    void (*count)(const void *site, const void *address, int bytes);
} Emulated;

/* For a kernel NAME, a module has one of these named about_NAME. */
typedef struct {
    void (*run)(const long long *arguments);
    const char
        *signature; /* a letter for each parameter: p for a pointer, or its bytes as a digit */
    char *shared_start, *shared_end;
} EmulatedKernel;

#endif
