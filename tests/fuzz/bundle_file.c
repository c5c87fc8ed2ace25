/* Any bytes as the kind of a bundle's file that they start like. What is read must have a header
 * that parses. */
#include "proto/bundle_file.h"
#include "proto/util.h"
#include "tests/fuzz/fuzz.h"

enum {
    PIECE_BYTES = 64,
    MOST_BYTES = 1 << 16,
};

static char folder[] = "/dev/shm/gpuops-fuzz-XXXXXX";

struct path {
    char text[64];
};

static struct path path_of(const char *name) {
    struct path path;
    snprintf(path.text, sizeof path.text, "%s/%s", folder, name);
    return path;
}

static void write_file(const char *name, const void *data, size_t size) {
    FILE *file = fopen(path_of(name).text, "we");
    REQUIRE(file && fwrite(data, 1, size, file) == size && !fclose(file));
}

static void remove_folder(void) {
    unlink(path_of("w").text);
    unlink(path_of("b").text);
    rmdir(folder);
}

static void read_file(const char *path) {
    CLEANUP(bundle_file_close) struct bundle_file file;
    struct error error;
    if (!bundle_file_open(&file, path, &error) || !bundle_file_lay_out(&file, &error))
        return;
    CLEANUP(safetensors_free) struct safetensors parsed;
    if (safetensors_parse(file.header, file.header_bytes, &parsed, &error))
        REQUIRE(parsed.count == file.count && parsed.file_bytes <= file.bytes);
    else
        REQUIRE(error.status == GPUOPS_LIMIT);
    char piece[PIECE_BYTES];
    for (uint64_t done = 0; done < MIN(file.bytes, MOST_BYTES); done += sizeof piece)
        if (!bundle_file_read(&file, piece, MIN(sizeof piece, file.bytes - done), &error))
            return;
}

/* For an index to name. */
static void write_shard(const char *key) {
    struct tensor tensor = {key, {GPUOPS_U8, 1, {0}}, 0};
    char *header;
    size_t size;
    struct error error;
    REQUIRE(safetensors_make_header(&tensor, 1, NULL, &header, &size, &error));
    write_file(key, header, size);
    free(header);
}

int LLVMFuzzerInitialize(int *argc, char ***argv) {
    (void)argc, (void)argv;
    REQUIRE(mkdtemp(folder) && !atexit(remove_folder));
    write_shard("w");
    write_shard("b");
    return 0;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    uint8_t first = size ? data[0] : 0;
    const char *name = first == 'P' ? "a.npz" : first == '{' ? "a.index.json" : "a.safetensors";
    write_file(name, data, size);
    read_file(path_of(name).text);
    unlink(path_of(name).text);
    return 0;
}
