#include "pt2/layout.h"

#include "base/text.h"
#include "graph/model.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

enum { HEAD_BYTES = 64 };

static const char LOAD_WEIGHTS[] = "Build the model in Python, load the weights into it, and";
static const char FROM_SOURCE[] = "Take the torch.nn.Module it was made from, and";

static _Noreturn void wrong_kind(const char *kind, const char *first_step) {
    reject("this is %s, not an exported program. %s write one with "
           "torch.export.save(torch.export.export(model.eval(), (example_input,)), \"model.pt2\")",
           kind, first_step);
}

static size_t read_head(const char *path, char *head) {
    int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file < 0)
        fail_with(ERROR_IO, "cannot open it: %s", strerror(errno));
    struct stat status = {0};
    bool is_regular = fstat(file, &status) == 0 && S_ISREG(status.st_mode);
    ssize_t count = is_regular ? read(file, head, HEAD_BYTES) : 0;
    int cause = errno;
    close(file);
    if (!is_regular)
        fail_with(ERROR_IO, "it is %s, and a model must be a regular file",
                  S_ISDIR(status.st_mode) ? "a folder" : "a pipe or device");
    if (count < 0)
        fail_with(ERROR_IO, "cannot read it: %s", strerror(cause));
    return (size_t)count;
}

static bool has_at(const char *head, size_t offset, const char *magic) {
    return memcmp(head + offset, magic, strlen(magic)) == 0;
}

static _Noreturn void explain_other_file(const char *head, const char *problem) {
    if (has_at(head, 0, "PK"))
        damaged("it begins as a zip file, but is cut short or corrupt (%s)", problem);
    if (has_at(head, 0, "version https://git-lfs"))
        reject("this is a Git LFS pointer; fetch the model itself with `git lfs pull`");
    if (has_at(head, 8, "{\""))
        wrong_kind("a safetensors file, which holds only weights", LOAD_WEIGHTS);
    if (head[0] == '\x80' && head[1] >= 2 && head[1] <= 5)
        wrong_kind("a pickle, as torch.save writes for a state_dict or a module", LOAD_WEIGHTS);
    /* A protocol buffer whose first field is a small version number, followed by a later field. */
    if (head[0] == 8 && head[1] > 0 && head[2] && strchr("\x12\x1a\x22\x28\x32\x3a\x42", head[2]))
        wrong_kind("an ONNX model", FROM_SOURCE);
    if (has_at(head, 0, "\177ELF"))
        wrong_kind("compiled code, such as an AOTInductor library", FROM_SOURCE);
    wrong_kind("some other kind of file (it is no zip archive)", FROM_SOURCE);
}

static _Noreturn void explain_other_zip(Archive *archive) {
    if (archive_find_suffix(archive, ".so") || archive_find_suffix(archive, ".wrapper.cpp"))
        wrong_kind("an AOTInductor package, which holds compiled code and no graph", FROM_SOURCE);
    if (archive_enter(archive, "constants.pkl"))
        wrong_kind("a TorchScript file", FROM_SOURCE);
    if (archive_enter(archive, "data.pkl"))
        wrong_kind("a state_dict or module written by torch.save", LOAD_WEIGHTS);
    if (archive_find_suffix(archive, ".npy"))
        wrong_kind("a NumPy .npz file", FROM_SOURCE);
    if (archive_enter(archive, "archive_format"))
        damaged("it has no member 'models/model.json'");
    wrong_kind("some other kind of zip archive", FROM_SOURCE);
}

static MemberNames list_models(Arena *arena, Archive *archive) {
    MemberNames members = archive_list(arena, archive, "models/"), names = {0};
    FOR_EACH (member, members) {
        const char *file = *member + strlen("models/");
        if (string_ends_with(file, ".json"))
            PUSH(arena, names,
                 string_format(arena, "%.*s", (int)(strlen(file) - strlen(".json")), file));
    }
    return names;
}

static Layout layout_of_model(Arena *arena, Archive *archive, const char *name) {
    Layout layout = {archive,
                     string_format(arena, "models/%s.json", name),
                     string_format(arena, "data/weights/%s.pt", name),
                     string_format(arena, "data/constants/%s.pt", name),
                     string_format(arena, "data/sample_inputs/%s.pt", name),
                     "extra/",
                     name};
    if (!archive_has(archive, layout.weights)) {
        layout.weights = string_format(arena, "data/weights/%s_weights_config.json", name);
        layout.constants = string_format(arena, "data/constants/%s_constants_config.json", name);
    }
    return layout;
}

Layouts layout_open_all(Arena *arena, const char *path) {
    char head[HEAD_BYTES] = {0};
    if (!read_head(path, head))
        reject("the file is empty");
    const char *problem;
    Archive *archive = archive_open(arena, path, &problem);
    if (!archive)
        explain_other_file(head, problem);

    Layout flat = {archive,
                   "serialized_exported_program.json",
                   "serialized_state_dict.pt",
                   "serialized_constants.pt",
                   "serialized_example_inputs.pt",
                   "extra_files/",
                   USUAL_MODEL_NAME};
    Layouts layouts = {0};
    MemberNames names = {0};
    if (archive_enter(archive, flat.program)) {
        PUSH(arena, layouts, flat);
        return layouts;
    }
    if (archive_enter(archive, "models/model.json") || archive_enter(archive, "archive_format"))
        names = list_models(arena, archive);
    if (!names.count)
        explain_other_zip(archive);
    archive_require_little_endian(archive);
    FOR_EACH (name, names)
        PUSH(arena, layouts, layout_of_model(arena, archive, *name));
    return layouts;
}

const Layout *layout_find(Layouts layouts, const char *name) {
    if (!name && layouts.count == 1)
        return layouts.items;
    FOR_EACH (layout, layouts)
        if (string_equal(layout->name, name ? name : USUAL_MODEL_NAME))
            return layout;
    return NULL;
}

Layout layout_open(Arena *arena, const char *path, const char *name) {
    Layouts layouts = layout_open_all(arena, path);
    const Layout *found = layout_find(layouts, name);
    if (found)
        return *found;
    const char **names = NEW_ARRAY(arena, const char *, layouts.count);
    for (int i = 0; i < layouts.count; i++)
        names[i] = layouts.items[i].name;
    reject_model_name(arena, name, layouts.count, names);
}
