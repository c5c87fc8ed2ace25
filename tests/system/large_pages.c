/* Preloaded, it tells a program that pages have 64 KiB, as on Grace and other Arm servers. */
#include <dlfcn.h>
#include <unistd.h>

enum {
    PAGE_BYTES = 64 << 10
};

int getpagesize(void) {
    return PAGE_BYTES;
}

long sysconf(int name) {
    long (*real)(int) = dlsym(RTLD_NEXT, "sysconf");
    if (name == _SC_PHYS_PAGES || name == _SC_AVPHYS_PAGES)
        return real(name) / (PAGE_BYTES / real(_SC_PAGESIZE));
    return name == _SC_PAGESIZE ? PAGE_BYTES : real(name);
}
