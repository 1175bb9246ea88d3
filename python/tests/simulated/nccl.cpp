// The calls of NCCL that Shoal makes, against the real header. Ranks meet through files in the
// current folder, and `nccl.log` there has each opening and abort.
//
// SIMULATED_FAULT is "KIND RANK CALL TIMES". Call 0 is a communicator's opening, and 1 its first transfer.
//   hang   It never ends          fail   It gives an error, and nonsense to the others once aborted
//   wrong  Its result is wrong    die    The process is killed
#define __CUDA_RUNTIME_H__
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;
#include <stddef.h>

#include <nccl.h>
#include <signal.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <sstream>
#include <vector>

#include "stream.h"

using std::string, std::to_string;

struct Post {
    string name;
    const void* bytes;
    size_t len;
};

struct Transfer {
    std::vector<Post> posts;
    std::vector<string> needs;
    std::function<void(std::vector<string>&)> end;
};

struct ncclComm {
    string id;
    int rank, size, calls = 0, collectives = 0, polls = 0;
    std::map<string, int> messages;
    ncclResult_t error = ncclSuccess;
    bool is_open = false, is_aborted = false;
    string fault;
    // As in NCCL's non-blocking mode, it reaches the stream only after the call has returned.
    Work starting;
    cudaStream_t stream = nullptr;
};

static thread_local struct {
    ncclComm* own;
    std::vector<Transfer> transfers;
} group;

static void write(const string& name, const void* bytes, size_t len) {
    std::ofstream("nccl/" + name + "~").write((const char*)bytes, len);
    std::filesystem::rename("nccl/" + name + "~", "nccl/" + name);
}

static void note(ncclComm* own, const string& what) {
    std::ofstream("nccl.log", std::ios::app) << what + " " + own->id + " " + to_string(own->rank) + "\n";
}

static string fault_of(ncclComm* own) {
    string kind;
    int rank = -1, call, times;
    std::istringstream(getenv("SIMULATED_FAULT") ?: "") >> kind >> rank >> call >> times;
    for (int time = 0; rank == own->rank && call == own->calls && time < times; time++) {
        if (!std::filesystem::create_directory("struck-" + to_string(time))) continue;
        if (kind == "die") raise(SIGKILL);
        return kind;
    }
    return "";
}

ncclResult_t ncclGetVersion(int* version) { return *version = number_in("SIMULATED_NCCL_VERSION", NCCL_VERSION_CODE), ncclSuccess; }
const char* ncclGetErrorString(ncclResult_t error) { return error == ncclRemoteError ? "remote error" : "invalid usage"; }
const char* ncclGetLastError(ncclComm_t) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    static int count;
    // Every byte has to arrive.
    const string text = to_string(getpid()) + "." + to_string(count++);
    memset(id, 0, sizeof *id), text.copy(id->internal, text.size()), id->internal[sizeof *id - 1] = 1;
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* made, int size, ncclUniqueId id, int rank, ncclConfig_t* given) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    memcpy(&config, given, std::min(given->size, sizeof config));
    const bool is_sound = config.magic == NCCL_API_MAGIC && config.version >= NCCL_VERSION(2, 14, 0) &&
                          config.blocking == 0 && config.cgaClusterSize == NCCL_CONFIG_UNDEF_INT;
    if (!is_sound || id.internal[sizeof id - 1] != 1 || current_device() < 0) return ncclInvalidArgument;
    ncclComm* own = *made = new ncclComm{id.internal, rank, size};
    std::filesystem::create_directory("nccl");
    note(own, "open");
    if ((own->fault = fault_of(own)).empty()) write(own->id + "-here-" + to_string(rank), "", 0);
    return ncclInProgress;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t own, ncclResult_t* state) {
    std::lock_guard lock(everything);
    if (own->is_aborted) abort();
    if (!own->is_open) {
        own->is_open = true;
        for (int rank = 0; rank < own->size; rank++) own->is_open &= std::filesystem::exists("nccl/" + own->id + "-here-" + to_string(rank));
    }
    if (own->starting && ++own->polls % 3 == 0) enqueue(own->stream, std::exchange(own->starting, nullptr));
    *state = own->starting ? ncclInProgress : own->fault == "fail" ? ncclRemoteError : own->is_open ? ncclSuccess : ncclInProgress;
    return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t own) {
    if (!own) return ncclSuccess;
    note(own, "abort");
    own->is_aborted = true;
    if (own->stream) finish(own->stream);
    // Time enough for the others to take its nonsense for a result.
    if (own->fault == "fail") usleep(300'000);
    return ncclSuccess;
}

ncclResult_t ncclGroupStart() { return group = {}, ncclSuccess; }

ncclResult_t ncclGroupEnd() {
    ncclComm* own = group.own;
    if (!own) return ncclSuccess;
    if (own->starting || !own->is_open || own->is_aborted) return ncclInvalidUsage;
    own->calls++, own->fault = fault_of(own);
    own->starting = [own, transfers = group.transfers, is_posted = false]() mutable {
        if (!own->is_aborted && (own->fault == "hang" || own->fault == "fail")) return false;
        for (auto& transfer : is_posted ? std::vector<Transfer>() : transfers) {
            for (auto& [name, bytes, len] : transfer.posts) write(name, own->fault.empty() ? bytes : string(len, 0x4f).data(), len);
        }
        is_posted = true;
        std::vector<std::vector<string>> parts;
        for (auto& transfer : transfers) {
            parts.emplace_back();
            for (auto& name : transfer.needs) {
                std::ifstream file("nccl/" + name);
                if (!file) return own->is_aborted;
                parts.back().push_back((std::ostringstream() << file.rdbuf()).str());
            }
        }
        for (size_t at = 0; at < transfers.size(); at++) transfers[at].end(parts[at]);
        return true;
    };
    return ncclInProgress;
}

static ncclResult_t add(ncclComm* own, cudaStream_t stream, Transfer transfer) {
    group.own = own, own->stream = stream;
    group.transfers.push_back(transfer);
    return ncclSuccess;
}

// Gives `end` every rank's `len` bytes.
static ncclResult_t pool(ncclComm* own, cudaStream_t stream, const char* kind, const void* bytes, size_t len,
                         std::function<void(std::vector<string>&)> end) {
    const string name = own->id + "-" + to_string(own->collectives++) + kind + to_string(len) + "-";
    Transfer transfer{{{name + to_string(own->rank), bytes, len}}, {}, end};
    for (int rank = 0; rank < own->size; rank++) transfer.needs.push_back(name + to_string(rank));
    return add(own, stream, transfer);
}

struct Brain {
    uint16_t bits;
    Brain(float value) : bits((__builtin_bit_cast(uint32_t, value) + 0x8000) >> 16) {}
    operator float() const { return __builtin_bit_cast(float, (uint32_t)bits << 16); }
};

template <class T>
static void fold(std::vector<string>& parts, size_t first, size_t count, ncclRedOp_t op, void* to) {
    for (size_t at = 0; at < count; at++) {
        T all = ((T*)parts[0].data())[first + at];
        for (size_t rank = 1; rank < parts.size(); rank++) {
            const T it = ((T*)parts[rank].data())[first + at];
            all = op == ncclProd ? T(all * it) : op == ncclMax ? std::max(all, it) : op == ncclMin ? std::min(all, it) : T(all + it);
        }
        ((T*)to)[at] = op == ncclAvg ? T(all / (T)parts.size()) : all;
    }
}

using Fold = std::pair<size_t, decltype(&fold<float>)>;
template <class T> static const Fold of = {sizeof(T), fold<T>};
static const std::map<ncclDataType_t, Fold> types = {
    {ncclInt8, of<int8_t>}, {ncclUint8, of<uint8_t>}, {ncclInt32, of<int32_t>}, {ncclUint32, of<uint32_t>},
    {ncclInt64, of<int64_t>}, {ncclUint64, of<uint64_t>}, {ncclFloat16, of<_Float16>}, {ncclFloat32, of<float>},
    {ncclFloat64, of<double>}, {ncclBfloat16, of<Brain>},
};
#define BYTES (count * types.at(type).first)
#define FOLD(first) types.at(type).second(parts, first, count, op, to)

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t own, cudaStream_t stream) {
    return pool(own, stream, "allreduce", from, BYTES, [=](auto& parts) { FOLD(0); });
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op, int root, ncclComm_t own, cudaStream_t stream) {
    return pool(own, stream, "reduce", from, BYTES, [=](auto& parts) { if (own->rank == root) FOLD(0); });
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t op, ncclComm_t own, cudaStream_t stream) {
    return pool(own, stream, "scatter", from, BYTES * own->size, [=](auto& parts) { FOLD(count * own->rank); });
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root, ncclComm_t own, cudaStream_t stream) {
    return pool(own, stream, "broadcast", from, BYTES, [=](auto& parts) { parts[root].copy((char*)to, BYTES); });
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type, ncclComm_t own, cudaStream_t stream) {
    return pool(own, stream, "gather", from, BYTES, [=](auto& parts) {
        for (int rank = 0; rank < own->size; rank++) parts[rank].copy((char*)to + rank * BYTES, BYTES);
    });
}

static string message(ncclComm* own, const string& side, int from, int to, size_t len) {
    const string pair = "-" + to_string(from) + "-" + to_string(to) + "-";
    return own->id + pair + to_string(own->messages[side + pair]++) + "-" + to_string(len);
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer, ncclComm_t own, cudaStream_t stream) {
    return add(own, stream, {{{message(own, "send", own->rank, peer, BYTES), from, BYTES}}, {}, [](auto&) {}});
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t own, cudaStream_t stream) {
    return add(own, stream, {{}, {message(own, "receive", peer, own->rank, BYTES)}, [=](auto& parts) { parts[0].copy((char*)to, BYTES); }});
}
