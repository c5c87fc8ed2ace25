/* The command line: its options, each declared once, and its verb. */
#pragma once

#include <gpuops.h>
#include <stdio.h>

// clang-format off
#define OPTIONS(X) \
    X(SOCKET,    "--socket",    "PATH",    "the daemon's socket") \
    X(DEVICE,    "--device",    "N",       "the daemon of that GPU, in nvidia-smi's order") \
    X(JSON,      "--json",      NULL,      "print JSON") \
    X(TIMEOUT,   "--timeout",   "SECONDS", "give up on a request after this long") \
    X(HELP,      "--help",      NULL,      "print this, or a verb's own help") \
    X(VERSION,   "--version",   NULL,      "print the release") \
    X(OUTPUT,    "-o",          "FILE",    "where a result goes; one for each result") \
    X(IF_ABSENT, "--if-absent", NULL,      "fail, changing nothing, if the name is taken") \
    X(TEMPORARY, "--temporary", NULL,      "never save the name, until it is removed") \
    X(IF_GENERATION, "--if-generation", "N", "fail unless ls shows this generation; one for each name") \
    X(ARRAYS,    "--arrays",    "FILE",    "give the function all the arrays of that file") \
    X(ALL,       "--all",       NULL,      "also other users' arrays that you may see") \
    X(K,         "-k",          "K",       "how many rows to find for each query") \
    X(METRIC,    "--metric",    "dot|cosine|l2|hamming", "how rows are scored (dot)") \
    X(WHERE,     "--where",     "EXPR",    "only rows where this is true; NAME=INPUT sets its variables") \
    X(BIAS,      "--bias",      "INPUT",   "a number for each row, added to its score; for a collection, @COLUMN") \
    X(IDS,       "--ids",       "INPUT",   "an integer for each row, given in place of its number") \
    X(PREFIX,    "--prefix",    "N",       "search only the first N columns of each row") \
    X(COLUMN,    "--column",    "NAME",    "the collection's column to search, if it has several of vectors") \
    X(SELECT,    "--select",    "NAME[,NAME]...", "the collection's columns to print beside its key") \
    X(NO_SYNC,   "--no-sync",   NULL,      "do not wait until the change is on disk") \
    X(GRID,      "--grid",      "X[,Y,Z]", "blocks in the grid") \
    X(BLOCK,     "--block",     "X[,Y,Z]", "threads in a block") \
    X(SHARED,    "--shared",    "BYTES",   "dynamic shared memory for each block") \
    X(SYMBOL,    "--symbol",    "NAME=INPUT", "set a __constant__ or __device__ variable") \
    X(READ,      "--read",      "NAME=FILE", "write a variable to FILE after the last launch") \
    X(ARRAY,     "--array",     "NAME=ARG", "an array that several launches take, as NAME") \
    X(TRUSTED,   "--trusted",   NULL,      "FILE is in the operator's folder of trusted kernels") \
    X(ARCH,      "--arch",      "sm_NN",   "the GPU to compile for (the daemon's)") \
    X(INCLUDE,   "-I",          "FOLDER",  "look there too for your own headers") \
    X(DEFINE,    "-D",          "NAME[=VALUE]", "define a macro") \
    X(NVCC,      "--nvcc",      "OPTION",       "a compiler option, such as --std=c++20") \
    X(INTERVAL,  "--interval",  "SECONDS", "time between updates (1)") \
    X(CLIENTS,   "--clients",   "N",       "client processes (1)") \
    X(SIZE,      "--size",      "BYTES",   "size of an array, like 4K or 1G (4K; elementwise 64M)") \
    X(DURATION,  "--duration",  "SECONDS", "how long to measure (3)") \
    X(WARMUP,    "--warmup",    "SECONDS", "how long to run before measuring (0.3)") \
    X(RATE,      "--rate",      "N",       "requests a second in all, timed from when each was due") \
    X(NO_SPIN,   "--no-spin",   NULL,      "clients sleep at once when they wait") \
    X(PRIORITY,  "--priority",  "interactive|batch", "batch yields to your interactive jobs") \
    X(DEADLINE,  "--deadline",  "SECONDS", "have the daemon end the job after this long") \
    X(BY,        "--by",        "COLUMN",  "number its labels as the variable group, and print them beside the results") \
    X(MERGE_LABELS, "--merge-labels", "yes|no", "whether labels that differ in case or a last period are one") \
    X(OUTPUT_HEADER, "--output-header", "NAME[,NAME]...", "write the results side by side, under these names") \
    X(OUTPUT_DELIMITER, "--output-delimiter", "CHAR", "the delimiter to write: a character, tab or space") \
    X(OUTPUT_DECIMAL, "--output-decimal", ".|,", "the decimal mark to write; a comma makes the delimiter ;") \
    X(DELIMITER, "--delimiter", "CHAR",    "a table's delimiter: a character, tab or space") \
    X(DECIMAL,   "--decimal",   ".|,",     "a table's decimal mark") \
    X(HEADER,    "--header",    "yes|no",  "whether a table has a header") \
    X(ROW_NAMES, "--row-names", "yes|no",  "whether a table's first column names its rows") \
    X(TOTAL_ROW, "--total-row", "yes|no",  "whether a table's last row is a total, to leave out") \
    X(ESCAPED,   "--escaped",   "yes|no",  "whether to remove a ' before =, +, - or @, which get and search add") \
    X(MISSING,   "--missing",   "nan",     "read empty cells, NA and the like as NaN") \
    X(NDMIN,     "--ndmin",     "1|2",     "with 2, a single row or column is a matrix")
// clang-format on

enum option {
#define DECLARE_OPTION(id, flag, value, help) OPTION_##id,
    OPTIONS(DECLARE_OPTION)
#undef DECLARE_OPTION
    OPTION_COUNT
};

#define TAKES(id) (1ULL << OPTION_##id)
#define GLOBAL_OPTIONS \
    (TAKES(SOCKET) | TAKES(DEVICE) | TAKES(JSON) | TAKES(TIMEOUT) | TAKES(HELP) | TAKES(VERSION))

struct words {
    char **items;
    size_t count;
};

struct verb {
    const char *name;
    void (*run)(struct words operands);
    size_t least_operands, most_operands;
    uint64_t options;
    const char *synopsis, *summary;
};

/* Gives the verb, or null if there is none. `verbs` ends with an empty one. */
const struct verb *arguments_parse(int count, char **arguments, const struct verb *verbs,
                                   struct words *operands);
void options_print(uint64_t options);

/* These end the program if a value is wrong. Of a repeated option, the last counts. */
struct words option_all(enum option option);
/* From now on, these functions see only those of the options that have `first` to `last` operands
 * before them. */
void options_narrow(uint64_t options, size_t first, size_t last);
/* Null if it was not given. */
const char *option_text(enum option option);
const char *option_required(enum option option);
/* The position among the option's alternatives, or -1 if it was not given. */
int option_choice(enum option option);
/* Takes K, M and G as suffixes. */
uint64_t option_count(enum option option, uint64_t least, uint64_t most, uint64_t otherwise);
double option_real(enum option option, double least, double most, double otherwise);
uint32_t option_milliseconds(enum option option);
_Noreturn void option_refuse(enum option option);
