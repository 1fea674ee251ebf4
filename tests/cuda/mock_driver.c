/* A stand-in for libcuda, under which the real numba-cuda compiles, allocates, copies and launches. Nothing is computed.
 *
 * The card's memory is the host's. Each call is checked as a driver would check it, and more strictly for addresses.
 * A failed launch makes every later call fail too, as a fault in a kernel does.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201, ILLEGAL_ADDRESS = 700,
       NOT_SUPPORTED = 801, CAPTURE_UNSUPPORTED = 900 };
typedef void *Handle;
typedef struct Block { char *start; size_t size; struct Block *next; } Block;

static Block *blocks;
static size_t used;
static int fault, is_capturing;
static uintptr_t last_handle = 0x10000;
static __thread Handle contexts[64];
static __thread int depth;
static Handle const CONTEXT = (Handle)0xc0de00;

/* For the tests to read and set */
size_t mock_capacity = (size_t)80 << 30;
long mock_launches, mock_graph_launches, mock_allocations, mock_bytes_uploaded, mock_bytes_downloaded;
int (*mock_check_launch)(Handle kernel, void **parameters);

int mock_is_allocated(char *start, size_t size) {
    for (Block *block = blocks; block; block = block->next)
        if (block->start <= start && start + size <= block->start + block->size) return 1;
    return 0;
}

static int state(void) { return depth ? fault : INVALID_CONTEXT; }
static int make_handle(Handle *handle) { *handle = (Handle)(last_handle += 16); return SUCCESS; }
static int succeed(void) { return SUCCESS; }

/* The card: an H100 */
int cuInit(unsigned flags) { return SUCCESS; }
int cuDriverGetVersion(int *version) { *version = 13000; return SUCCESS; }
int cuDeviceGetCount(int *count) { *count = 1; return SUCCESS; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return SUCCESS; }
int cuDeviceGetName(char *name, int length, int device) { strncpy(name, "Mock GPU", length); return SUCCESS; }
int cuDeviceGetUuid(char *uuid, int device) { memset(uuid, 1, 16); return SUCCESS; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    enum { MULTIPROCESSORS = 16, CAPABILITY_MAJOR = 75, CAPABILITY_MINOR = 76 };
    *value = attribute == CAPABILITY_MAJOR ? 9 : attribute == CAPABILITY_MINOR ? 0 : attribute == MULTIPROCESSORS ? 132 : 1;
    return SUCCESS;
}
int cuGetErrorName(int error, const char **name) {
    *name = error == OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_OF_THE_MOCK";
    return SUCCESS;
}
int cuGetErrorString(int error, const char **text) { return cuGetErrorName(error, text); }

/* Contexts, of which each thread has a stack */
int cuDevicePrimaryCtxRetain(Handle *context, int device) { *context = CONTEXT; return SUCCESS; }
int cuCtxGetCurrent(Handle *context) { *context = depth ? contexts[depth - 1] : NULL; return SUCCESS; }
int cuCtxPushCurrent(Handle context) {
    if (depth == 64) return INVALID_VALUE;
    contexts[depth++] = context;
    return SUCCESS;
}
int cuCtxPopCurrent(Handle *context) {
    if (context) cuCtxGetCurrent(context);
    depth -= depth > 0;
    return SUCCESS;
}
int cuCtxSetCurrent(Handle context) { cuCtxPopCurrent(NULL); return context ? cuCtxPushCurrent(context) : SUCCESS; }
int cuCtxGetDevice(int *device) { *device = 0; return depth ? SUCCESS : INVALID_CONTEXT; }

/* Memory. An asynchronous upload reads its source as late as it may: at the next call that waits. */
static struct { void *target, *source; size_t size; } uploads[4096];
static int upload_count;
static void finish_uploads(void) {
    for (int i = 0; i < upload_count; i++) memcpy(uploads[i].target, uploads[i].source, uploads[i].size);
    upload_count = 0;
}
int cuMemGetInfo(size_t *left, size_t *total) { *total = mock_capacity; *left = mock_capacity - used; return state(); }
int cuMemAllocManaged(void **start, size_t size, unsigned flags) { return NOT_SUPPORTED; }
int cuMemAlloc(void **start, size_t size) {
    if (state() || !size) return state() ? state() : INVALID_VALUE;
    if (used + size > mock_capacity || !(*start = calloc(size, 1))) return OUT_OF_MEMORY;
    Block *block = malloc(sizeof(Block));
    *block = (Block){*start, size, blocks};
    blocks = block, used += size, mock_allocations++;
    return SUCCESS;
}
int cuMemFree(char *start) {
    finish_uploads();
    for (Block **link = &blocks, *block; (block = *link); link = &block->next)
        if (block->start == start) {
            *link = block->next, used -= block->size;
            free(start), free(block);
            return SUCCESS;
        }
    return INVALID_VALUE;
}
static int copy(void *target, void *source, size_t size, char *on_card, long *count) {
    if (state() || is_capturing) return is_capturing ? CAPTURE_UNSUPPORTED : state();
    if (!mock_is_allocated(on_card, size)) return INVALID_VALUE;
    if (source) finish_uploads(), memcpy(target, source, size);
    *count += size;
    return SUCCESS;
}
int cuMemcpyHtoD(void *target, void *source, size_t size) { return copy(target, source, size, target, &mock_bytes_uploaded); }
int cuMemcpyDtoH(void *target, void *source, size_t size) { return copy(target, source, size, source, &mock_bytes_downloaded); }
int cuMemcpyHtoDAsync(void *target, void *source, size_t size, Handle stream) {
    int error = upload_count == 4096 ? OUT_OF_MEMORY : cuMemcpyHtoD(target, NULL, size);
    if (!error) uploads[upload_count].target = target, uploads[upload_count].source = source, uploads[upload_count++].size = size;
    return error;
}
int cuMemcpyDtoHAsync(void *target, void *source, size_t size, Handle stream) { return cuMemcpyDtoH(target, source, size); }

/* Streams and graphs */
int cuStreamCreate(Handle *stream) { return make_handle(stream); }
int cuStreamGetCtx(Handle stream, Handle *context) { *context = CONTEXT; return SUCCESS; }
int cuStreamSynchronize(Handle stream) { finish_uploads(); return is_capturing ? CAPTURE_UNSUPPORTED : state(); }
int cuStreamBeginCapture(Handle stream, int mode) { is_capturing = 1; return state(); }
int cuStreamEndCapture(Handle stream, Handle *graph) { is_capturing = 0; return make_handle(graph); }
int cuGraphInstantiate(Handle *executable) { return make_handle(executable); }
int cuGraphInstantiateWithFlags(Handle *executable) { return make_handle(executable); }
int cuGraphLaunch(Handle executable, Handle stream) { mock_graph_launches++; return state(); }

/* Kernels */
int cuLibraryLoadData(Handle *library) { return make_handle(library); }
int cuLibraryGetKernel(Handle *kernel) { return make_handle(kernel); }
int cuKernelGetFunction(Handle *function) { return make_handle(function); }
int cuKernelGetAttribute(int *value) { *value = 1024; return SUCCESS; }
int cuLaunchKernel(Handle kernel, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
                   unsigned threads_y, unsigned threads_z, unsigned shared_bytes, Handle stream, void **parameters) {
    if (state()) return state();
    if (blocks < 1 || blocks > INT32_MAX || threads < 1 || threads > 1024) return INVALID_VALUE;
    if (blocks_y != 1 || blocks_z != 1 || threads_y != 1 || threads_z != 1) return INVALID_VALUE;
    mock_launches++;
    if (getenv("MOCK_DRIVER_FAULT_AT") && mock_launches == atol(getenv("MOCK_DRIVER_FAULT_AT"))) fault = ILLEGAL_ADDRESS;
    return mock_check_launch && !mock_check_launch(kernel, parameters) ? INVALID_VALUE : SUCCESS;
}
int cuLaunchKernelEx(unsigned *sizes, Handle kernel, void **parameters) {
    return cuLaunchKernel(kernel, sizes[0], sizes[1], sizes[2], sizes[3], sizes[4], sizes[5], sizes[6], NULL, parameters);
}

/* How the bindings find all of the above. Whatever else they ask for does nothing. */
int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *found) {
    Dl_info this_file;
    dladdr(succeed, &this_file);
    *function = dlsym(dlopen(this_file.dli_fname, RTLD_NOW), name);
    if (!*function) *function = succeed;
    if (found) *found = SUCCESS;
    return SUCCESS;
}
