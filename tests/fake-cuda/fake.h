/* What a test can ask of the fake driver, beyond CUDA's own calls. All live in libcuda.so.1. */
#pragma once
#include <stdint.h>

enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_READY = 600, NOT_SUPPORTED = 801 };

/* From FAKE_CUDA_DEVICES (default 1) and FAKE_CUDA_CAPACITY (bytes a device, default 80 GiB). */
int fake_device_count(void);
uint64_t fake_capacity(int device);
void fake_set_capacity(int device, uint64_t bytes);

/* Memory that someone else holds on the device, such as a context or another process. */
void fake_set_foreign(int device, uint64_t bytes);
uint64_t fake_foreign(int device);

/* Memory that this process holds on the device. */
uint64_t fake_used(int device);

/* The address that the latest cuMemAlloc_v2 or cuMemAddressReserve gave. */
uint64_t fake_last_address(void);

/* The calling thread's device. */
int fake_device(void);
void fake_set_device(int device);

/* A stream is any multiple of 16, with 0 as the default stream. Its events complete at once unless
 * it is busy. Then they complete, oldest first, by fake_stream_advance or by synchronising. */
void fake_stream_set_busy(void *stream, int busy);
void fake_stream_advance(void *stream, uint64_t events);

/* Whether streams claim to be capturing a graph. */
void fake_set_capturing(int capturing);
int fake_capturing(void);
