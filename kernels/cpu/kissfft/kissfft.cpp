/* Gives KISS FFT's class a C interface. */
#include "kernels/cpu/kissfft/kissfft.h"

#include <kissfft/kissfft.hh>
#include <new>

using Plan = kissfft<double>;

static void *make_plan(size_t length) {
    try {
        return new Plan(length, false);
    } catch (const std::bad_alloc &) {
        return nullptr;
    }
}

static bool transform(const void *plan, const void *input, void *output) {
    try {
        static_cast<const Plan *>(plan)->transform(static_cast<const Plan::cpx_t *>(input),
                                                   static_cast<Plan::cpx_t *>(output));
        return true;
    } catch (const std::bad_alloc &) {
        return false;
    }
}

static void free_plan(void *plan) {
    delete static_cast<Plan *>(plan);
}

extern "C" __attribute__((visibility("default")))
const kissfft_ops gpuops_kissfft = {make_plan, transform, free_plan};
