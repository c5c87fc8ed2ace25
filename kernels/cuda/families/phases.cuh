/* Runs a step as a sequence of kernels. A family states the sequence once, in a function that is
 * walked at prepare, to add up time and scratch, and again for each slice, to launch the blocks
 * that fall in that slice's share of the time. */
#pragma once

#include "kernels/cuda/runtime/device.h"

class Phases {
  public:
    const cuda_backend &cuda;
    const cudaStream_t stream = nullptr;
    struct error *const error;
    bool ok = true;

    Phases(const cuda_backend &backend, const prepared &measured, struct error *failure)
        : cuda(backend), error(failure), state(measured) {}

    Phases(const cuda_backend &backend, const prepared &measured, const struct launch &slice,
           cudaStream_t queue, struct error *failure)
        : cuda(backend), stream(queue), error(failure), state(measured), job(&slice) {}

    /* Null for an absent operand. At prepare, only its alignment up to 16 is real. */
    template <typename T> T *pointer(const operand &at) const {
        if (!at.dtype)
            return nullptr;
        return job ? (T *)operand_pointer(&at, job->buffers) : (T *)(SCRATCH_GRAIN + at.offset);
    }

    template <typename T> T *scratch(uint64_t count) {
        uint64_t address = (job ? job->scratch : SCRATCH_GRAIN) + scratch_bytes;
        scratch_bytes += round_up(count * sizeof(T), SCRATCH_GRAIN);
        return (T *)address;
    }

    template <typename T> T *zeroed_scratch(uint64_t count) {
        T *memory = scratch<T>(count);
        clear(memory, count);
        return memory;
    }

    /* Device memory only. */
    template <typename T> void clear(T *memory, uint64_t count) {
        run(count, device_ns(count * sizeof(T)), [&](range part) {
            ok = runtime_ok(cudaMemsetAsync(memory + part.first, 0, part.count * sizeof(T), stream),
                            "clear device memory", error);
        });
    }

    /* What `make` fills in at prepare, where it may fail. The family gives its size. */
    template <typename T, typename Make> const T &decision(Make make) {
        T &made = *(T *)((const cuda_prepared *)&state + 1);
        if (!job)
            ok = ok && make(made);
        return made;
    }

    /* Launches nothing this time. Only a step's first phase may do so. */
    void postpone() {
        job->part->end_ns = job->part->begin_ns;
        is_postponed = true;
    }

    step_report *report() const {
        return job ? job->report : nullptr;
    }

    uint64_t device_ns(uint64_t bytes) const {
        return estimate_ns(&cuda, bytes, 0) - launch_ns();
    }

    /* To read or write so many elements of an operand, which may be absent. */
    uint64_t elements_ns(const operand &at, uint64_t count) const {
        return at.dtype ? operand_ns(&cuda, &at, count * dtype_size(at.dtype)) - launch_ns() : 0;
    }

    /* A phase of `units` equal parts that take `ns` together. `start` gets this slice's parts. */
    template <typename Start>
    void run(uint64_t units, uint64_t ns, Start start, uint64_t least_units = 1) {
        stretch phase = {elapsed_ns, ns + launch_ns(), units, least_units};
        elapsed_ns += phase.ns;
        range part = job && !is_postponed ? take_units(job->part, phase) : range{};
        if (ok && part.count)
            start(part);
    }

    /* The kernel's first parameter is the number of the launch's first block. */
    template <typename... Parameters, typename... Arguments>
    void kernel(void (*function)(uint64_t, Parameters...), uint64_t blocks, unsigned threads,
                uint64_t ns, Arguments... arguments) {
        auto start = [&](range part) {
            function<<<(unsigned)part.count, threads, 0, stream>>>(part.first, arguments...);
        };
        run(blocks, ns, start, cuda.properties.multiProcessorCount * MAX(1024 / threads, 1));
    }

    void record(prepared &measured) const {
        measured.scratch_bytes = scratch_bytes;
        measured.estimate_ns = elapsed_ns;
    }

  private:
    static constexpr uint64_t SCRATCH_GRAIN = 256;
    const prepared &state;
    const struct launch *const job = nullptr;
    uint64_t elapsed_ns = 0, scratch_bytes = 0;
    bool is_postponed = false;

    uint64_t launch_ns() const {
        return estimate_ns(&cuda, 0, 0);
    }
};

template <void (*sequence)(const step &, Phases &)>
constexpr family phased_family(bool (*warm_up)(cuda_backend *, error *),
                               void (*close)(cuda_backend *) = nullptr, size_t decision_bytes = 0) {
    auto prepare = [](cuda_backend *cuda, prepared *measured, error *failure) {
        Phases phases(*cuda, *measured, failure);
        sequence(*measured->step, phases);
        phases.record(*measured);
        return phases.ok;
    };
    auto start = [](cuda_backend *cuda, const prepared *measured, const launch *slice,
                    cudaStream_t stream, error *failure) {
        Phases phases(*cuda, *measured, *slice, stream, failure);
        sequence(*measured->step, phases);
        return phases.ok;
    };
    return {.prepared_size = sizeof(cuda_prepared) + decision_bytes,
            .warm_up = warm_up,
            .close = close,
            .prepare = prepare,
            .launch = start};
}

/* Calls `use` with a zero of the unsigned type of that many bytes. */
template <typename Use> void with_word(size_t size, Use use) {
    switch (size) {
    case 1:
        return use(uint8_t{});
    case 2:
        return use(uint16_t{});
    case 4:
        return use(uint32_t{});
    default:
        return use(uint64_t{});
    }
}
