/* What a process gets with CUDA linked in. Prints JSON.
 *   small N SECONDS  N processes each add 1 to 4 KiB of mapped memory, launch and synchronise
 *   transfer         256 MiB host to host by copy, run, copy, from pinned and pageable memory
 *   cold             from nothing to a first result */
#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>
#include <vector>

namespace {

constexpr int MAX_PROCESSES = 64;
constexpr size_t SMALL_COUNT = 1024;
constexpr size_t LARGE_COUNT = size_t{64} << 20;

void require(bool condition, const char *what) {
    if (!condition) {
        fprintf(stderr, "bench-baseline: %s\n", what);
        _exit(EXIT_FAILURE);
    }
}

void check(cudaError_t result) {
    require(result == cudaSuccess, cudaGetErrorString(result));
}

double now() {
    using namespace std::chrono;
    return duration<double>(steady_clock::now().time_since_epoch()).count();
}

double median(std::vector<double> &times) {
    std::sort(times.begin(), times.end());
    return times[times.size() / 2];
}

__global__ void add_one(const float4 *input, float4 *output) {
    size_t i = blockIdx.x * size_t{blockDim.x} + threadIdx.x;
    float4 v = input[i];
    output[i] = {v.x + 1, v.y + 1, v.z + 1, v.w + 1};
}

void launch(const float *input, float *output, size_t count) {
    add_one<<<count / 1024, 256>>>(reinterpret_cast<const float4 *>(input),
                                   reinterpret_cast<float4 *>(output));
}

struct Race {
    std::atomic<int> ready;
    std::atomic<double> start;
    size_t requests[MAX_PROCESSES];
    double median_seconds[MAX_PROCESSES];
};

void be_small_client(Race &race, int me, double seconds) {
    float *input;
    check(cudaHostAlloc(&input, 2 * SMALL_COUNT * sizeof(float), cudaHostAllocMapped));
    float *output = input + SMALL_COUNT;
    std::fill_n(input, SMALL_COUNT, 0.5f);
    auto request = [&](size_t number) {
        float &changing = input[number % SMALL_COUNT];
        changing = static_cast<float>(number % 65536);
        launch(input, output, SMALL_COUNT);
        check(cudaStreamSynchronize(nullptr));
        require(output[number % SMALL_COUNT] == changing + 1, "wrong result");
    };
    request(0);
    race.ready++;
    while (race.start == 0)
        usleep(500);
    std::vector<double> times;
    times.reserve(1 << 20);
    for (double before = now(), end = race.start + seconds; before < end;) {
        request(times.size());
        double after = now();
        times.push_back(after - before);
        before = after;
    }
    race.requests[me] = times.size();
    race.median_seconds[me] = median(times);
}

void small(int processes, double seconds) {
    require(processes >= 1 && processes <= MAX_PROCESSES, "1 to 64 processes");
    void *shared =
        mmap(nullptr, sizeof(Race), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    require(shared != MAP_FAILED, "out of memory");
    Race &race = *new (shared) Race{};
    for (int me = 0; me < processes; me++)
        if (fork() == 0) {
            alarm(60);
            be_small_client(race, me, seconds);
            _exit(EXIT_SUCCESS);
        }
    while (race.ready < processes) {
        require(waitpid(-1, nullptr, WNOHANG) == 0, "a process failed to start");
        usleep(1000);
    }
    race.start = now();
    for (int status; wait(&status) > 0;)
        require(status == 0, "a process failed");
    size_t requests = 0;
    for (int me = 0; me < processes; me++)
        requests += race.requests[me];
    printf("{\"rate\": %f, \"p50_us\": %f}\n", static_cast<double>(requests) / seconds,
           race.median_seconds[0] * 1e6);
}

double copy_run_copy_ms(float *input, float *output, float *device) {
    const size_t bytes = LARGE_COUNT * sizeof(float);
    for (size_t i = 0; i < LARGE_COUNT; i++)
        input[i] = static_cast<float>(i % 9973);
    std::vector<double> times;
    for (int round = 0; round < 8; round++) {
        double start = now();
        check(cudaMemcpy(device, input, bytes, cudaMemcpyHostToDevice));
        launch(device, device, LARGE_COUNT);
        check(cudaMemcpy(output, device, bytes, cudaMemcpyDeviceToHost));
        if (round)
            times.push_back(now() - start);
    }
    for (size_t i = 0; i < LARGE_COUNT; i++)
        require(output[i] == input[i] + 1, "wrong result");
    return median(times) * 1e3;
}

void transfer() {
    float *device, *pinned;
    check(cudaMalloc(&device, LARGE_COUNT * sizeof(float)));
    check(cudaMallocHost(&pinned, 2 * LARGE_COUNT * sizeof(float)));
    std::vector<float> pageable(2 * LARGE_COUNT);
    printf("{\"pinned_ms\": %f, \"pageable_ms\": %f}\n",
           copy_run_copy_ms(pinned, pinned + LARGE_COUNT, device),
           copy_run_copy_ms(pageable.data(), pageable.data() + LARGE_COUNT, device));
}

void cold() {
    double start = now();
    float values[SMALL_COUNT] = {1}, *device;
    check(cudaMalloc(&device, sizeof values));
    check(cudaMemcpy(device, values, sizeof values, cudaMemcpyHostToDevice));
    launch(device, device, SMALL_COUNT);
    check(cudaMemcpy(values, device, sizeof values, cudaMemcpyDeviceToHost));
    require(values[0] == 2, "wrong result");
    printf("{\"us\": %f}\n", (now() - start) * 1e6);
}

} // namespace

int main(int argc, char **argv) {
    if (argc == 4 && !strcmp(argv[1], "small"))
        small(atoi(argv[2]), atof(argv[3]));
    else if (argc == 2 && !strcmp(argv[1], "transfer"))
        transfer();
    else if (argc == 2 && !strcmp(argv[1], "cold"))
        cold();
    else
        require(false, "usage: small N SECONDS | transfer | cold");
}
