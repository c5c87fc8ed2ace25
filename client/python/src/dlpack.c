/* A borrowed array as a DLPack capsule. The structs are those of DLPack 1.0. */
#include "client/python/src/core.h"

#include "client/python/src/mapping.h"
#include "proto/util.h"

enum {
    DL_CPU = 1,
    DL_CUDA = 2,
};

enum dl_code {
    DL_INT = 0,
    DL_UINT = 1,
    DL_FLOAT = 2,
    DL_BFLOAT = 4,
    DL_BOOL = 6,
};

struct dl_tensor {
    void *data;
    int32_t device_type, device_id, rank;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides;
    uint64_t byte_offset;
};

struct dl_managed {
    struct dl_tensor tensor;
    void *context;
    void (*deleter)(struct dl_managed *managed);
};

struct dl_versioned {
    uint32_t major, minor;
    void *context;
    void (*deleter)(struct dl_versioned *versioned);
    uint64_t flags;
    struct dl_tensor tensor;
};

#define MANAGED "dltensor"
#define VERSIONED "dltensor_versioned"

/* In both forms, since some consumers refuse a versioned capsule. */
struct export {
    struct dl_managed managed;
    struct dl_versioned versioned;
    struct mapping *mapping;
    int64_t shape[GPUOPS_MAX_RANK], strides[GPUOPS_MAX_RANK];
};

static void end_export(struct export *export) {
    mapping_drop(export->mapping);
    free(export);
}

static void delete_managed(struct dl_managed *managed) {
    end_export(managed->context);
}

static void delete_versioned(struct dl_versioned *versioned) {
    end_export(versioned->context);
}

/* A consumer renames the capsule, and then calls the deleter itself. */
static void delete_if_unused(PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, MANAGED))
        delete_managed(PyCapsule_GetPointer(capsule, MANAGED));
    else if (PyCapsule_IsValid(capsule, VERSIONED))
        delete_versioned(PyCapsule_GetPointer(capsule, VERSIONED));
}

static enum dl_code code_of(gpuops_dtype dtype) {
    if (dtype == GPUOPS_BOOL || dtype == GPUOPS_BF16)
        return dtype == GPUOPS_BOOL ? DL_BOOL : DL_BFLOAT;
    return dtype_is_float(dtype) ? DL_FLOAT : dtype_is_signed(dtype) ? DL_INT : DL_UINT;
}

/* Takes the loan, also when it fails. */
static bool fill(struct export *export, const char *daemon, gpuops_loan *loan,
                 struct error *error) {
    const gpuops_view view = loan->view;
    const uint64_t offset = loan->offset;
    int64_t stride = 1;
    for (uint32_t axis = view.rank; axis--; stride *= view.shape[axis]) {
        export->shape[axis] = view.shape[axis];
        export->strides[axis] = stride;
    }
    if (!(export->mapping = mapping_open(daemon, loan, error)))
        return false;
    int ordinal = mapping_ordinal(export->mapping);
    /* The offset is in `data`, because PyTorch ignores byte_offset. */
    struct dl_tensor tensor = {.data = mapping_address(export->mapping) + offset,
                               .device_type = ordinal < 0 ? DL_CPU : DL_CUDA,
                               .device_id = MAX(ordinal, 0),
                               .rank = (int32_t)view.rank,
                               .code = code_of(view.dtype),
                               .bits = (uint8_t)(8 * dtype_size(view.dtype)),
                               .lanes = 1,
                               .shape = export->shape,
                               .strides = export->strides};
    export->managed = (struct dl_managed){tensor, export, delete_managed};
    export->versioned = (struct dl_versioned){1, 0, export, delete_versioned, 0, tensor};
    return true;
}

PyObject *session_dlpack(struct session *session, PyObject *args) {
    PyObject *array;
    const char *key;
    int versioned;
    if (!PyArg_ParseTuple(args, "Ozp", &array, &key, &versioned))
        return NULL;
    CLEANUP(call_free) struct call *call = call_new();
    if (!call || !call_add(call, session, NULL, array, ROLE_INPUT))
        return NULL;
    gpuops_loan *loan = NULL;
    bool borrowed =
        SESSION_CALL(session, gpuops_borrow(session->connection, call->values, key, &loan));
    struct export *export = borrowed ? malloc(sizeof *export) : NULL;
    if (!export) {
        gpuops_loan_end(loan);
        return borrowed ? PyErr_NoMemory() : NULL;
    }
    struct error error;
    PyThreadState *thread = PyEval_SaveThread();
    bool filled = fill(export, session->daemon ? session->daemon : "", loan, &error);
    PyEval_RestoreThread(thread);
    if (!filled) {
        free(export);
        return raise_error(error.status, error.message);
    }
    PyObject *capsule = versioned ? PyCapsule_New(&export->versioned, VERSIONED, delete_if_unused)
                                  : PyCapsule_New(&export->managed, MANAGED, delete_if_unused);
    if (!capsule)
        end_export(export);
    return capsule;
}

PyObject *module_cuda_ordinal(PyObject *module, PyObject *args) {
    (void)module;
    const char *uuid;
    int ordinal;
    struct error error;
    if (!PyArg_ParseTuple(args, "s", &uuid))
        return NULL;
    return cuda_ordinal(uuid, &ordinal, &error) ? PyLong_FromLong(ordinal)
                                                : raise_error(error.status, error.message);
}
