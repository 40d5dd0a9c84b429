/* A folder of pictures, which are in a folder for each class if they have labels. */
#ifndef TAPER_DATA_FOLDER_H
#define TAPER_DATA_FOLDER_H

#include "data/dataset.h"

typedef struct {
    const char *name;
    int64_t picture_count; /* those in folders below it too */
} ClassFolder;

/* Everything is in the byte order of its name, so that no result depends on the file system. */
typedef struct {
    const char *path;
    LIST(ClassFolder) classes;
    LIST(PictureFile) pictures; /* class by class */
    int64_t loose_count;        /* of those, how many are in no class folder */
    bool takes_loose;
    int64_t other_count; /* files that are left out, not counting hidden ones */
    const char *first_other;
} Folder;

/* Takes the files that are named as pictures, and opens none of those. Only with `takes_loose` are
 * those outside any class folder among them. Rejects a picture that it would leave out of a class,
 * and folders that are splits, such as train and val. */
Folder *folder_list(Arena *arena, const char *path, bool takes_loose);

/* Gives each class folder the index of its name among the model's `count` classes. With no `names`,
 * the folders are the classes in order. Rejects folders that leave anything to guess, and ends the
 * message with `advice`. */
const int64_t *folder_match(Arena *arena, const Folder *folder, int64_t count,
                            const char *const *names, const char *advice);

/* `sample` is the model's input for one picture. Without `indices` there are no labels. The
 * folder must outlive the result. */
Dataset *dataset_of_folder(Arena *arena, const Folder *folder, const int64_t *indices,
                           const Tensor *sample, const PictureLayout *layout);

#endif
