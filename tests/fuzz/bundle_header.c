/* Any text as a bundle's header. One that is accepted lies within its bytes, and is then called. */
#include "server/plan/bundle_header.h"
#include "proto/safetensors.h"
#include "server/plan/language/expr.h"
#include "tests/fuzz/fuzz.h"

static void call(const struct bundle_header *header) {
    static const char text[] = "call(f, x)";
    struct expression *expression;
    struct error error;
    REQUIRE(expression_parse(text, strlen(text), &expression, &error));
    struct argument arguments[] = {
        {.bundle = &header->bundle, .type = {GPUOPS_U8, 1, {(int64_t)header->aligned_bytes}}},
        {.type = {GPUOPS_F32, 2, {3, 2}}}};
    struct plan *plan;
    if (plan_make(expression, &(struct plan_request){.arguments = arguments}, &plan, &error))
        plan_free(plan);
    expression_free(expression);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    size_t bytes = SAFETENSORS_LENGTH_BYTES + size;
    CLEANUP(free_pointer) char *text = calloc(bytes, 1);
    memcpy(text + SAFETENSORS_LENGTH_BYTES, data, size);
    CLEANUP(safetensors_free) struct safetensors file;
    struct bundle_header *header;
    struct error error;
    if (!safetensors_parse(text, bytes, &file, &error) ||
        !bundle_header_parse(text, bytes, file.file_bytes, &header, &error))
        return 0; // NOLINT(clang-analyzer-unix.Malloc): it does not see CLEANUP
    for (size_t i = 0; i < header->bundle.member_count; i++) {
        const struct member *member = &header->bundle.members[i];
        uint64_t length = array_type_bytes(&member->type);
        REQUIRE(member->offset % BUNDLE_ALIGNMENT == 0);
        REQUIRE(member->offset + length <= header->aligned_bytes);
        REQUIRE(member->file_offset + length <= header->file_bytes);
        REQUIRE(bundle_find(&header->bundle, member->key, &error) == member);
    }
    call(header);
    cached_drop(header);
    return 0;
}
