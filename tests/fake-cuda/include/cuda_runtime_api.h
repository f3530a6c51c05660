/* Just enough of the CUDA runtime's declarations for PyTorch's allocator headers to compile. */
#pragma once
#include <stddef.h>

typedef enum cudaError { cudaSuccess = 0, cudaErrorNotReady = 600 } cudaError_t;
typedef struct CUstream_st *cudaStream_t;
typedef struct CUgraph_st *cudaGraph_t;
typedef struct CUgraphNode_st *cudaGraphNode_t;
typedef struct CUuserObject_st *cudaUserObject_t;
typedef void (*cudaHostFn_t)(void *);
enum cudaMemcpyKind { cudaMemcpyDefault = 4 };
enum cudaStreamCaptureMode { cudaStreamCaptureModeGlobal };
enum cudaStreamCaptureStatus {
  cudaStreamCaptureStatusNone,
  cudaStreamCaptureStatusActive,
  cudaStreamCaptureStatusInvalidated
};
enum { cudaGraphUserObjectMove = 1, cudaUserObjectNoDestructorSync = 1 };

/* Named by inline functions that the shim never calls, so their parameters do not matter. */
extern "C" {
const char *cudaGetErrorString(...);
cudaError_t cudaDeviceGetStreamPriorityRange(...), cudaGetLastError(...),
    cudaGraphRetainUserObject(...), cudaMemGetInfo(...), cudaMemcpyAsync(...),
    cudaStreamGetCaptureInfo(...), cudaStreamGetCaptureInfo_v2(...), cudaStreamGetPriority(...),
    cudaStreamIsCapturing(...), cudaStreamQuery(...), cudaStreamSynchronize(...),
    cudaThreadExchangeStreamCaptureMode(...), cudaUserObjectCreate(...), cudaUserObjectRelease(...);
}
