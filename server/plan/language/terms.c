/* Keeps the terms of an expression, each once, and the names that stand for them. */
#include "server/plan/language/function.h"
#include "server/plan/language/parser.h"

static uint64_t text_hash(struct word text) {
    uint64_t hash = 0;
    for (int i = 0; i < text.length; i++)
        hash = hash_word(hash, (uint8_t)text.start[i]);
    return hash;
}

static uint64_t literal_hash(struct value literal) {
    uint64_t hash = 0;
    if (literal.kind == VALUE_TEXT)
        hash = text_hash(word_of(literal.text));
    else if (literal.kind == VALUE_REAL)
        memcpy(&hash, &literal.real, sizeof hash);
    else if (literal.kind == VALUE_DTYPE)
        hash = literal.dtype;
    else if (value_is_weak(literal))
        hash = (uint64_t)literal.integer;
    return hash;
}

static bool literal_equal(struct value a, struct value b) {
    if (a.kind != b.kind)
        return false;
    if (a.kind == VALUE_TEXT)
        return !strcmp(a.text, b.text);
    return a.kind == VALUE_INTEGER ? a.integer == b.integer : literal_hash(a) == literal_hash(b);
}

static bool term_equal(const struct term *a, const struct term *b) {
    if (a->kind != b->kind || a->number != b->number || a->width != b->width ||
        a->function != b->function || a->child_count != b->child_count)
        return false;
    for (uint32_t i = 0; i < a->child_count; i++)
        if (a->children[i] != b->children[i])
            return false;
    return literal_equal(a->literal, b->literal);
}

static struct term *intern(struct parser *parser, struct term term) {
    uint64_t hash = hash_word(hash_word(term.kind, literal_hash(term.literal)), term.number);
    hash = hash_word(hash, (uintptr_t)term.function);
    for (uint32_t i = 0; i < term.child_count; i++)
        hash = hash_word(hash, term.children[i]->index);
    struct term **bucket = &parser->buckets[hash % parser->bucket_count];
    for (struct term *known = *bucket; known; known = known->next_in_bucket)
        if (term_equal(known, &term))
            return known;

    struct expression *expression = parser->expression;
    size_t child_bytes = term.child_count * sizeof *term.children;
    struct term *added = workspace_alloc(&parser->space, sizeof *added + child_bytes);
    *added = term;
    added->children = child_bytes ? memcpy(added + 1, term.children, child_bytes) : NULL;
    added->index = (uint32_t)expression->term_count;
    added->next_in_bucket = *bucket;
    expression->terms = workspace_grow(&parser->space, expression->terms, expression->term_count,
                                       sizeof *expression->terms);
    return *bucket = expression->terms[expression->term_count++] = added;
}

const struct term *term_add(struct parser *parser, struct term term) {
    return intern(parser, term);
}

const struct term *term_literal(struct parser *parser, struct value literal, struct position at) {
    return intern(parser, (struct term){.kind = TERM_LITERAL, .literal = literal, .at = at});
}

static bool is_tuple(const struct term *term) {
    return term->kind == TERM_SEQUENCE && term->number == VALUE_TUPLE;
}

/* How many items a term has, where the text alone tells; otherwise 0. */
static uint32_t known_width(const struct term *term) {
    return is_tuple(term) ? term->child_count : term->function ? term->function->width : 0;
}

const struct term *term_item(struct parser *parser, const struct term *whole, uint32_t number,
                             uint32_t width, struct position at) {
    if (known_width(whole) && known_width(whole) != width)
        refuse_at(parser, at, "cannot unpack %u values into %u names", known_width(whole), width);
    if (is_tuple(whole) && whole->child_count)
        return whole->children[number];
    return intern(parser, (struct term){.kind = TERM_UNPACK,
                                        .number = number,
                                        .width = width,
                                        .children = &whole,
                                        .child_count = 1,
                                        .at = at});
}

/* Where the name's binding is, or would go. */
static struct binding **binding_link(const struct parser *parser, struct word name) {
    uint64_t hash = hash_word(text_hash(name), parser->scope);
    struct binding **link = &parser->bindings[hash % parser->bucket_count];
    while (*link && ((*link)->scope != parser->scope || !word_equal((*link)->name, name)))
        link = &(*link)->next_in_bucket;
    return link;
}

struct binding *scope_find(const struct parser *parser, struct word name) {
    return *binding_link(parser, name);
}

void scope_bind(struct parser *parser, struct word name, const struct term *term) {
    struct binding **link = binding_link(parser, name);
    if (!*link)
        *link = workspace_alloc(&parser->space, sizeof **link);
    (*link)->name = name;
    (*link)->term = term;
    (*link)->scope = parser->scope;
}

const struct term *term_of_function(struct parser *parser, bool is_parameter, const char *name,
                                    struct position at) {
    const struct bundle *function = parser->function;
    struct term term = {.kind = is_parameter ? TERM_VARIABLE : TERM_MEMBER, .at = at};
    if (is_parameter) {
        term.number = (uint32_t)bundle_find_parameter(function, name);
        if (term.number == function->parameter_count)
            refuse_at(parser, at, "the function has no parameter '%.200s'", name);
    } else {
        struct error error;
        const struct member *member = bundle_find(function, name, &error);
        if (!member)
            refuse_at(parser, at, "%s", error.message);
        term.number = (uint32_t)(member - function->members);
    }
    return intern(parser, term);
}

/* A name that a function's text has not assigned. */
static const struct term *find_in_function(struct parser *parser, const struct token *token) {
    const struct bundle *function = parser->function;
    const char *name =
        workspace_text(&parser->space, token->word.start, (size_t)token->word.length);
    struct error unused;
    bool is_parameter = bundle_find_parameter(function, name) < function->parameter_count;
    bool is_member = bundle_find(function, name, &unused);
    const double *constant = named_constant(name, strlen(name));
    if (is_parameter && is_member)
        refuse_at(parser, token->at, "'%s' is both a parameter and an array of the function", name);
    if (is_parameter || is_member)
        return term_of_function(parser, is_parameter, name, token->at);
    if (!constant)
        refuse_at(parser, token->at, "'%s' is neither a parameter nor an array of the function",
                  name);
    return term_literal(parser, real_value(*constant), token->at);
}

const struct term *term_named(struct parser *parser, const struct token *name) {
    struct binding *binding = scope_find(parser, name->word);
    if (binding) {
        binding->is_read = true;
        return binding->term;
    }
    if (parser->function) {
        const struct term *term = find_in_function(parser, name);
        scope_bind(parser, name->word, term);
        return term;
    }
    struct expression *expression = parser->expression;
    uint32_t index = (uint32_t)expression->variable_count;
    parser->space.at = name->at;
    if (index == MAX_ARGUMENTS)
        refuse_past_limit(parser, "an expression has at most %d variables", MAX_ARGUMENTS);
    struct value text = {.kind = VALUE_TEXT};
    text.text = workspace_text(&parser->space, name->word.start, (size_t)name->word.length);
    parser->variables[index] =
        intern(parser, (struct term){.kind = TERM_VARIABLE, .literal = text, .at = name->at});
    expression->variable_count++;
    scope_bind(parser, name->word, parser->variables[index]);
    return parser->variables[index];
}

static void add_results(struct parser *parser, const struct term *term, unsigned depth) {
    struct expression *expression = parser->expression;
    uint32_t width = known_width(term);
    parser->space.at = term->at;
    if (depth > MAX_EXPRESSION_DEPTH)
        refuse_past_limit(parser, "tuples nest at most %d deep", MAX_EXPRESSION_DEPTH);
    for (uint32_t i = 0; i < width; i++)
        add_results(parser, term_item(parser, term, i, width, term->at), depth + 1);
    if (width)
        return;
    if (expression->result_count == MAX_RESULTS)
        refuse_past_limit(parser, "an expression has at most %d results", MAX_RESULTS);
    expression->results[expression->result_count++] = term;
}

static size_t number_variables(struct parser *parser, size_t next, bool optional) {
    for (size_t i = 0; i < parser->expression->variable_count; i++) {
        const char *name = parser->variables[i]->literal.text;
        if ((named_constant(name, strlen(name)) != NULL) == optional) {
            parser->variables[i]->number = (uint32_t)next;
            parser->expression->variables[next++] = name;
        }
    }
    return next;
}

static bool is_member(const struct expression *expression, const struct term *term) {
    return term->kind == TERM_INDEX && term->children[0]->kind == TERM_VARIABLE &&
           term->children[0]->number < expression->named_count &&
           term->children[1]->kind == TERM_LITERAL && term->children[1]->literal.kind == VALUE_TEXT;
}

static void number_members(struct expression *expression) {
    expression->named_count = expression->variable_count;
    for (size_t i = 0; i < expression->term_count && expression->variable_count < MAX_ARGUMENTS;
         i++) {
        struct term *term = expression->terms[i];
        if (!is_member(expression, term))
            continue;
        term->kind = TERM_VARIABLE;
        term->child_count = 0;
        term->number = (uint32_t)expression->variable_count++;
        expression->variables[term->number] = term->children[1]->literal.text;
        expression->parents[term->number] = (uint8_t)term->children[0]->number;
    }
}

void terms_finish(struct parser *parser, const struct term *result) {
    add_results(parser, result, 0);
    parser->expression->required_count = number_variables(parser, 0, false);
    number_variables(parser, parser->expression->required_count, true);
    number_members(parser->expression);
}
