/* A seeded mix of every way to run a job, across handovers, against a model in plain C. */
#include "tests/system/library/scenario.h"

enum {
    STEPS = 600,
    LENGTH = 300000, /* past what goes with a request, so that the caller's memory goes in chunks */
    PLACES = 5,
    SLOTS = 24,
};

struct world {
    int64_t length;
    gpuops_program *program;
    gpuops_value places[PLACES]; /* the caller's memory comes first */
    int32_t firsts[PLACES];      /* each place counts up from this */
    gpuops_job *jobs[SLOTS];
    gpuops_value results[SLOTS];
    bool must_wait[SLOTS]; /* a freed job does not write the caller's memory */
};

static void retire(struct world *world, size_t slot, bool wait) {
    if (world->jobs[slot] && (wait || world->must_wait[slot]))
        OK(gpuops_job_wait(world->jobs[slot], -1));
    gpuops_job_free(world->jobs[slot]);
    world->jobs[slot] = NULL;
}

static void step(struct world *world, unsigned *seed) {
    size_t from = (size_t)rand_r(seed) % PLACES, to = (size_t)rand_r(seed) % PLACES;
    size_t slot = (size_t)rand_r(seed) % SLOTS;
    int n = rand_r(seed) % 100, way = rand_r(seed) % 8;
    retire(world, slot, rand_r(seed) % 4 == 0);
    gpuops_value args[] = {world->places[from], gpuops_int("n", n)},
                 *result = &world->results[slot];
    gpuops_job **job = &world->jobs[slot];
    *result = world->places[to];
    world->must_wait[slot] = to == 0;
    world->firsts[to] = world->firsts[from] + n;
    if (way > 2)
        gpuops_defer(gpu, job);
    if (way % 3)
        OK(gpuops_submit(world->program, args, 2, result, 1, NULL, job));
    else
        OK(gpuops_eval(gpu, "x + n", args, 2, result, 1, NULL));
    if (rand_r(seed) % 3 == 0)
        retire(world, slot, false);
}

static void check(struct world *world, int32_t *seen) {
    for (size_t i = 0; i < PLACES; i++) {
        gpuops_value result = vector(NULL, seen, &world->length);
        OK(gpuops_eval(gpu, "x", &world->places[i], 1, &result, 1, NULL));
        CHECK(counts_from(seen, world->length, world->firsts[i]));
    }
}

static void play(int64_t length, unsigned seed) {
    struct world world = {.length = length};
    int32_t *seen = counting(length);
    OK(gpuops_prepare(gpu, "x + n", &world.program));
    world.places[0] = vector("x", counting(length), &world.length);
    OK(gpuops_store(gpu, &world.places[0], 1, NULL, NULL));
    world.places[PLACES - 1] = gpuops_named("x", "x");
    for (gpuops_place place = GPUOPS_HOST; place <= GPUOPS_DEVICE; place++) {
        gpuops_array *array;
        OK(gpuops_array_new(gpu, place, GPUOPS_I32, 1, &length, &array));
        OK(gpuops_array_write(array, 0, seen, (size_t)length * sizeof *seen));
        world.places[place] = gpuops_use("x", array);
    }
    for (int i = 1; i <= STEPS; i++) {
        step(&world, &seed);
        if (i % 200 == 0)
            ask_test("hand-over");
        if (i % 10 == 0)
            check(&world, seen);
    }
    for (size_t slot = 0; slot < SLOTS; slot++)
        retire(&world, slot, true);
}

static void any_mix_of_calls_takes_effect_in_order(void) {
    play(SMALL, 1);
    play(LENGTH, 2);
}

const struct scenario history_scenarios[] = {
    SCENARIO(any_mix_of_calls_takes_effect_in_order),
    {0},
};
