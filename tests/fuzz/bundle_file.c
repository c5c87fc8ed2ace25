/* Any bytes as each kind of a bundle's file. What is read must have a header that parses. */
#include "proto/bundle_file.h"
#include "proto/util.h"
#include "tests/fuzz/fuzz.h"

enum {
    PIECE_BYTES = 64,
    MOST_BYTES = 1 << 16,
};

static char folder[] = "/tmp/gpuops-fuzz-XXXXXX";

static void remove_folder(void) {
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

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static bool has_folder;
    if (!has_folder)
        REQUIRE((has_folder = mkdtemp(folder) && !atexit(remove_folder)));
    static const char *const names[] = {"a.npz", "a.safetensors", "a.index.json"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        char path[64];
        snprintf(path, sizeof path, "%s/%s", folder, names[i]);
        FILE *file = fopen(path, "we");
        REQUIRE(file && fwrite(data, 1, size, file) == size && !fclose(file));
        read_file(path);
        unlink(path);
    }
    return 0;
}
