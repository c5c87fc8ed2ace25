/* Python with a sanitizer's runtime linked in, which an instrumented extension needs in order to
 * load. LD_PRELOAD would do too, but would reach every program that a test starts. */
#include <Python.h>

const char *__asan_default_options(void);

/* The interpreter does not free all of its memory. */
__attribute__((visibility("default"))) const char *__asan_default_options(void) {
    return "detect_leaks=0";
}

int main(int argc, char **argv) {
    return Py_BytesMain(argc, argv);
}
