/* Opening, creating and putting collections, and what other requests see of them. */
#include "server/requests/collections.h"

#include <inttypes.h>
#include <stdio.h>

/* What is wrong with a column's name, or null. It must do as a variable of a filter. */
static const char *name_mistake(const Gpuops__OpenCollection *open, size_t index) {
    static const char *const reserved[] = {"score", "pi",    "e",    "nan",     "inf", "_",
                                           "True",  "False", "None", "newaxis", "np"};
    const char *name = open->columns[index]->name;
    if (!name_is_valid(name) || strpbrk(name, ".-:") || (name[0] >= '0' && name[0] <= '9'))
        return "needs a name of 1 to 64 letters, digits and '_', with no digit first";
    bool is_reserved = !strncmp(name, "__", 2);
    for (size_t i = 0; i < COUNT_OF(reserved); i++)
        is_reserved |= !strcmp(name, reserved[i]);
    if (is_reserved)
        return "has a name that means something else in a search";
    for (size_t i = 0; i < index; i++)
        if (!strcmp(name, open->columns[i]->name))
            return "is given twice";
    return NULL;
}

/* With no rows. */
static bool column_type(const Gpuops__Column *column, struct array_type *type,
                        struct error *error) {
    int64_t shape[GPUOPS_MAX_RANK] = {1};
    if (column->n_shape >= GPUOPS_MAX_RANK)
        return fail(error, GPUOPS_LIMIT, "a column's values have at most %d axes",
                    GPUOPS_MAX_RANK - 1);
    for (size_t axis = 0; axis < column->n_shape; axis++)
        shape[axis + 1] = column->shape[axis];
    if (!array_type_init(type, column->dtype, column->n_shape + 1, shape, error))
        return false;
    type->shape[0] = 0;
    return true;
}

static bool check_column(const Gpuops__OpenCollection *open, size_t index, struct error *error) {
    const Gpuops__Column *column = open->columns[index];
    const char *mistake = name_mistake(open, index);
    struct array_type type;
    if (mistake)
        return fail(error, GPUOPS_INVALID, "the column '%.100s' %s", column->name, mistake);
    if (!column_type(column, &type, error))
        return false;
    if (!bytes_per_row(&type))
        return fail(error, GPUOPS_INVALID, "the column '%s' would hold nothing", column->name);
    if (column->is_text && (type.dtype != GPUOPS_U8 || type.rank != 2))
        return fail(error, GPUOPS_INVALID, "the text column '%s' must be u8 with one length",
                    column->name);
    int most = index ? MAX_TEXT_BYTES : MAX_KEY_BYTES;
    if (column->is_text && type.shape[1] > most)
        return fail(error, GPUOPS_LIMIT, "the column '%s' may hold at most %d bytes of text",
                    column->name, most);
    return index || column->is_text || (type.rank == 1 && dtype_is_integer(type.dtype)) ||
           fail(error, GPUOPS_INVALID, "the key '%s' must be an integer or text", column->name);
}

struct column_text describe_column(const struct array_type *type, bool is_text) {
    struct column_text made;
    if (is_text)
        snprintf(made.text, sizeof made.text, "S%" PRId64, type->shape[1]);
    else
        snprintf(made.text, sizeof made.text, "%s%s%s", dtype_name(type->dtype),
                 type->rank > 1 ? " of shape " : "",
                 type->rank > 1 ? shape_text(type->rank - 1, type->shape + 1).text : "");
    return made;
}

static bool check_same_columns(const Gpuops__OpenCollection *open,
                               const struct collection *collection, struct error *error) {
    const struct schema *schema = &collection->schema;
    const char *name = collection->head->key.name;
    for (size_t i = 0; i < open->n_columns; i++) {
        const Gpuops__Column *column = open->columns[i];
        int found = collection_find_column(collection, column->name, error);
        if (found < 0)
            return fail(error, GPUOPS_EXISTS, "@%s exists already, and has no column '%s'", name,
                        column->name);
        struct array_type wanted, has = collection->columns[found]->contents.type;
        bool is_text = schema->columns[found].is_text;
        has.shape[0] = 0;
        if (!column_type(column, &wanted, error))
            return false;
        if (!array_type_equal(&wanted, &has) || is_text != !!column->is_text)
            return fail(error, GPUOPS_EXISTS, "@%s exists already, and its '%s' is %s, not %s",
                        name, column->name, describe_column(&has, is_text).text,
                        describe_column(&wanted, column->is_text).text);
        if (!i && found)
            return fail(error, GPUOPS_EXISTS, "@%s exists already, and its key is '%s'", name,
                        schema->columns[0].name);
    }
    return !open->n_columns || open->n_columns == schema->column_count ||
           fail(error, GPUOPS_EXISTS, "@%s exists already, with %" PRIu64 " columns, not %zu", name,
                schema->column_count, open->n_columns);
}

/* The reply is packed after the collection may have gone, so it has its own copy of everything. */
static bool reply_with_columns(struct request *request, const struct collection *collection) {
    struct described {
        Gpuops__Column message;
        struct array_type type;
        char name[MAX_NAME_LENGTH + 1];
    };
    size_t count = collection->schema.column_count;
    struct described *all = request_alloc(request, count, sizeof *all);
    Gpuops__Column **list = request_alloc(request, count, sizeof *list);
    if (!all || !list)
        return false;
    for (size_t i = 0; i < count; i++) {
        all[i].type = collection->columns[i]->contents.type;
        list[i] = &all[i].message;
        gpuops__column__init(list[i]);
        list[i]->name = memcpy(all[i].name, collection->schema.columns[i].name, MAX_NAME_LENGTH);
        list[i]->dtype = (Gpuops__Dtype)all[i].type.dtype;
        list[i]->n_shape = all[i].type.rank - 1;
        list[i]->shape = all[i].type.shape + 1;
        list[i]->is_text = collection->schema.columns[i].is_text != 0;
    }
    request->reply.n_columns = count;
    request->reply.columns = list;
    request->reply.record_count = collection_length(collection);
    return true;
}

static enum job_state open_existing(struct job *job, const struct entry *head) {
    struct request *request = request_of(job);
    const Gpuops__OpenCollection *open = request->message->open_collection;
    const struct collection *collection = entry_collection(head, &job->error);
    if (collection && open->temporary && !head->contents.temporary)
        return job_fail(job, GPUOPS_EXISTS, "@%s exists already, and is not temporary",
                        head->key.name);
    if (collection && check_same_columns(open, collection, &job->error))
        reply_with_columns(request, collection);
    return JOB_DONE;
}

enum job_state lock_for_columns(struct job *job, const char *name, Gpuops__Value *const *values,
                                size_t count, job_stage *then) {
    struct request *request = request_of(job);
    if (count > MAX_COLUMNS)
        return job_fail(job, GPUOPS_LIMIT, "a collection has at most %d columns, not %zu",
                        MAX_COLUMNS, count);
    if (!named_begin(request, COLLECTION_TARGETS, count) ||
        !transaction_add_write(job->transaction, name, false))
        return request_restart_or_fail(request);
    named_add_reads(request, values, count);
    return transaction_lock(job->transaction, then);
}

static enum job_state finish_putting(struct job *job) {
    const Gpuops__PutCollection *put = request_of(job)->message->put_collection;
    store_release_arrays(request_of(job), put->values, put->n_values);
    return put->no_sync ? JOB_DONE : transaction_await_disk(job->transaction, job_succeed);
}

static enum job_state finish_creating(struct job *job) {
    struct request *request = request_of(job);
    return reply_with_columns(request, job->transaction->updates[0].entry->collection) &&
                   !request->message->open_collection->no_sync
               ? transaction_await_disk(job->transaction, job_succeed)
               : JOB_DONE;
}

/* With the head locked, and the sources of the columns' targets set. */
static enum job_state put_columns(struct job *job, const Gpuops__OpenCollection *wanted,
                                  uint32_t given_up, job_stage *then) {
    struct request *request = request_of(job);
    struct transaction *transaction = job->transaction;
    struct target *head = &transaction->targets[0];
    const struct entry *old = catalog_find(transaction->catalog, &head->key, &(struct error){0});
    if (old && !entry_collection(old, &job->error))
        return JOB_DONE;
    size_t count = MAX(wanted->n_columns, old ? old->collection->schema.column_count : 0);
    const struct array_type *keys = &head[1].source.type;
    struct array_type piece = key_match_piece_type(keys, keys->shape[0]);
    struct array_type type = {GPUOPS_I64, 1, {SCHEMA_BYTES / sizeof(int64_t)}};
    struct array_type flags = {GPUOPS_BOOL, 1, {COLLECTION_TARGETS}};
    struct key_match *match = request_alloc(request, 1, sizeof *match);
    if (!match || !request_staged_array(request, &piece, &match->piece) ||
        !request_staged_array(request, &type, &head->source) ||
        !request_staged_array(request, &flags, &transaction->out_of_range) ||
        !transaction_find_columns(transaction, count, true))
        return request_restart_or_fail(request);
    struct schema *schema =
        memset((void *)(uintptr_t)array_address(&head->source), 0, SCHEMA_BYTES);
    schema->format = COLLECTION_FORMAT;
    schema->column_count = wanted->n_columns;
    for (size_t i = 0; i < wanted->n_columns; i++) {
        const Gpuops__Column *column = wanted->columns[i];
        memcpy(schema->columns[i].name, column->name, strlen(column->name));
        schema->columns[i].is_text = head[i + 1].is_text = column->is_text != 0;
        head[i + 1].column = column->name;
    }
    head->temporary = wanted->temporary;
    if (!transaction_put_collection(transaction, given_up)) {
        request_block_on_memory(request);
        return request_restart_or_fail(request);
    }
    match->action = KEYS_PUT;
    match->then = then;
    return transaction_match_keys(transaction, match);
}

static enum job_state create(struct job *job) {
    const Gpuops__OpenCollection *open = request_of(job)->message->open_collection;
    struct target *head = &job->transaction->targets[0];
    const struct entry *existing =
        catalog_find(job->transaction->catalog, &head->key, &(struct error){0});
    if (existing)
        return open_existing(job, existing);
    for (size_t i = 0; i < open->n_columns; i++)
        if (!column_type(open->columns[i], &head[i + 1].source.type, &job->error))
            return JOB_DONE;
    return put_columns(job, open, 0, finish_creating);
}

static bool check_length(const struct target *columns, size_t index, const char *name,
                         struct error *error) {
    const struct array_type *type = &columns[index].source.type;
    if (!type->rank || type->shape[0] != columns[0].source.type.shape[0])
        return fail(error, GPUOPS_INVALID,
                    "the column '%.100s' needs a row for each key, not shape %s", name,
                    shape_text(type->rank, type->shape).text);
    return type->shape[0] <= MAX_INDEXED_ROWS ||
           fail(error, GPUOPS_LIMIT, "a collection has at most %d rows", MAX_INDEXED_ROWS);
}

static enum job_state start_put(struct job *job) {
    const Gpuops__PutCollection *put = request_of(job)->message->put_collection;
    struct target *targets = job->transaction->targets + 1;
    Gpuops__Column columns[MAX_COLUMNS], *list[MAX_COLUMNS];
    Gpuops__OpenCollection wanted = {
        .n_columns = put->n_values, .columns = list, .temporary = put->temporary};
    uint32_t given_up = 0;
    for (size_t i = 0; i < put->n_values; i++) {
        const Gpuops__Value *value = put->values[i];
        struct array_type *type = &targets[i].source.type;
        if (!request_array(request_of(job), value, &targets[i].source) ||
            !check_length(targets, i, value->name, &job->error))
            return request_restart_or_fail(request_of(job));
        columns[i] = (Gpuops__Column){.name = value->name,
                                      .dtype = (Gpuops__Dtype)type->dtype,
                                      .n_shape = type->rank - 1,
                                      .shape = type->shape + 1,
                                      .is_text = put->is_text[i]};
        list[i] = &columns[i];
        if (!check_column(&wanted, i, &job->error))
            return JOB_DONE;
        given_up |= (uint32_t)(value->place_case == GPUOPS__VALUE__PLACE_ARRAY) << i;
    }
    return put_columns(job, &wanted, given_up, finish_putting);
}

enum job_state handle_put_collection(struct job *job) {
    const Gpuops__PutCollection *put = request_of(job)->message->put_collection;
    if (!put->n_values || put->n_is_text != put->n_values)
        return job_fail(job, GPUOPS_INVALID,
                        "a collection needs a key, and an is_text for each column");
    return lock_for_columns(job, put->named, put->values, put->n_values, start_put);
}

enum job_state handle_open_collection(struct job *job) {
    struct request *request = request_of(job);
    const Gpuops__OpenCollection *open = request->message->open_collection;
    if (open->n_columns > MAX_COLUMNS)
        return job_fail(job, GPUOPS_LIMIT, "a collection has at most %d columns, not %zu",
                        MAX_COLUMNS, open->n_columns);
    for (size_t i = 0; i < open->n_columns; i++)
        if (!check_column(open, i, &job->error))
            return JOB_DONE;
    const struct entry *head = catalog_find_readable(
        request->client->server->catalog, &request->client->who, open->named, &job->error);
    if (head)
        return open_existing(job, head);
    if (!open->n_columns)
        return JOB_DONE;
    job->error.status = GPUOPS_OK;
    return named_lock(job, open->named, false, create);
}

/* Reading */

bool request_column(struct request *request, const struct collection *collection, size_t column,
                    struct array *array) {
    const struct contents *contents = &collection->columns[column]->contents;
    *array =
        (struct array){.buffer = version_read(contents->version, request->client->account, false),
                       .type = contents->type};
    return array->buffer ? request_keep(request, array->buffer)
                         : fail_no_memory(&request->job.error);
}

const struct collection *request_collection(struct request *request, const char *name) {
    const struct entry *head = request_readable_name(request, name);
    return head ? entry_collection(head, &request->job.error) : NULL;
}
