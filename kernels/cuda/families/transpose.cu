/* Maps that only move elements, where input and output are contiguous along different axes. Tiles
 * turn in shared memory, so that both sides see wide, neighbouring accesses. */
#include "kernels/cuda/families/phases.cuh"
#include "kernels/cuda/families/tiles.cuh"

/* A tile is SIDE x SIDE squares, one for each thread, of SQUARE x SQUARE elements. */
constexpr int SIDE = 16, THREADS = SIDE * SIDE;
template <typename Word> constexpr int SQUARE = sizeof(Word) == 1 ? 8 : 16 / sizeof(Word);

/* Below this most of a tile is empty, and an ordinary map does better. */
constexpr int64_t MIN_LENGTH = 16;

/* Matrices of (height, width) in the input, and of (width, height) in the output. */
struct Layout {
    uint64_t height, width, tiles_down, tiles_across;
    int64_t input_lead, output_lead;
    uint32_t batch_rank;
    struct {
        uint64_t length;
        int64_t input_stride, output_stride;
    } batch[GPUOPS_MAX_RANK - 2];
    bool is_bool;
};

template <typename Word>
static __global__ void __launch_bounds__(THREADS)
    turn_tiles(uint64_t first_block, const Word *input, Word *output,
               const __grid_constant__ Layout layout) {
    constexpr int N = SQUARE<Word>, TILE = SIDE * N;
    using Line = Pack<Word, N>;
    /* A line's place in its row is XORed with its square's row, against bank conflicts. */
    __shared__ Line turned[TILE][SIDE];

    uint64_t rest = first_block + blockIdx.x;
    uint64_t top = rest % layout.tiles_down * TILE;
    rest /= layout.tiles_down;
    uint64_t left = rest % layout.tiles_across * TILE;
    rest /= layout.tiles_across;
    for (uint32_t axis = layout.batch_rank; axis-- > 0; rest /= layout.batch[axis].length) {
        int64_t index = rest % layout.batch[axis].length;
        input += index * layout.batch[axis].input_stride;
        output += index * layout.batch[axis].output_stride;
    }
    int height = tile_fill(layout.height, top, TILE), width = tile_fill(layout.width, left, TILE);
    int x = threadIdx.x % SIDE, y = threadIdx.x / SIDE;
    input += (int64_t)(top + y * N) * layout.input_lead + left + x * N;
    output += (int64_t)left * layout.output_lead + top;
    auto is_wide = [&](const Word *start, int64_t lead) {
        return height == TILE && width == TILE && (uintptr_t)start % sizeof(Line) == 0 &&
               lead % N == 0;
    };

    Line square[N];
    if (is_wide(input, layout.input_lead)) {
#pragma unroll
        for (int i = 0; i < N; i++)
            square[i] = *(const Line *)(input + i * layout.input_lead);
    } else {
#pragma unroll
        for (int i = 0; i < N; i++)
            square[i] = Line::load(input + i * layout.input_lead,
                                   y * N + i < height ? width - x * N : 0, 0);
    }
#pragma unroll
    for (int column = 0; column < N; column++) {
        Line line;
#pragma unroll
        for (int i = 0; i < N; i++) {
            Word word = square[i].at[column];
            line.at[i] = sizeof(Word) == 1 && layout.is_bool ? word != 0 : word;
        }
        turned[x * N + column][y ^ x] = line;
    }
    __syncthreads();

    if (is_wide(output, layout.output_lead)) {
#pragma unroll
        for (int i = 0; i < N; i++) {
            int row = y + i * SIDE;
            *(Line *)(output + row * layout.output_lead + x * N) = turned[row][x ^ row / N];
        }
        return;
    }
    int column = threadIdx.x % TILE;
    if (column < height)
        for (int row = threadIdx.x / TILE; row < width; row += THREADS / TILE)
            output[row * layout.output_lead + column] =
                turned[row][column / N ^ row / N].at[column % N];
}

/* -1 if there is none that is long enough. */
static int contiguous_axis(const elements &shape, const strided &view) {
    for (int axis = shape.rank - 1; axis >= 0; axis--)
        if (view.stride[axis] == 1 && shape.shape[axis] >= MIN_LENGTH)
            return axis;
    return -1;
}

bool transpose_claims(const map_step *map) {
    const formula &program = map->elements.formula;
    if (program.length != 1 || program.code[0].opcode != OP_INPUT)
        return false;
    int across = contiguous_axis(map->elements, map->elements.inputs[program.code[0].a]);
    int down = contiguous_axis(map->elements, map->output);
    return across >= 0 && down >= 0 && across != down;
}

static void transpose(const step &whole, Phases &phases) {
    const elements &all = whole.map.elements;
    const strided &input = all.inputs[all.formula.code[0].a], &output = whole.map.output;
    int across = contiguous_axis(all, input), down = contiguous_axis(all, output);
    Layout layout = {.height = (uint64_t)all.shape[down],
                     .width = (uint64_t)all.shape[across],
                     .input_lead = input.stride[down],
                     .output_lead = output.stride[across],
                     .is_bool = output.at.dtype == GPUOPS_BOOL};
    uint64_t matrices = 1;
    for (int axis = 0; axis < (int)all.rank; axis++) {
        if (axis == across || axis == down)
            continue;
        layout.batch[layout.batch_rank++] = {(uint64_t)all.shape[axis], input.stride[axis],
                                             output.stride[axis]};
        matrices *= all.shape[axis];
    }
    uint64_t count = matrices * layout.height * layout.width;
    uint64_t ns = phases.elements_ns(input.at, count) + phases.elements_ns(output.at, count);
    with_word(dtype_size(output.at.dtype), [&](auto zero) {
        using Word = decltype(zero);
        constexpr uint64_t TILE = SIDE * SQUARE<Word>;
        layout.tiles_down = divide_up(layout.height, TILE);
        layout.tiles_across = divide_up(layout.width, TILE);
        uint64_t tiles = matrices * layout.tiles_down * layout.tiles_across;
        /* Even a tile that is nearly empty costs about half of a full one. */
        phases.kernel(turn_tiles<Word>, tiles, THREADS,
                      MAX(ns, phases.device_ns(tiles * TILE * TILE * sizeof(Word))),
                      phases.pointer<Word>(input.at), phases.pointer<Word>(output.at), layout);
    });
}

static bool warm_up(cuda_backend *, error *failure) {
    return load_kernels_beside((const void *)turn_tiles<uint8_t>, failure);
}

const family transpose_family = phased_family<transpose>(warm_up);
