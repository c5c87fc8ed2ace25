/* gpuopsctl: a table of verbs over libgpuops. */
#include "client/ctl/session.h"
#include "client/ctl/verbs.h"

#define ANY SIZE_MAX
#define READS                                                                                  \
    (TAKES(DELIMITER) | TAKES(DECIMAL) | TAKES(HEADER) | TAKES(ROW_NAMES) | TAKES(TOTAL_ROW) | \
     TAKES(ESCAPED) | TAKES(MISSING) | TAKES(NDMIN))
#define RECORDS \
    (TAKES(DELIMITER) | TAKES(DECIMAL) | TAKES(TOTAL_ROW) | TAKES(ESCAPED) | TAKES(MISSING))
#define WRITES \
    (TAKES(OUTPUT) | TAKES(OUTPUT_HEADER) | TAKES(OUTPUT_DELIMITER) | TAKES(OUTPUT_DECIMAL))
#define STORES (READS | TAKES(IF_GENERATION))
#define JOB (READS | TAKES(PRIORITY) | TAKES(DEADLINE))
#define SEARCHES \
    (TAKES(K) | TAKES(METRIC) | TAKES(WHERE) | TAKES(BIAS) | TAKES(IDS) | TAKES(PREFIX))
#define COMPILES (TAKES(INCLUDE) | TAKES(DEFINE) | TAKES(NVCC))
#define LAUNCHES \
    (TAKES(GRID) | TAKES(BLOCK) | TAKES(SHARED) | TAKES(SYMBOL) | TAKES(READ) | TAKES(ARRAY))
#define LOADS                                                                       \
    (TAKES(CLIENTS) | TAKES(SIZE) | TAKES(DURATION) | TAKES(WARMUP) | TAKES(RATE) | \
     TAKES(NO_SPIN) | TAKES(PRIORITY))

static const struct verb verbs[] = {
    {"status", verb_status, 0, 0, 0, "", "the daemon's backend, device, memory and health"},
    {"ops", verb_ops, 0, 0, 0, "", "every operation, with its signature"},
    {"run", verb_run, 2, ANY, JOB | WRITES, "OP INPUT... [-o FILE]",
     "run one operation, such as mul2, increment, vector_add or matrix_add"},
    {"eval", verb_eval, 1, ANY, JOB | WRITES | TAKES(BY) | TAKES(MERGE_LABELS),
     "EXPR [NAME=INPUT]... [--by COLUMN] [-o FILE]...", "evaluate an expression in NumPy's syntax"},
    {"explain", verb_explain, 1, ANY, READS, "EXPR [NAME=INPUT]...",
     "print an expression's steps, and whether it is express or batched"},
    {"put", verb_put, 2, 2, STORES | TAKES(IF_ABSENT) | TAKES(TEMPORARY),
     "NAME INPUT [--if-absent] [--temporary]", "keep an array on the device under a name"},
    {"get", verb_get, 1, ANY, WRITES | TAKES(SELECT), "NAME [-o FILE | KEY...]",
     "fetch a named array, or a collection's records"},
    {"ls", verb_ls, 0, 0, TAKES(ALL), "[--all]", "list named arrays"},
    {"rm", verb_rm, 1, 1, 0, "NAME", "remove a named array"},
    {"append", verb_append, 2, ANY, STORES, "NAME INPUT [NAME INPUT]...",
     "add rows, atomically across the names, and print the first new row"},
    {"set", verb_set, 3, 3, STORES, "NAME ROWS INPUT", "overwrite those rows, atomically"},
    {"share", verb_share, 2, 2, 0, "NAME none|all|group:GROUP", "say who may read a named array"},
    {"sync", verb_sync, 0, 0, 0, "", "wait until every change so far is on disk"},
    {"backup", verb_backup, 1, ANY, 0, "FILE.safetensors [NAME]...",
     "write those names, or all of yours, as they are at one moment"},
    {"restore", verb_restore, 1, 1, 0, "FILE.safetensors", "bring back the names in a backup"},
    {"create", verb_create, 2, ANY, TAKES(TEMPORARY) | TAKES(NO_SYNC),
     "NAME KEY:TYPE [COLUMN:TYPE]...", "create a collection; a TYPE is like S36, i16 or f16:384"},
    {"upsert", verb_upsert, 2, 2, RECORDS | TAKES(NO_SYNC), "NAME TABLE",
     "add or replace a collection's records, from a table with a header"},
    {"delete", verb_delete, 2, ANY, TAKES(NO_SYNC), "NAME KEY...",
     "delete a collection's records, and print how many there were"},
    {"search", verb_search, 2, ANY,
     JOB | SEARCHES | TAKES(COLUMN) | TAKES(SELECT) | WRITES | TAKES(MERGE_LABELS),
     "NAME QUERIES -k K [--where EXPR [NAME=INPUT]...] [-o SCORES -o ROWS]",
     "find the best rows for each query"},
    {"define", verb_define, 2, ANY, STORES | TAKES(IF_ABSENT) | TAKES(ARRAYS),
     "NAME EXPR [PARAMETER]... [KEY=INPUT]... [--arrays FILE]",
     "keep an expression and its arrays as a function"},
    {"call", verb_call, 1, ANY, JOB | WRITES, "NAME [INPUT]... [PARAMETER=INPUT]... [-o FILE]...",
     "call a named function"},
    {"launch", verb_launch, 2, ANY, JOB | COMPILES | LAUNCHES | TAKES(TRUSTED),
     "FILE KERNEL --grid X[,Y,Z] --block X[,Y,Z] ARG... [then KERNEL ...]...",
     "run your own kernel, from CUDA C, PTX or a cubin"},
    {"module", verb_module, 1, 1, COMPILES | TAKES(TRUSTED), "FILE",
     "list a file's kernels and variables"},
    {"compile", verb_compile, 1, 1, COMPILES | TAKES(ARCH) | TAKES(OUTPUT),
     "FILE [--arch sm_NN] -o OUT.ptx|OUT.cubin", "compile CUDA C or PTX"},
    {"clients", verb_clients, 0, 0, 0, "", "who uses what"},
    {"top", verb_top, 0, 0, TAKES(INTERVAL), "", "a live view of each client"},
    {"metrics", verb_metrics, 0, 0, 0, "", "counters and histograms, for Prometheus"},
    {"bench", verb_bench, 0, ANY, LOADS | SEARCHES | TAKES(COLUMN),
     "[add | scale [number] [length] | connect | elementwise | search|records NAME "
     "[NAME=INPUT]... | eval EXPR [NAME=INPUT]...]",
     "put load on the daemon, and report rate and latency"},
    {0},
};

static const char input_help[] =
    "\nAn INPUT is a .npy, .csv or .tsv file, - for standard input, @name, or a literal such as\n"
    "2.5 or -1,2,3. A prefix converts it (f32:data.csv), and a suffix picks a table's columns\n"
    "(sales.csv[price,qty]) or an array of a .safetensors or .npz file (w.npz[bias]), which put\n"
    "also takes whole. A result goes to a .npy, .csv or .tsv file or to @name, and\n"
    "otherwise to standard output as CSV. An expression reads a table's column as t[\"qty\"].\n";

static const char launch_help[] =
    "\nAn ARG is a scalar (i32:100), in:INPUT, inout:INPUT=FILE, out:DTYPE:SHAPE=FILE\n"
    "(out:f32:32x32=c.npy; =- prints it) or bytes:FILE for a struct. After `then` comes another\n"
    "kernel of the file, with its own --grid, --block, --shared, --symbol and ARGs: all run as "
    "one\n"
    "job. They share an --array, which may be out:DTYPE:SHAPE with no FILE.\n";

static void print_help(void) {
    printf("usage: gpuopsctl [OPTION]... VERB ...\n\nVerbs:\n");
    for (const struct verb *verb = verbs; verb->name; verb++)
        printf("  %-9s %s\n", verb->name, verb->summary);
    printf("\nOptions of every verb:\n");
    options_print(GLOBAL_OPTIONS);
    printf(
        "%s\nExit status: 0 done, 1 failed, 2 wrong usage, 3 no daemon, 4 a named array changed.\n",
        input_help);
}

static void print_verb_help(const struct verb *verb) {
    printf("usage: gpuopsctl %s %s\n%s\n%s", verb->name, verb->synopsis, verb->summary,
           verb->options ? "\n" : "");
    options_print(verb->options);
    printf("%s%s", verb->options & TAKES(NDMIN) ? input_help : "",
           verb->options & LAUNCHES ? launch_help : "");
}

int main(int argc, char **argv) {
    struct words operands;
    const struct verb *verb = arguments_parse(argc, argv, verbs, &operands);
    if (option_text(OPTION_VERSION))
        puts("gpuopsctl " GPUOPS_RELEASE);
    else if (option_text(OPTION_HELP))
        verb ? print_verb_help(verb) : print_help();
    else if (!verb)
        die(EXIT_USAGE, "a verb is needed: see gpuopsctl --help");
    else if (operands.count < verb->least_operands || operands.count > verb->most_operands)
        die(EXIT_USAGE, "usage: gpuopsctl %s %s", verb->name, verb->synopsis);
    else if (option_text(OPTION_SOCKET) && option_text(OPTION_DEVICE))
        die(EXIT_USAGE, "give --socket or --device, not both");
    else
        verb->run(operands);
    session_end();
    return EXIT_SUCCESS;
}
