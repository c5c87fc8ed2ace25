// Kernels for the tests of sandboxes. stand_in_backend.c has a twin of each, for the CPU.
enum {
    BEHAVE,
    OUT_OF_BOUNDS,
    ASSERT,
    TRAP,
    DAWDLE
};

__constant__ float scale = 1;

extern "C" __global__ void twice(int *x, int n) {
    for (int i = 0; i < n; i++)
        x[i] *= 2;
}

extern "C" __global__ void double_into(int *to, int *from) {
    *to = 2 * *from;
}

extern "C" __global__ void scaled(float *x) {
    *x *= scale;
}

extern "C" __global__ void widen(signed char a, unsigned short b, long long c, float d, bool e,
                                 double *out) {
    out[0] = a, out[1] = b, out[2] = c, out[3] = d, out[4] = e;
}

extern "C" __global__ void say(int lines) {
    for (int i = 0; i < lines; i++)
        printf("line %d of what a kernel has to say, which may be rather a lot\n", i);
}

extern "C" __global__ void address_of(const int *x, unsigned long long *address) {
    *address = (unsigned long long)x;
}

extern "C" __global__ void peek(unsigned long long address, int *value) {
    *value = *(const int *)address;
}

extern "C" __global__ void misbehave(int how, int *x) {
    if (how == OUT_OF_BOUNDS)
        x[1LL << 44] = 1;
    assert(how != ASSERT);
    if (how == TRAP)
        __trap();
    // Three seconds, so that it ends even if nothing stops it.
    for (int i = 0; how == DAWDLE && i < 3000; i++)
        __nanosleep(1000000);
}

// Only the twin does anything: what a kernel could try once it had taken over its sandbox.
extern "C" __global__ void trespass(const char *folder, int *errors) {}
