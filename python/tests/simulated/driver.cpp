// The calls of NVIDIA's driver that Shoal makes, against the real header, on host memory.
#include <cuda.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <map>
#include <numeric>
#include <string>
#include <vector>

#include "stream.h"

// ---- Shoal's own kernels, with their threads run one at a time in a scrambled order

struct CUfunc_st {
    std::function<std::function<void()>(void**)> bind;
};
static std::map<std::string, CUfunc_st> kernels;

template <class... Types>
static bool keep(const char* name, void (*kernel)(Types...)) {
    kernels[name].bind = [kernel](void** places) -> std::function<void()> {
        std::tuple<Types...> values{*(Types*)*places++...};
        return [=] { std::apply(kernel, values); };
    };
    return true;
}

namespace gpu {
static struct { unsigned x; } blockIdx, blockDim, threadIdx;
using std::max;
template <class T> T atomicExch(T* at, T value) { return std::exchange(*at, value); }
template <class T> T atomicAdd(T* at, T value) { return std::exchange(*at, *at + value); }
template <class T> T atomicOr(T* at, T value) { return std::exchange(*at, *at | value); }
template <class T> T atomicMax(T* at, T value) { return std::exchange(*at, max(*at, value)); }
template <class T> T atomicCAS(T* at, T old, T value) { return std::exchange(*at, *at == old ? value : *at); }
static unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
static int __clz(unsigned value) { return value ? __builtin_clz(value) : 32; }
static long long __float2ll_rn(float value) { return llrintf(value); }
static float widen(unsigned short half) { return __builtin_bit_cast(_Float16, half); }
static unsigned short narrow(float value) { return __builtin_bit_cast(unsigned short, (_Float16)value); }
#define __device__
#define KERNEL(name, ...) \
    static void name(__VA_ARGS__); \
    static bool has_##name = keep(#name, name); \
    static void name(__VA_ARGS__)
#include "kernels.cu"
}  // namespace gpu

// ---- Streams

struct Queue {
    std::deque<Work> work;
    size_t issued = 0, done = 0;

    bool run_to(size_t end) {
        for (; done < end; done++, work.pop_front()) {
            if (!work.front()()) return false;
        }
        return true;
    }
};
struct CUevent_st {
    Queue* queue;
    size_t end;
};

std::recursive_mutex everything;
static Queue default_stream;
static thread_local std::vector<long> contexts;
static std::map<CUdeviceptr, size_t> allocations;
static long long room = 1ll << 36;

static Queue* queue_of(void* stream) { return stream ? (Queue*)stream : &default_stream; }
int current_device() { return contexts.empty() ? -1 : contexts.back() - 1; }

void enqueue(void* stream, Work work) {
    std::lock_guard lock(everything);
    queue_of(stream)->work.push_back(work), queue_of(stream)->issued++;
}

static bool is_over(CUevent_st event) {
    std::lock_guard lock(everything);
    return event.queue->run_to(event.end);
}

static CUevent_st end_of(void* stream) {
    std::lock_guard lock(everything);
    return {queue_of(stream), queue_of(stream)->issued};
}

static void await(CUevent_st event) {
    while (!is_over(event)) usleep(100);
}

void finish(void* stream) { await(end_of(stream)); }

#define DOES(...) { if (current_device() < 0) return CUDA_ERROR_INVALID_CONTEXT; __VA_ARGS__; return CUDA_SUCCESS; }
#define LATER(...) DOES(enqueue(stream, [=] { __VA_ARGS__; return true; }))

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned, int) DOES(*stream = (CUstream) new Queue)
CUresult cuStreamDestroy(CUstream) DOES()
CUresult cuStreamSynchronize(CUstream stream) DOES(finish(stream))
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) DOES(enqueue(stream, [at = *event] { return is_over(at); }))
CUresult cuEventCreate(CUevent* event, unsigned) DOES(*event = new CUevent_st{&default_stream, 0})
CUresult cuEventRecord(CUevent event, CUstream stream) DOES(*event = end_of(stream))
CUresult cuEventQuery(CUevent event) DOES(if (!is_over(*event)) return CUDA_ERROR_NOT_READY)
CUresult cuEventSynchronize(CUevent event) DOES(await(*event))
CUresult cuEventDestroy(CUevent event) DOES(delete event)
CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char byte, size_t len, CUstream stream) LATER(memset((void*)to, byte, len))
CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t len, CUstream stream) LATER(memcpy((void*)to, (void*)from, len))
CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t len, CUstream stream) LATER(memcpy((void*)to, from, len))
CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t len, CUstream stream) LATER(memcpy(to, (void*)from, len))

// ---- Memory. It starts full of NaNs, and ends at a page that faults.

static size_t padded(size_t len) { return (len + 15) / 16 * 16; }
static size_t paged(size_t len) { return (len + 4095) / 4096 * 4096; }

CUresult cuMemAlloc(CUdeviceptr* address, size_t len) DOES(
    std::lock_guard lock(everything);
    if ((long long)len > room) return CUDA_ERROR_OUT_OF_MEMORY;
    char* end = (char*)mmap(0, paged(len) + 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) + paged(len);
    mprotect(end, 4096, PROT_NONE);
    *address = (CUdeviceptr)memset(end - padded(len), 0xff, len);
    room -= allocations[*address] = len
)
CUresult cuMemFree(CUdeviceptr address) DOES(
    std::lock_guard lock(everything);
    const size_t len = allocations.extract(address).mapped();
    mprotect((char*)address + padded(len) - paged(len), paged(len), PROT_NONE);
    room += len
)
CUresult cuMemHostAlloc(void** address, size_t len, unsigned) DOES(*address = aligned_alloc(4096, len))
CUresult cuMemFreeHost(void* address) DOES(free(address))

// ---- Devices. SIMULATED_GPUS is their number.

CUresult cuInit(unsigned) { return number_in("SIMULATED_GPUS", 1) ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE; }
CUresult cuDeviceGetCount(int* count) { return *count = number_in("SIMULATED_GPUS", 1), CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) { return *context = (CUcontext)(device + 1l), CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return contexts.push_back((long)context), CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext*) DOES(contexts.pop_back())

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    memset(uuid, visible ? visible[2 * device] : '0' + device, sizeof *uuid);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
    const int architecture = number_in("SIMULATED_ARCHITECTURE", 90);
    *value = attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? architecture / 10 : architecture % 10;
    return CUDA_SUCCESS;
}

// It takes only what the real NVRTC has made for this architecture, with every kernel in it.
CUresult cuModuleLoadData(CUmodule* module, const void* image) DOES(
    const char* bytes = (const char*)image;
    const std::string whole(bytes, *(const size_t*)(bytes + 0x28));  // Up to the ELF's section headers.
    bool is_right = whole.starts_with("\177ELF") && whole.find("sm_" + std::to_string(number_in("SIMULATED_ARCHITECTURE", 90))) != whole.npos;
    for (auto& [name, _] : kernels) is_right &= whole.find(".text." + name + '\0') != whole.npos;
    if (!is_right) return CUDA_ERROR_NO_BINARY_FOR_GPU;
    *module = (CUmodule)&kernels
)
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) DOES(*function = &kernels.at(name))

CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned, unsigned, unsigned block, unsigned, unsigned,
                        unsigned, CUstream stream, void** places, void**) {
    const auto kernel = function->bind(places);
    const size_t count = (size_t)blocks * block;
    if (count == 0) return CUDA_ERROR_INVALID_VALUE;
    LATER(
        size_t stride = 1 + rand() % count, at = rand() % count;
        while (std::gcd(stride, count) > 1) stride++;
        for (size_t turn = 0; turn < count; turn++, at = (at + stride) % count) {
            gpu::blockDim.x = block, gpu::blockIdx.x = at / block, gpu::threadIdx.x = at % block;
            kernel();
        }
    )
}

// ---- For the tests

// NVRTC asks a driver for its cache.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

extern "C" void simulated_finish() { finish(nullptr); }
extern "C" void simulated_leave_room(long long bytes) { room = bytes; }

// Autograd asks for these two. PyTorch must first see no GPU, or it would guard it with CUDA's runtime.
static bool is_shown;
extern "C" void simulated_show_pytorch() { is_shown = true; }
namespace c10::cuda {
signed char device_count() { return is_shown ? 8 : 0; }
}
CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned*, int* is_active) { return *is_active = 1, CUDA_SUCCESS; }
