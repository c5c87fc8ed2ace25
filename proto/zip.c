/* The records are those of PKWARE's APPNOTE.TXT, section 4.3. */
#include "proto/zip.h"

#include "proto/util.h"

#include <errno.h>
#include <zlib.h>

enum {
    END_BYTES = 22,
    LOCATOR_BYTES = 20,
    END64_BYTES = 56,
    ENTRY_BYTES = 46,
    LOCAL_BYTES = 30,
    ZIP64_FIELD = 1,
    ENCRYPTED_FLAG = 1,
    METHOD_STORED = 0,
    INPUT_BYTES = 64 << 10,
};

static uint64_t number_at(const uint8_t *bytes, size_t size) {
    uint64_t number = 0;
    memcpy(&number, bytes, size);
    return number;
}

static bool fail_damaged(struct error *error) {
    return fail(error, GPUOPS_INVALID,
                "this is not a whole .npz file: copy it again, or write it with numpy.savez");
}

static bool seek(FILE *file, uint64_t offset) {
    return offset <= INT64_MAX && fseeko(file, (off_t)offset, SEEK_SET) == 0;
}

static bool read_record(FILE *file, const char *signature, uint8_t *record, size_t size) {
    return fread(record, size, 1, file) == 1 && !memcmp(record, signature, strlen(signature));
}

/* Leaves the archive at its directory. The end record is followed only by a comment. */
static bool find_directory(FILE *archive, uint64_t *count) {
    uint8_t tail[LOCATOR_BYTES + END_BYTES + UINT16_MAX], end64[END64_BYTES];
    off_t size = fseeko(archive, 0, SEEK_END) == 0 ? ftello(archive) : 0;
    size_t length = (size_t)MIN(size, (off_t)sizeof tail);
    if (size < END_BYTES || !seek(archive, (uint64_t)size - length) ||
        fread(tail, length, 1, archive) != 1)
        return false;
    const uint8_t *end = tail + length - END_BYTES;
    for (; memcmp(end, "PK\5\6", 4) != 0; end--)
        if (end == tail)
            return false;
    *count = number_at(end + 10, 2);
    if (end - tail < LOCATOR_BYTES || memcmp(end - LOCATOR_BYTES, "PK\6\7", 4) != 0)
        return seek(archive, number_at(end + 16, 4));
    if (!seek(archive, number_at(end - LOCATOR_BYTES + 8, 8)) ||
        !read_record(archive, "PK\6\6", end64, sizeof end64))
        return false;
    *count = number_at(end64 + 32, 8);
    return seek(archive, number_at(end64 + 48, 8));
}

/* Each number that is too large for its place in the entry follows in an extra field. */
static void widen(struct zip_member *member, const uint8_t *extra, size_t size) {
    uint64_t *numbers[] = {&member->bytes, &member->stored_bytes, &member->offset};
    for (size_t at = 0, end; at + 4 <= size; at = end) {
        end = MIN(at + 4 + number_at(extra + at + 2, 2), size);
        if (number_at(extra + at, 2) != ZIP64_FIELD)
            continue;
        at += 4;
        for (size_t i = 0; i < COUNT_OF(numbers) && at + 8 <= end; i++)
            if (*numbers[i] == UINT32_MAX) {
                *numbers[i] = number_at(extra + at, 8);
                at += 8;
            }
    }
}

static bool visit_entry(FILE *archive, zip_visitor *visit, void *context, struct error *error) {
    uint8_t entry[ENTRY_BYTES];
    if (!read_record(archive, "PK\1\2", entry, sizeof entry))
        return fail_damaged(error);
    size_t name_bytes = number_at(entry + 28, 2), extra_bytes = number_at(entry + 30, 2);
    size_t rest = name_bytes + extra_bytes + number_at(entry + 32, 2);
    CLEANUP(free_pointer) char *name = malloc(rest + 1);
    if (!name)
        return fail_no_memory(error);
    if (fread(name, 1, rest, archive) != rest || memchr(name, 0, name_bytes))
        return fail_damaged(error);
    uint64_t method = number_at(entry + 10, 2);
    if (entry[8] & ENCRYPTED_FLAG || (method != METHOD_STORED && method != Z_DEFLATED))
        return fail(error, GPUOPS_UNSUPPORTED,
                    "the archive is encrypted, or compressed in a way that NumPy does not write");
    struct zip_member member = {.offset = number_at(entry + 42, 4),
                                .stored_bytes = number_at(entry + 20, 4),
                                .bytes = number_at(entry + 24, 4),
                                .crc = (uint32_t)number_at(entry + 16, 4),
                                .is_deflated = method == Z_DEFLATED};
    widen(&member, (const uint8_t *)name + name_bytes, extra_bytes);
    name[name_bytes] = '\0';
    off_t next = ftello(archive);
    return visit(context, name, &member, error) &&
           (seek(archive, (uint64_t)next) || fail_damaged(error));
}

bool zip_list(FILE *archive, zip_visitor *visit, void *context, struct error *error) {
    uint64_t count;
    if (!find_directory(archive, &count))
        return fail_damaged(error);
    while (count--)
        if (!visit_entry(archive, visit, context, error))
            return false;
    return true;
}

struct stream {
    FILE *archive;
    struct zip_member left; /* its sizes count down */
    uint32_t crc;
    z_stream inflater;
    uint8_t input[INPUT_BYTES];
};

static size_t read_stored(struct stream *stream, void *buffer, size_t size) {
    size = fread(buffer, 1, MIN(size, stream->left.stored_bytes), stream->archive);
    stream->left.stored_bytes -= size;
    return size;
}

static size_t read_deflated(struct stream *stream, void *buffer, size_t size) {
    z_stream *inflater = &stream->inflater;
    inflater->next_out = buffer;
    inflater->avail_out = (uInt)size;
    do {
        if (!inflater->avail_in) {
            inflater->next_in = stream->input;
            inflater->avail_in = (uInt)read_stored(stream, stream->input, sizeof stream->input);
        }
    } while (inflate(inflater, Z_NO_FLUSH) == Z_OK && inflater->avail_out);
    return size - inflater->avail_out;
}

static ssize_t read_stream(void *cookie, char *buffer, size_t size) {
    struct stream *stream = cookie;
    if (!(size = MIN(MIN(size, stream->left.bytes), INT32_MAX)))
        return 0;
    size_t got = (stream->left.is_deflated ? read_deflated : read_stored)(stream, buffer, size);
    stream->crc = (uint32_t)crc32(stream->crc, (const Bytef *)buffer, (uInt)got);
    stream->left.bytes -= got;
    if (got == size && (stream->left.bytes || stream->crc == stream->left.crc))
        return (ssize_t)got;
    stream->left.stored_bytes = stream->inflater.avail_in = 0;
    stream->left.bytes = UINT64_MAX; /* so that later reads fail too */
    errno = EBADMSG;
    return -1;
}

static int close_stream(void *cookie) {
    inflateEnd(&((struct stream *)cookie)->inflater);
    free(cookie);
    return 0;
}

FILE *zip_open_member(FILE *archive, const struct zip_member *member, struct error *error) {
    uint8_t local[LOCAL_BYTES];
    if (!seek(archive, member->offset) || !read_record(archive, "PK\3\4", local, sizeof local) ||
        fseeko(archive, (off_t)(number_at(local + 26, 2) + number_at(local + 28, 2)), SEEK_CUR)) {
        (void)fail_damaged(error);
        return NULL;
    }
    struct stream *stream = calloc(1, sizeof *stream);
    FILE *file = NULL;
    if (stream && inflateInit2(&stream->inflater, -MAX_WBITS) == Z_OK) {
        stream->archive = archive;
        stream->left = *member;
        file = fopencookie(stream, "r",
                           (cookie_io_functions_t){.read = read_stream, .close = close_stream});
    }
    if (!file) {
        if (stream)
            close_stream(stream);
        (void)fail_no_memory(error);
    }
    return file;
}
