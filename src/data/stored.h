/* What the readers share: numbers and arrays as files store them. */
#ifndef TAPER_DATA_STORED_H
#define TAPER_DATA_STORED_H

#include "base/file.h"
#include "base/tensor.h"

enum { STREAM_CHUNK_BYTES = 1 << 20 };

typedef struct {
    const char *name;
    Tensor tensor;    /* without data for as long as that stays in the file */
    bool is_unsigned; /* uint16 to uint64, which the tensor takes for signed */
    bool big_endian, column_major;
    bool is_taken; /* by array_file_take */
    int file;
    int64_t offset;          /* of the data, in bytes */
    uint32_t checksum;       /* of the values, whatever holds them */
    uint32_t entry_checksum; /* of all its entry in a .npz file; otherwise the same */
} StoredArray;

typedef LIST(StoredArray) StoredArrays;

uint64_t stored_number(const void *at, int width_bytes, bool big_endian);
/* Exactly that many bytes, or a failure. Threads may share the descriptor. */
void stored_read(int file, int64_t offset, int64_t bytes, void *destination);

/* Rejects data of another size than the tensor's. */
void stored_check_size(Arena *arena, const Tensor *tensor, uint64_t bytes);
/* Gives data to a tensor that has its dtype and shape, and rejects `bytes` of another size. They
 * are used in place where their alignment allows. */
void stored_attach(Arena *arena, Tensor *tensor, Bytes bytes, bool big_endian);

/* npy_parse in two parts, which take unsigned dtypes too. The first needs only the file's opening,
 * and the second gives the tensor its data, little-endian and row-major. */
StoredArray npy_describe(Arena *arena, Bytes bytes);
void npy_attach(Arena *arena, StoredArray *array, Bytes whole);

#endif
