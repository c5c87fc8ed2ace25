/* QUEUE_LIBRARY. cuFFT and cuSOLVER wait for the device inside their calls, so a thread makes them.
 * It starts with the first call. */
#pragma once

#include "kernels/cuda/libraries/library.h"
#include "kernels/cuda/runtime/device.h"

bool library_queue_add(struct cuda_backend *cuda, const struct library_ops *library,
                       const struct library_call *call, struct error *error);
/* Stores the mark in `passed` once all that has been added has ended on the device. */
void library_queue_mark(uint64_t mark, _Atomic uint64_t *passed);
/* The fatal error that the thread met, if any. No other thread may query its stream: a library may
 * be capturing that, and the query would then fail and end the capture. */
CUresult library_queue_status(void);
/* Waits for the call that is running, and drops the others. */
void library_queue_close(struct cuda_backend *cuda);
