#include "data/decoders.h"

#include "base/error.h"
#include "base/integer.h"

#include <gif_lib.h>
#include <string.h>

static int on_read(GifFileType *gif, GifByteType *destination, int count) {
    Bytes *unread = gif->UserData;
    size_t size = (size_t)min_int(count, (int64_t)unread->size);
    memcpy(destination, unread->data, size);
    *unread = (Bytes){unread->data + size, unread->size - size};
    return (int)size;
}

static void release_decoder(void *gif) {
    DGifCloseFile(gif, NULL);
}

static _Noreturn void reject_picture(int code) {
    const char *cause = code == D_GIF_ERR_READ_FAILED ? "it is cut short" : GifErrorString(code);
    reject("the GIF picture cannot be read (%s)", cause ? cause : "it is damaged");
}

static void require(const GifFileType *gif, int status) {
    if (status == GIF_ERROR)
        reject_picture(gif->Error);
}

/* Returns the index of the colour that lies around the frame: its transparent one, as in Pillow. */
static int find_first_frame(GifFileType *gif) {
    GraphicsControlBlock control = {.TransparentColor = NO_TRANSPARENT_COLOR};
    for (;;) {
        GifRecordType record;
        require(gif, DGifGetRecordType(gif, &record));
        if (record == IMAGE_DESC_RECORD_TYPE)
            break;
        if (record != EXTENSION_RECORD_TYPE)
            reject_picture(D_GIF_ERR_NO_IMAG_DSCR);
        int code;
        GifByteType *block;
        require(gif, DGifGetExtension(gif, &code, &block));
        if (block && code == GRAPHICS_EXT_FUNC_CODE)
            DGifExtensionToGCB(block[0], block + 1, &control);
        while (block)
            require(gif, DGifGetExtensionNext(gif, &block));
    }
    require(gif, DGifGetImageDesc(gif));
    return (int)max_int(control.TransparentColor, 0);
}

static void read_frame(GifFileType *gif, Picture indices) {
    static const struct { int first, step; } passes[] = {{0, 1}, {0, 8}, {4, 8}, {2, 4}, {1, 2}};
    const GifImageDesc *frame = &gif->Image;
    uint8_t *corner = indices.pixels + frame->Top * indices.width + frame->Left;
    for (int i = frame->Interlace; i < (frame->Interlace ? COUNT_OF(passes) : 1); i++)
        for (int y = passes[i].first; y < frame->Height; y += passes[i].step)
            require(gif, DGifGetLine(gif, corner + y * indices.width, frame->Width));
}

Decoded decode_gif(Arena *arena, Bytes bytes) {
    Arena *scratch = arena_create(arena);
    int code;
    GifFileType *gif = DGifOpen(arena_copy(scratch, &bytes, 1, sizeof bytes), on_read, &code);
    if (!gif)
        reject_picture(code);
    arena_defer(scratch, release_decoder, gif);
    int background = find_first_frame(gif);
    const GifImageDesc *frame = &gif->Image;
    const ColorMapObject *palette = frame->ColorMap ? frame->ColorMap : gif->SColorMap;
    if (!palette)
        reject_picture(D_GIF_ERR_NO_COLOR_MAP);
    picture_check_size(frame->Width, frame->Height);
    Picture indices = picture_create(scratch, max_int(gif->SWidth, frame->Left + frame->Width),
                                     max_int(gif->SHeight, frame->Top + frame->Height), 1);
    int64_t area = indices.width * indices.height;
    memset(indices.pixels, background, (size_t)area);
    read_frame(gif, indices);

    Picture picture = picture_create(arena, indices.width, indices.height, 3);
    for (int64_t i = 0; i < area; i++)
        if (indices.pixels[i] < palette->ColorCount)
            memcpy(picture.pixels + 3 * i, &palette->Colors[indices.pixels[i]], 3);
    arena_free(scratch);
    return (Decoded){.picture = picture};
}
