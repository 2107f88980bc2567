// Two GPUs that compute nothing, for LD_PRELOAD. They stand below torch's allocator, autograd's threads and the
// launchers, which are the real ones. They count what they are asked, and keep the rules of contexts and of capture.

#define _GNU_SOURCE
#include <cuda.h>
#include <dlfcn.h>
#include <driver_types.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

// For the tests to read.
long launches, graph_launches, captures, captured_launches, live_graphs, waits;
// For the tests to set.
long capture_is_unsupported, flags_read_false, events_are_pending;
int (*on_launch)(const CUlaunchConfig* config, CUfunction function, void** arguments);  // It sees the driver's.

static const size_t kMemory = 16UL << 30, kSharedMemory = 227 << 10;
static const int kProcessors = 132;

// A thread has no context until it sets its device or allocates. A context is its device's number plus one, and
// so is a function.
static __thread long this_threads_context;

// Capture

static struct {
  enum cudaStreamCaptureStatus status;
  cudaStream_t stream;
  unsigned long long id;
} capture;
static __thread int this_thread_captures, this_threads_mode;

static enum cudaStreamCaptureStatus status_of(cudaStream_t stream) {
  return stream == capture.stream ? capture.status : cudaStreamCaptureStatusNone;
}

int launch_on(cudaStream_t stream) {
  if (status_of(stream) == cudaStreamCaptureStatusInvalidated) {
    return cudaErrorStreamCaptureInvalidated;
  }
  ++*(status_of(stream) ? &captured_launches : &launches);
  return 0;
}

static int wait_for(cudaStream_t stream) {
  if (status_of(stream) || (this_thread_captures && this_threads_mode != cudaStreamCaptureModeRelaxed)) {
    capture.status = cudaStreamCaptureStatusInvalidated;
    return cudaErrorStreamCaptureUnsupported;
  }
  ++waits;
  return 0;
}

int cudaStreamBeginCapture(cudaStream_t stream, int mode) {
  if (capture_is_unsupported || capture.status) {
    return cudaErrorStreamCaptureUnsupported;
  }
  capture.status = cudaStreamCaptureStatusActive, capture.stream = stream, ++capture.id;
  this_thread_captures = 1;
  return 0;
}

int cudaStreamEndCapture(cudaStream_t stream, void** graph) {
  const int is_whole = status_of(stream) == cudaStreamCaptureStatusActive;
  capture.status = cudaStreamCaptureStatusNone, this_thread_captures = 0;
  captures += is_whole;
  *graph = is_whole ? &capture : NULL;
  return is_whole ? 0 : cudaErrorStreamCaptureInvalidated;
}

int cudaThreadExchangeStreamCaptureMode(int* mode) {
  const int earlier = this_threads_mode;
  return this_threads_mode = *mode, *mode = earlier, 0;
}

int cudaStreamIsCapturing(cudaStream_t stream, int* status) { return *status = status_of(stream), 0; }

int cudaStreamGetCaptureInfo(cudaStream_t stream, int* status, unsigned long long* id, void** graph) {
  if (id) *id = capture.id;
  if (graph) *graph = &capture;
  return cudaStreamIsCapturing(stream, status);
}

int cudaGraphGetNodes(void* graph, void* nodes, size_t* count) { return *count = 1, 0; }
int cudaGraphInstantiateWithFlags(void** out, void* graph) { return *out = graph, ++live_graphs, 0; }
int cudaGraphExecDestroy() { return --live_graphs, 0; }
int cudaGraphLaunch() { return this_thread_captures ? cudaErrorStreamCaptureUnsupported : (++graph_launches, 0); }

// Launches and waits

static __thread cudaStream_t configured_stream;

int __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  return configured_stream = stream, 0;
}

int __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared, cudaStream_t* stream) {
  return *stream = configured_stream, 0;
}

int cudaLaunchKernel(void* kernel, dim3 grid, dim3 block, void** arguments, size_t shared, cudaStream_t stream) {
  return launch_on(stream);
}

int __cudaLaunchKernel() __attribute__((alias("cudaLaunchKernel")));
int cudaLaunchKernelExC(const cudaLaunchConfig_t* config) { return launch_on(config->stream); }
int cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t stream) { return launch_on(stream); }
int cudaStreamSynchronize(cudaStream_t stream) { return wait_for(stream); }
int cudaDeviceSynchronize() { return wait_for(capture.stream); }
int cudaEventSynchronize() { return wait_for(NULL); }
int cudaEventQuery() { return events_are_pending ? cudaErrorNotReady : 0; }

// What is read back is a flag or a zero, so that every comparison passes or every one fails.
int cudaMemcpyAsync(void* to, const void* from, size_t size, int kind, cudaStream_t stream) {
  if (kind == cudaMemcpyDeviceToHost) memset(to, size == 1 && !flags_read_false, size);
  return launch_on(stream);
}

// Memory and the machine

int cudaMalloc(void** out, size_t size) {
  this_threads_context += !this_threads_context;
  *out = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return *out == MAP_FAILED ? cudaErrorMemoryAllocation : 0;
}

int cudaHostAlloc() __attribute__((alias("cudaMalloc")));
int cudaMemGetInfo(size_t* spare, size_t* total) { return *spare = *total = kMemory, 0; }
int cudaGetDeviceCount(int* count) { return *count = 2, 0; }
int cudaGetDevice(int* device) { return *device = this_threads_context ? this_threads_context - 1 : 0, 0; }
int cudaSetDevice(int device) { return this_threads_context = device + 1, 0; }
int cudaDriverGetVersion(int* version) { return *version = 13000, 0; }
int cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { return *least = 0, *greatest = -1, 0; }
int cudaStreamCreateWithPriority(void** stream) { return *stream = malloc(1), 0; }
int cudaEventCreateWithFlags(void** event) { return *event = malloc(1), 0; }
int cudaEventElapsedTime(float* milliseconds) { return *milliseconds = 1, 0; }
int cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks) { return *blocks = 2, 0; }
const char* cudaGetErrorString() { return "refused by the mock"; }

int cudaDeviceGetAttribute(int* value, int attribute) {
  return *value = attribute == cudaDevAttrMultiProcessorCount ? kProcessors : 1024, 0;
}

int cudaFuncGetAttributes(struct cudaFuncAttributes* attributes) {
  memset(attributes, 0, sizeof *attributes);
  return attributes->maxThreadsPerBlock = 1024, attributes->ptxVersion = 90, 0;
}

int cudaGetDeviceProperties(struct cudaDeviceProp* device) {
  memset(device, 0, sizeof *device);
  strcpy(device->name, "mock GPU");
  device->major = 9, device->warpSize = 32, device->multiProcessorCount = kProcessors;
  device->totalGlobalMem = kMemory, device->l2CacheSize = 50 << 20;
  device->sharedMemPerBlock = 48 << 10;
  device->sharedMemPerBlockOptin = device->sharedMemPerMultiprocessor = kSharedMemory;
  device->regsPerBlock = device->regsPerMultiprocessor = 1 << 16;
  device->maxThreadsPerBlock = 1024, device->maxThreadsPerMultiProcessor = 2048;
  device->maxBlocksPerMultiProcessor = 32;
  for (int axis = 0; axis < 3; ++axis) {
    device->maxGridSize[axis] = axis ? 65535 : 2147483647;
    device->maxThreadsDim[axis] = axis < 2 ? 1024 : 64;
  }
  return 0;
}

int cudaGetDriverEntryPointByVersion(const char* name, void** function, int version, long flags, int* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (status) *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return 0;
}

// The driver, for Triton and the executor. `cuda.h` declares these in full, so they get their names from the assembler.

#define DRIVER(name, ...)                 \
  int mock_##name(__VA_ARGS__) asm(#name); \
  int mock_##name(__VA_ARGS__)

DRIVER(cuLaunchKernelEx, const CUlaunchConfig* config, CUfunction function, void** arguments) {
  if ((long)function != this_threads_context) {
    return this_threads_context ? CUDA_ERROR_INVALID_HANDLE : CUDA_ERROR_INVALID_CONTEXT;
  }
  const int error = on_launch ? on_launch(config, function, arguments) : 0;
  return error ? error : launch_on(config->hStream);
}

DRIVER(cuLaunchKernel, CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
       unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void** arguments) {
  const CUlaunchConfig config = {grid_x, grid_y, grid_z, block_x, block_y, block_z, shared, stream};
  return mock_cuLaunchKernelEx(&config, function, arguments);
}

DRIVER(cuGetErrorString, int error, const char** text) { return *text = cudaGetErrorString(), 0; }
DRIVER(cuDeviceGet, int* device, int number) { return *device = number, 0; }
DRIVER(cuDriverGetVersion, int* version) { return cudaDriverGetVersion(version); }
DRIVER(cuCtxGetCurrent, long* context) { return *context = this_threads_context, 0; }
DRIVER(cuCtxSetCurrent, long context) { return this_threads_context = context, 0; }
DRIVER(cuCtxGetDevice, int* device) { return cudaGetDevice(device); }
DRIVER(cuDevicePrimaryCtxRetain, long* context, int device) { return *context = device + 1, 0; }
DRIVER(cuModuleLoadData, long* module) { return *module = this_threads_context, 0; }
DRIVER(cuModuleLoad, long* module) { return mock_cuModuleLoadData(module); }
DRIVER(cuModuleGetFunction, long* function, long module) { return *function = module, 0; }
DRIVER(cuDevicePrimaryCtxGetState, int device, unsigned* flags, int* active) { return *flags = 0, *active = 1, 0; }
DRIVER(cuStreamIsCapturing, cudaStream_t stream, void* status) { return cudaStreamIsCapturing(stream, status); }

DRIVER(cuDeviceGetAttribute, int* value, int attribute) {
  return *value = attribute == CU_DEVICE_ATTRIBUTE_WARP_SIZE ? 32 : kSharedMemory, 0;
}

DRIVER(cuPointerGetAttribute, void** value, int attribute, void* pointer) {
  return attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER ? (*value = pointer, 0) : 0;
}

DRIVER(cuFuncGetAttribute, int* value, int attribute) {
  return *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0, 0;
}

// cuBLAS. A handle holds its stream.

int cublasCreate_v2(cudaStream_t** handle) { return *handle = calloc(1, sizeof **handle), 0; }
int cublasSetStream_v2(cudaStream_t* handle, cudaStream_t stream) { return *handle = stream, 0; }
int cublasGemmEx(cudaStream_t* handle) { return launch_on(*handle); }

#define LIKE_GEMM(name) int name() __attribute__((alias("cublasGemmEx")));

LIKE_GEMM(cublasSgemm_v2) LIKE_GEMM(cublasDgemm_v2) LIKE_GEMM(cublasSgemmEx) LIKE_GEMM(cublasGemmStridedBatchedEx)
LIKE_GEMM(cublasSgemmStridedBatched) LIKE_GEMM(cublasDgemmStridedBatched)

int cublasLtMatmulAlgoGetHeuristic(void* handle, void* product, void* a, void* b, void* c, void* d, void* preference,
                                   int wanted, void* results, int* found) {
  return *found = 1, 0;
}

int cublasLtMatmul(void* handle, void* product, void* alpha, void* a, void* a_layout, void* b, void* b_layout,
                   void* beta, void* c, void* c_layout, void* d, void* d_layout, void* algorithm, void* workspace,
                   size_t workspace_bytes, cudaStream_t stream) {
  return launch_on(stream);
}

#define IGNORED(name) \
  DRIVER(name) { return 0; }

IGNORED(__cudaGetKernel) IGNORED(cudaFree) IGNORED(cudaFreeHost) IGNORED(cudaGraphDestroy)
IGNORED(cudaGetLastError) IGNORED(cudaPeekAtLastError) IGNORED(cudaFuncSetAttribute)
IGNORED(cudaEventRecord) IGNORED(cudaEventRecordWithFlags) IGNORED(cudaEventDestroy)
IGNORED(cudaStreamQuery) IGNORED(cudaStreamWaitEvent)
IGNORED(cuInit) IGNORED(cuModuleUnload) IGNORED(cuCtxGetLimit) IGNORED(cuCtxSetLimit)
IGNORED(cuFuncSetAttribute) IGNORED(cuFuncSetCacheConfig) IGNORED(cuOccupancyMaxActiveClusters)
IGNORED(cuPointerGetAttributes)
IGNORED(cuTensorMapEncodeTiled) IGNORED(cuTensorMapEncodeIm2col)
IGNORED(cublasSetWorkspace_v2) IGNORED(cublasSetMathMode) IGNORED(cublasGetMathMode) IGNORED(cublasDestroy_v2)
IGNORED(cublasLtMatmulDescCreate) IGNORED(cublasLtMatmulDescSetAttribute) IGNORED(cublasLtMatmulDescDestroy)
IGNORED(cublasLtMatrixLayoutCreate) IGNORED(cublasLtMatrixLayoutSetAttribute) IGNORED(cublasLtMatrixLayoutDestroy)
IGNORED(cublasLtMatmulPreferenceCreate) IGNORED(cublasLtMatmulPreferenceSetAttribute)
IGNORED(cublasLtMatmulPreferenceDestroy)
