/* STEP_COPY: the copy engines take large transfers across the bus, and a kernel all the rest. */
#include "kernels/cuda/runtime/core.h"

namespace {

constexpr int THREADS = 256, CHUNK = sizeof(uint4), TILE = THREADS * CHUNK;
/* Up to here a kernel answers sooner, and does not wait behind other queues' transfers. */
constexpr uint64_t KERNEL_TRANSFER_BYTES = 1 << 20;

/* A thread writes one aligned chunk of the target, reading it in Words. No source gives zeroes. */
template <class Word>
__global__ void __launch_bounds__(THREADS)
    copy_bytes(char *target, const char *source, int64_t size) {
    int64_t at = ((int64_t)blockIdx.x * THREADS + threadIdx.x) * CHUNK -
                 (int64_t)((uintptr_t)target % CHUNK);
    if (at < 0 || at + CHUNK > size) {
        for (int64_t i = at < 0 ? 0 : at; i < size && i < at + CHUNK; i++)
            target[i] = source ? source[i] : 0;
        return;
    }
    union {
        uint4 whole;
        Word words[CHUNK / sizeof(Word)];
    } chunk = {};
    if (source) {
#pragma unroll
        for (size_t i = 0; i < COUNT_OF(chunk.words); i++)
            chunk.words[i] = ((const Word *)(source + at))[i];
    }
    *(uint4 *)(target + at) = chunk.whole;
}

void launch_copy_kernel(char *target, const char *source, uint64_t size, cudaStream_t stream) {
    uintptr_t skew = source ? (uintptr_t)source ^ (uintptr_t)target : 0;
    auto kernel = skew % sizeof(uint4) == 0      ? copy_bytes<uint4>
                  : skew % sizeof(uint32_t) == 0 ? copy_bytes<uint32_t>
                                                 : copy_bytes<uint8_t>;
    unsigned blocks = divide_up((uintptr_t)target % CHUNK + size, TILE);
    kernel<<<blocks, THREADS, 0, stream>>>(target, source, size);
}

/* In a batch, the bus does not idle between the pieces. The first drivers for CUDA 12 have none. */
CUresult copy_pieces(CUdeviceptr *targets, CUdeviceptr *sources, size_t *lengths, size_t count,
                     cudaStream_t stream) {
#if CUDA_VERSION >= 13000
    CUmemcpyAttributes in_order = {.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM};
    size_t first = 0;
    return cuMemcpyBatchAsync(targets, sources, lengths, count, &in_order, &first, 1, stream);
#else
    CUresult result = CUDA_SUCCESS;
    for (size_t i = 0; i < count && result == CUDA_SUCCESS; i++)
        result = cuMemcpyAsync(targets[i], sources[i], lengths[i], stream);
    return result;
#endif
}

/* A copy cannot span two registered pieces. */
bool transfer(char *target, const char *source, uint64_t size, bool upload, cudaStream_t stream,
              error *error) {
    constexpr size_t BATCH = 16;
    for (uint64_t done = 0; done < size;) {
        CUdeviceptr targets[BATCH], sources[BATCH];
        size_t lengths[BATCH], count = 0;
        for (; count < BATCH && done < size; done += lengths[count++]) {
            targets[count] = (CUdeviceptr)target + done;
            sources[count] = (CUdeviceptr)source + done;
            CUdeviceptr host = upload ? sources[count] : targets[count];
            lengths[count] = MIN(size - done, HOST_PIECE_BYTES - host % HOST_PIECE_BYTES);
        }
        if (!driver_ok(copy_pieces(targets, sources, lengths, count, stream),
                       upload ? "copy to the device" : "copy from the device", error))
            return false;
    }
    return true;
}

bool warm_up(cuda_backend *, error *error) {
    return load_kernels_beside((const void *)copy_bytes<uint4>, error);
}

bool prepare(cuda_backend *cuda, prepared *prepared, error *) {
    const copy_step &copy = prepared->step->copy;
    uint64_t host_bytes = 0, device_bytes = 0;
    (copy.target.on_host ? host_bytes : device_bytes) += copy.size;
    if (copy.source.dtype)
        (copy.source.on_host ? host_bytes : device_bytes) += copy.size;
    prepared->estimate_ns = estimate_ns(cuda, device_bytes, host_bytes);
    return true;
}

bool launch_slice(cuda_backend *, const prepared *prepared, const launch *launch,
                  cudaStream_t stream, error *error) {
    const copy_step &copy = prepared->step->copy;
    range bytes = take_elements(prepared, launch, copy.size, HOST_PIECE_BYTES, 1);
    char *target = (char *)operand_pointer(&copy.target, launch->buffers) + bytes.first;
    const char *source = copy.source.dtype
                             ? (char *)operand_pointer(&copy.source, launch->buffers) + bytes.first
                             : nullptr;
    if (source && copy.source.on_host != copy.target.on_host && copy.size > KERNEL_TRANSFER_BYTES)
        return transfer(target, source, bytes.count, copy.source.on_host, stream, error);
    launch_copy_kernel(target, source, bytes.count, stream);
    return true;
}

} // namespace

void launch_zeroing(uint64_t address, uint64_t size, cudaStream_t stream) {
    launch_copy_kernel((char *)address, nullptr, size, stream);
}

const family copy_family = {
    .prepared_size = sizeof(cuda_prepared),
    .warm_up = warm_up,
    .prepare = prepare,
    .launch = launch_slice,
};
