/* The functions of NumPy that the language lacks. They are no misspellings, so they get no hint. */
#include "server/plan/language/function.h"

static const char unsupported[] =
    "allclose angle append apply_along_axis apply_over_axes argpartition argwhere array2string "
    "array_equal array_equiv array_repr array_split array_str asanyarray asarray_chkfinite "
    "ascontiguousarray asfortranarray asmatrix atleast_1d atleast_2d atleast_3d average bartlett "
    "base_repr binary_repr bitwise_count blackman block bmat broadcast_arrays broadcast_shapes "
    "busday_count busday_offset can_cast choose column_stack common_type compress cond conj "
    "conjugate copyto cross cumulative_prod cumulative_sum datetime_as_string datetime_data "
    "deg2rad degrees delete diag diag_indices diag_indices_from diagflat digitize divmod dsplit "
    "dstack ediff1d eig eigvals einsum_path empty empty_like extract fabs fft2 fftfreq fftshift "
    "fill fill_diagonal fliplr flipud float_power fmax fmin format_float_positional "
    "format_float_scientific frexp from_dlpack frombuffer fromfile fromfunction fromiter "
    "frompyfunc fromregex fromstring gcd genfromtxt geomspace get_include get_printoptions "
    "getbufsize geterr geterrcall gradient hamming hanning heaviside hfft histogram2d "
    "histogram_bin_edges histogramdd hsplit hstack i0 identity ifft2 ifftshift ihfft imag indices "
    "info inner insert intersect1d irfft2 is_busday isclose iscomplex iscomplexobj isdtype "
    "isfortran isnat isneginf isposinf isreal isrealobj isscalar issubdtype item iterable ix_ "
    "kaiser kron lcm ldexp lexsort load loadtxt logaddexp2 logspace mask_indices matrix_norm "
    "matrix_power matrix_rank matvec may_share_memory meshgrid min_scalar_type mintypecode modf "
    "multi_dot nan_to_num nanargmax nanargmin nancumprod nancumsum nanmedian nanpercentile "
    "nanquantile nested_iters packbits partition piecewise place poly polyadd polyder polydiv "
    "polyfit polyint polymul polysub polyval printoptions promote_types put put_along_axis "
    "putmask rad2deg radians ravel_multi_index real real_if_close require rfft2 rfftfreq rollaxis "
    "roots rot90 row_stack save savetxt savez savez_compressed select set_printoptions setbufsize "
    "setdiff1d seterr seterrcall setxor1d shares_memory show_config show_runtime sinc "
    "sort_complex spacing tensordot tensorinv tensorsolve test tolist trace trapezoid tri "
    "tril_indices tril_indices_from trim_zeros triu_indices triu_indices_from typename union1d "
    "unpackbits unravel_index unstack unwrap vander vdot vecdot vecmat vector_norm view vsplit "
    "vstack ";

bool function_is_unsupported(struct word name) {
    for (const char *next = unsupported; *next;) {
        struct word known = {next, (int)strcspn(next, " ")};
        if (word_equal(known, name))
            return true;
        next += known.length + 1;
    }
    return false;
}
