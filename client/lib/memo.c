/* The last request of a program and the last reply of a connection, kept in both forms. */
#include "client/lib/memo.h"

#include "proto/arena.h"
#include "proto/util.h"

#include <string.h>

/* Words that tell one request from another, compared with the last as they overwrite it. */
struct key_writer {
    uint64_t *key;
    size_t words;
    uint64_t difference;
};

static void add_word(struct key_writer *writer, uint64_t word) {
    if (writer->words < MEMO_KEY_WORDS) {
        writer->difference |= writer->key[writer->words] ^ word;
        writer->key[writer->words] = word;
    }
    writer->words++;
}

static void add_text(struct key_writer *writer, const char *text) {
    size_t size = strlen(text) + 1;
    for (size_t at = 0; at < size; at += sizeof(uint64_t)) {
        uint64_t word = 0;
        memcpy(&word, text + at, MIN(sizeof word, size - at));
        add_word(writer, word);
    }
}

static bool add_values(struct key_writer *writer, size_t count, Gpuops__Value **values) {
    add_word(writer, count);
    for (size_t i = 0; i < count; i++) {
        const Gpuops__Value *value = values[i];
        if (value->name[0] || value->place_case == GPUOPS__VALUE__PLACE_DATA ||
            value->place_case == GPUOPS__VALUE__PLACE_PARAMETER)
            return false;
        add_word(writer, value->place_case | value->dtype << 8 | value->n_shape << 16);
        add_word(writer, value->offset);
        add_word(writer, value->room);
        if (value->place_case == GPUOPS__VALUE__PLACE_NAMED)
            add_text(writer, value->named);
        else
            add_word(writer, value->natural);
        for (size_t axis = 0; axis < value->n_shape; axis++)
            add_word(writer, (uint64_t)value->shape[axis]);
    }
    return true;
}

bool memo_pack(struct request_memo *memo, const Gpuops__Request *request) {
    const Gpuops__Run *run = request->run;
    struct key_writer writer = {.key = memo->key};
    size_t last_words = memo->key_words;
    memo->key_words = 0;
    add_word(&writer, run->program);
    add_word(&writer, (uint64_t)request->priority << 32 | request->deadline_ms);
    if (!add_values(&writer, run->n_args, run->args) ||
        !add_values(&writer, run->n_results, run->results) || writer.words > MEMO_KEY_WORDS)
        return false;
    if (writer.difference || writer.words != last_words) {
        if (gpuops__request__get_packed_size(request) > sizeof memo->message)
            return false;
        memo->size = gpuops__request__pack(request, memo->message);
    }
    memo->key_words = writer.words;
    return true;
}

Gpuops__Reply *memo_unpack(struct reply_memo *memo, const uint8_t *message, size_t size) {
    if (size > sizeof memo->message)
        return NULL;
    if (!memo->reply || size != memo->size || memcmp(message, memo->message, size) != 0) {
        struct arena arena;
        arena_init(&arena, memo->unpacked, sizeof memo->unpacked, 0);
        memcpy(memo->message, message, size);
        memo->size = size;
        memo->reply = gpuops__reply__unpack(&arena.allocator, size, memo->message);
    }
    return memo->reply;
}
