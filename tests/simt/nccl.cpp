// A stand-in for NCCL: its communicators and groups, and how operations get onto streams. Ranks are processes on this
// host. Where the real library would hang or corrupt data, this one rejects the call.
#include <fmt/format.h>
#include <nccl.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <fstream>
#include <mutex>
#include <set>
#include <thread>
#include <tuple>

#include "tests/simt/nccl_operation.h"

struct ncclComm {
    std::shared_ptr<titanite::simt::Mesh> mesh;
    int device;
    cudaEvent_t last_launch = nullptr;
    std::set<std::pair<titanite::simt::NcclOperation::Kind, int>> connected;  // with the peer, if there is one
    std::vector<std::string> names;  // of its members, for the log: their ranks under mpirun
    int64_t bytes = 0;               // of the GPU's memory
};

namespace titanite::simt {
namespace {

using Kind = NcclOperation::Kind;

constexpr std::string_view id_prefix = "titanite-simt-nccl-";

// What the real library takes at most, over NVLink.
constexpr int64_t mebibyte = 1 << 20;
constexpr int64_t bytes_to_start = 509 * mebibyte;
constexpr int64_t bytes_for_collectives = 576 * mebibyte;  // at the first, unless NCCL_RUNTIME_CONNECT=0
constexpr int64_t bytes_for_direction = 192 * mebibyte;    // at the first message to a peer, and at the first from it

struct Call {
    NcclOperation operation;
    ncclComm_t communicator;
    cudaStream_t stream;
};

struct Library {
    std::mutex mutex;  // for `communicators`, which a watchdog's thread may ask about
    std::set<ncclComm_t> communicators;
    std::set<std::string> used_ids;
    int group_depth = 0;
    std::vector<Call> group;
    std::string last_error;
    std::atomic<ncclResult_t> async_error = ncclSuccess;
    int64_t launches = 0;
};

Library& library() {
    static auto& state = *new Library;  // outlives the static objects that hold a communicator
    return state;
}

std::string environment(const char* name) {
    const char* value = std::getenv(name);
    return value != nullptr ? value : "";
}

// --- Checks

void check_cuda(cudaError_t status) { require(status == cudaSuccess, "NCCL: CUDA error {}", static_cast<int>(status)); }

void check_thread(const char* call) {
    static const pid_t first = gettid();
    require(gettid() == first, "{}: all NCCL work must be issued by one thread", call);
}

void check_outside_group(const char* call) {
    check_thread(call);
    require(library().group_depth == 0, "{} inside a group is unsupported", call);
}

ncclComm& live(ncclComm_t communicator, const char* call) {
    const std::lock_guard lock(library().mutex);
    require(library().communicators.contains(communicator),
            "{}: the communicator was never made, or has been destroyed", call);
    return *communicator;
}

void check_config(const ncclConfig_t* config) {
    if (config == nullptr) return;
    const ncclConfig_t fresh = NCCL_CONFIG_INITIALIZER;
    require(config->magic == fresh.magic, "NCCL: a config must start as NCCL_CONFIG_INITIALIZER");
    require(config->blocking == fresh.blocking || config->blocking == 1,
            "NCCL: non-blocking communicators are unsupported");
}

// --- Launching

// A GPU would go on with these while its host waits for another. Here only one thread at a time may wait in a mesh.
void finish_launches() {
    for (const ncclComm* communicator : library().communicators)
        if (communicator->last_launch != nullptr) check_cuda(cudaEventSynchronize(communicator->last_launch));
}

bool take_memory(ncclComm& communicator, int64_t bytes) {
    if (!charge_memory(bytes)) {
        library().last_error = "Cuda failure 2 'out of memory'";
        return false;
    }
    communicator.bytes += bytes;
    return true;
}

bool connects_at_once() {
    static const bool at_once = environment("NCCL_RUNTIME_CONNECT") == "0";
    return at_once;
}

// The first use of a collective, or of a direction to a peer, takes memory, and blocks the host until the peers make
// their own calls. False if there is not enough.
bool connect(ncclComm& communicator, const std::vector<NcclOperation>& operations) {
    Mesh& mesh = *communicator.mesh;
    const auto has_collectives = [&] {
        return connects_at_once() || std::ranges::any_of(communicator.connected, [](const auto& connection) {
                   return connection.second == NcclOperation::none;
               });
    };
    std::vector<Swap> swaps;
    for (const NcclOperation& op : operations) {
        const int64_t bytes = !op.is_collective() ? bytes_for_direction : has_collectives() ? 0 : bytes_for_collectives;
        if (!communicator.connected.emplace(op.kind, op.is_collective() ? NcclOperation::none : op.peer).second)
            continue;
        if (!take_memory(communicator, bytes)) return false;
        const std::string terms = op.is_collective() ? fmt::format("the first {}", op.name()) : "the first message";
        for (int peer = 0; peer < mesh.size; peer++)
            if (peer != mesh.rank && (op.is_collective() || peer == op.peer)) swaps.push_back({peer, op.role(), terms});
    }
    if (swaps.empty()) return true;
    finish_launches();
    mesh.swap(Place::host, swaps);
    return true;
}

// After a network's fault a collective never ends, and only ncclCommGetAsyncError tells.
void cut_link_if_asked(const ncclComm& communicator) {
    static const bool is_asked = environment("TITANITE_SIMT_NCCL") == "cut";
    if (!is_asked || ++library().launches < 20 || communicator.mesh->rank != 1) return;
    library().last_error = "the connection was closed by the peer";
    library().async_error = ncclRemoteError;
    while (true) std::this_thread::sleep_for(std::chrono::seconds(1));
}

void make_wait(cudaStream_t waiter, cudaStream_t awaited) {
    if (waiter == awaited) return;
    cudaEvent_t event = nullptr;
    check_cuda(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    check_cuda(cudaEventRecord(event, awaited));
    check_cuda(cudaStreamWaitEvent(waiter, event, 0));
    check_cuda(cudaEventDestroy(event));
}

// A line for each launch, in the file named by TITANITE_SIMT_NCCL_LOG and this rank.
void write_log(const ncclComm& communicator, const std::vector<NcclOperation>& operations) {
    static const std::string prefix = environment("TITANITE_SIMT_NCCL_LOG");
    if (prefix.empty()) return;
    static std::ofstream file(prefix + communicator.names[communicator.mesh->rank]);
    file << fmt::to_string(fmt::join(communicator.names, ",")) << ":";
    for (const NcclOperation& op : operations) {
        file << " " << op.name() << " " << op.count;
        if (!op.is_collective()) file << " " << communicator.names[op.peer];
    }
    file << "\n" << std::flush;
}

// The calls are those of one group on one communicator. All their streams wait for each other.
ncclResult_t launch(const std::vector<Call>& calls) {
    ncclComm& communicator = *calls.front().communicator;
    cudaStream_t stream = calls.front().stream;
    std::vector<NcclOperation> operations;
    operations.reserve(calls.size());
    for (const Call& call : calls) operations.push_back(call.operation);
    check_launch(operations, *communicator.mesh);
    write_log(communicator, operations);
    if (!connect(communicator, operations)) return ncclUnhandledCudaError;
    cut_link_if_asked(communicator);

    for (const Call& call : calls) make_wait(stream, call.stream);
    enqueue_in_chain(&library(), stream, fmt::format("{}({})", operations.front().name(), operations.front().count),
                     [operations, unless_aborted = std::weak_ptr(communicator.mesh)] {
                         if (const std::shared_ptr<Mesh> mesh = unless_aborted.lock()) run_launch(operations, *mesh);
                     });
    if (communicator.last_launch == nullptr)
        check_cuda(cudaEventCreateWithFlags(&communicator.last_launch, cudaEventDisableTiming));
    check_cuda(cudaEventRecord(communicator.last_launch, stream));
    for (const Call& call : calls) make_wait(call.stream, stream);
    return ncclSuccess;
}

ncclResult_t issue(const NcclOperation& operation, ncclComm_t communicator, cudaStream_t stream) {
    const int device = live(communicator, operation.name()).device;
    require(device == current_device(), "{}: the communicator is for GPU {}, but GPU {} is current", operation.name(),
            device, current_device());
    operation.check(*communicator->mesh);
    ncclGroupStart();
    // An empty collective is dropped, but an empty send is still a message.
    if (operation.count > 0 || !operation.is_collective()) library().group.push_back({operation, communicator, stream});
    return ncclGroupEnd();
}

// --- Making and ending communicators

std::vector<std::string> gather_on_hosts(Mesh& mesh, const char* call, std::string_view mine, bool optional = false) {
    return mesh.gather(Place::host, call, std::vector(mesh.size, mine), optional);
}

// NCCL reads each of its variables once.
ncclResult_t join(ncclComm_t* result, const std::string& id, int rank, int size) {
    static const bool has_implicit_order = environment("NCCL_LAUNCH_ORDER_IMPLICIT") == "1";
    static const std::string host = environment("NCCL_HOSTID");
    require(rank >= 0 && rank < size, "NCCL: there is no rank {} among {}", rank, size);
    require(id.starts_with(id_prefix), "NCCL: the id did not come from ncclGetUniqueId");
    require(library().used_ids.insert(id).second, "NCCL: an id serves only one communicator");
    for (const ncclComm* other : library().communicators) {
        require(has_implicit_order || size == 1 || other->mesh->size == 1,
                "NCCL: several communicators can deadlock unless NCCL_LAUNCH_ORDER_IMPLICIT=1 is set before the first");
    }

    auto mesh = std::make_shared<Mesh>(id, rank, size);
    cudaDeviceProp properties{};
    check_cuda(cudaGetDeviceProperties(&properties, current_device()));
    const std::string gpu = std::string(properties.uuid.bytes, sizeof(properties.uuid.bytes)) + host;
    const std::vector<std::string> gpus = gather_on_hosts(*mesh, "ncclCommInitRank", gpu);
    *result = nullptr;
    if (std::set(gpus.begin(), gpus.end()).size() < gpus.size()) {
        library().last_error = "two ranks of a communicator are on one GPU";
        return ncclInvalidUsage;
    }
    int visible = 0;
    check_cuda(cudaGetDeviceCount(&visible));
    if (environment("TITANITE_SIMT_NCCL") == "isolated" && visible < size) {  // as under a cgroup for each rank
        library().last_error = "Cuda failure 101 'invalid device ordinal'";
        return ncclUnhandledCudaError;
    }
    std::vector<std::string> names = gather_on_hosts(*mesh, "ncclCommInitRank", environment("OMPI_COMM_WORLD_RANK"));
    *result = new ncclComm{.mesh = std::move(mesh), .device = current_device(), .names = std::move(names)};
    const std::lock_guard lock(library().mutex);
    library().communicators.insert(*result);
    const int64_t bytes = bytes_to_start + (connects_at_once() ? bytes_for_collectives : 0);
    return take_memory(**result, bytes) ? ncclSuccess : ncclUnhandledCudaError;
}

ncclResult_t forget(ncclComm_t communicator) {
    if (communicator->last_launch != nullptr) cudaEventDestroy(communicator->last_launch);
    charge_memory(-communicator->bytes);
    const std::lock_guard lock(library().mutex);
    library().communicators.erase(communicator);
    delete communicator;
    return ncclSuccess;
}

}  // namespace
}  // namespace titanite::simt

using namespace titanite::simt;

// --- The library. Its functions have C linkage from their declarations.

ncclResult_t ncclGetVersion(int* version) {
    *version = NCCL_VERSION_CODE;
    return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
    if (result == ncclSuccess) return "no error";
    if (result == ncclUnhandledCudaError) return "unhandled cuda error";
    if (result == ncclRemoteError) return "remote process exited or there was a network error";
    return result == ncclInvalidUsage ? "invalid usage" : "an error that the stand-in never returns";
}

const char* ncclGetLastError(ncclComm_t /*communicator*/) { return library().last_error.c_str(); }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
    static int count = 0;
    const auto time = std::chrono::system_clock::now().time_since_epoch().count();
    *id = {};
    fmt::format("{}{}-{}-{}", id_prefix, getpid(), time, count++).copy(id->internal, sizeof(id->internal) - 1);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* communicator, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
    check_outside_group("ncclCommInitRank");
    check_config(config);
    require_no_pending_chain("ncclCommInitRank");  // it allocates
    return join(communicator, {id.internal, strnlen(id.internal, sizeof(id.internal))}, rank, size);
}

ncclResult_t ncclCommInitRank(ncclComm_t* communicator, int size, ncclUniqueId id, int rank) {
    return ncclCommInitRankConfig(communicator, size, id, rank, nullptr);
}

ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t* child, ncclConfig_t* config) {
    struct Wish {
        int color, key, rank;
        ncclUniqueId id;
    };
    check_outside_group("ncclCommSplit");
    check_config(config);
    Mesh& mesh = *live(parent, "ncclCommSplit").mesh;
    require_no_pending_chain("ncclCommSplit");
    require(color >= 0 || color == NCCL_SPLIT_NOCOLOR, "ncclCommSplit: there is no color {}", color);

    Wish mine{color, key, mesh.rank};
    ncclGetUniqueId(&mine.id);
    Wish first = mine;
    int rank = 0;
    int size = 0;
    for (const std::string& bytes :
         gather_on_hosts(mesh, "ncclCommSplit", {reinterpret_cast<char*>(&mine), sizeof(mine)})) {
        Wish theirs{};
        std::memcpy(&theirs, bytes.data(), sizeof(theirs));
        if (theirs.color != color) continue;
        size++;
        rank += std::tie(theirs.key, theirs.rank) < std::tie(key, mesh.rank);
        if (theirs.rank < first.rank) first = theirs;
    }
    *child = nullptr;
    return color == NCCL_SPLIT_NOCOLOR ? ncclSuccess : join(child, first.id.internal, rank, size);
}

// Like the real one, it finishes what has been issued, and may wait for the host's other ranks to call it too.
ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
    check_outside_group("ncclCommDestroy");
    Mesh& mesh = *live(communicator, "ncclCommDestroy").mesh;
    finish_launches();
    gather_on_hosts(mesh, "ncclCommDestroy", "", /*optional=*/true);
    return forget(communicator);
}

ncclResult_t ncclCommAbort(ncclComm_t communicator) {
    check_outside_group("ncclCommAbort");  // from another thread, it is safe only on a non-blocking communicator
    return forget(&live(communicator, "ncclCommAbort"));
}

ncclResult_t ncclCommCount(ncclComm_t communicator, int* count) {
    *count = live(communicator, "ncclCommCount").mesh->size;
    return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t communicator, int* rank) {
    *rank = live(communicator, "ncclCommUserRank").mesh->rank;
    return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t* error) {
    live(communicator, "ncclCommGetAsyncError");
    *error = library().async_error;
    return ncclSuccess;
}

// --- Groups and operations

ncclResult_t ncclGroupStart() {
    check_thread("NCCL");
    library().group_depth++;
    return ncclSuccess;
}

// One launch for each communicator, in the order of their first calls.
ncclResult_t ncclGroupEnd() {
    check_thread("NCCL");
    require(library().group_depth > 0, "ncclGroupEnd without ncclGroupStart");
    if (--library().group_depth > 0) return ncclSuccess;
    for (std::vector<Call>& left = library().group; !left.empty();) {
        ncclComm_t communicator = left.front().communicator;
        const auto others = std::stable_partition(left.begin(), left.end(),
                                                  [&](const Call& call) { return call.communicator == communicator; });
        const ncclResult_t result = launch({left.begin(), others});
        left.erase(left.begin(), result == ncclSuccess ? others : left.end());
        if (result != ncclSuccess) return result;
    }
    return ncclSuccess;
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type, ncclComm_t communicator,
                           cudaStream_t stream) {
    return issue({Kind::all_gather, input, output, static_cast<int64_t>(count), type}, communicator, stream);
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t reduction, ncclComm_t communicator, cudaStream_t stream) {
    return issue({Kind::reduce_scatter, input, output, static_cast<int64_t>(count), type, reduction}, communicator,
                 stream);
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type, ncclRedOp_t reduction,
                           ncclComm_t communicator, cudaStream_t stream) {
    return issue({Kind::all_reduce, input, output, static_cast<int64_t>(count), type, reduction}, communicator, stream);
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type, int root,
                           ncclComm_t communicator, cudaStream_t stream) {
    return issue({Kind::broadcast, input, output, static_cast<int64_t>(count), type, NcclOperation::none, root},
                 communicator, stream);
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
    return issue({Kind::send, input, nullptr, static_cast<int64_t>(count), type, NcclOperation::none, peer},
                 communicator, stream);
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t communicator,
                      cudaStream_t stream) {
    return issue({Kind::receive, nullptr, output, static_cast<int64_t>(count), type, NcclOperation::none, peer},
                 communicator, stream);
}
