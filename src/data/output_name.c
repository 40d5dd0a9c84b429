#include "data/output_name.h"

#include "base/error.h"
#include "data/format.h"
#include "data/picture_file.h"

#include <sys/stat.h>

static const char FORMATS[] =
    "pt2 safetensors npz npy html htm json jsonl ndjson txt zip "                 /* taper's own */
    "pt pth ptl pte bin ckpt pkl pickle joblib onnx ort h5 hdf5 keras pb tflite " /* models */
    "gguf ggml engine trt mlmodel mlpackage msgpack "
    "csv tsv xls xlsx parquet arrow feather mat raw xml yaml yml md pdf svg wav " /* data */
    "tar gz tgz bz2 xz zst so a o dll dylib c h cpp py";                          /* others */

static const struct {
    const char *endings, *advice;
} kinds[] = {
    [OUTPUT_ARRAYS] = {"npz npy safetensors zip",
                       "outputs go in a .npz, .npy or .safetensors file"},
    [OUTPUT_MODEL] = {"pt2 safetensors zip",
                      "a model goes in a .pt2 file, or its weights alone in a "
                      ".safetensors file, for load_state_dict"},
    [OUTPUT_QUANTIZED] = {"pt2 zip",
                          "a quantized model is a new program, so it must be a .pt2 file"},
    [OUTPUT_PAGE] = {"html htm", "the report is an .html page, and --json prints its numbers"},
    [OUTPUT_LOG] = {"jsonl ndjson json txt",
                    "the log has a JSON object on each line, as .jsonl says"},
    [OUTPUT_FOLDER] = {"", "-o names a folder, which gets several files"},
};

void output_check_name(const char *path, OutputKind kind) {
    struct stat status;
    if (!path || name_has_ending(path, kinds[kind].endings) ||
        (stat(path, &status) == 0 && S_ISDIR(status.st_mode)))
        return;
    if (name_has_ending(path, FORMATS) || names_a_picture(path) || names_a_foreign_picture(path))
        reject("%.1000s: taper does not write that format here; %s", path, kinds[kind].advice);
}
