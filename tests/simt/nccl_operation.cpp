#include "tests/simt/nccl_operation.h"

#include <array>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "core/dtype.h"
#include "core/random.h"

namespace titanite::simt {
namespace {

using Kind = NcclOperation::Kind;
using Parts = std::vector<std::string>;  // by rank

// In the order of ncclRedOp_t.
enum Reduction { sum, product, maximum, minimum, average };
constexpr std::array<const char*, 5> reduction_names = {"sum", "prod", "max", "min", "avg"};

template <class T>
T combine(T a, T b, int reduction) {
    if constexpr (std::is_same_v<T, Bf16>) {
        return narrow<Bf16>(combine(widen(a), widen(b), reduction));  // NCCL rounds at every hop
    } else {
        return reduction == sum ? a + b : reduction == maximum ? std::max(a, b) : std::min(a, b);
    }
}

// As in a ring, each chunk starts at another rank. The ring depends on the seed and on the size of the buffer, and on
// nothing that differs between ranks or between calls.
template <class T>
void reduce(void* output, const Parts& parts, int64_t count, int reduction) {
    constexpr int64_t chunk = 16;
    const char* seed = std::getenv("TITANITE_SIMT_SEED");
    const Random random(seed != nullptr ? std::strtoull(seed, nullptr, 10) : 0, fmt::format("ring for {}", count));
    const int ranks = static_cast<int>(parts.size());
    std::vector<int> ring(ranks);
    std::iota(ring.begin(), ring.end(), 0);
    for (int last = ranks - 1; last > 0; last--) std::swap(ring[last], ring[random.bits(last) % (last + 1)]);

    for (int64_t index = 0; index < count; index++) {
        T total{};
        for (int hop = 0; hop < ranks; hop++) {
            T value;
            std::memcpy(&value, parts[ring[(index / chunk + hop) % ranks]].data() + index * sizeof(T), sizeof(T));
            total = hop == 0 ? value : combine(total, value, reduction);
        }
        static_cast<T*>(output)[index] = total;
    }
}

struct Type {
    const char* name;
    int64_t bytes;
    decltype(&reduce<float>) reducer;  // null where that is unsupported
};

// In the order of ncclDataType_t.
constexpr std::array<Type, 12> types = {{{"int8", 1, reduce<int8_t>},
                                         {"uint8", 1, reduce<uint8_t>},
                                         {"int32", 4, reduce<int32_t>},
                                         {"uint32", 4, reduce<uint32_t>},
                                         {"int64", 8, reduce<int64_t>},
                                         {"uint64", 8, reduce<uint64_t>},
                                         {"float16", 2, nullptr},
                                         {"float32", 4, reduce<float>},
                                         {"float64", 8, reduce<double>},
                                         {"bfloat16", 2, reduce<Bf16>},
                                         {"float8e4m3", 1, nullptr},
                                         {"float8e5m2", 1, nullptr}}};

bool reduces(const NcclOperation& op) { return op.kind == Kind::all_reduce || op.kind == Kind::reduce_scatter; }

int64_t part_bytes(const NcclOperation& op) { return op.count * types[op.type].bytes; }

Region read_by(const NcclOperation& op, const Mesh& mesh) {
    if (op.kind == Kind::receive || (op.kind == Kind::broadcast && op.peer != mesh.rank)) return {nullptr, 0};
    return {op.input, part_bytes(op) * (op.kind == Kind::reduce_scatter ? mesh.size : 1)};
}

Region written_by(const NcclOperation& op, const Mesh& mesh) {
    if (op.kind == Kind::send) return {nullptr, 0};
    return {op.output, part_bytes(op) * (op.kind == Kind::all_gather ? mesh.size : 1)};
}

// All that the ranks must agree on.
std::string terms_of(const NcclOperation& op) {
    std::string terms = fmt::format("{} x {}", op.count, types[op.type].name);
    if (reduces(op)) terms += fmt::format(" by {}", reduction_names[op.reduction]);
    if (op.kind == Kind::broadcast) terms += fmt::format(" from root {}", op.peer);
    return op.is_collective() ? fmt::format("{} of {}", op.name(), terms) : terms;
}

std::string_view view(const Region& region) {
    return {static_cast<const char*>(region.start), size_t(region.run_bytes)};
}

void store(void* output, const std::string& bytes) { bytes.copy(static_cast<char*>(output), bytes.size()); }

void run_collective(const NcclOperation& op, Mesh& mesh) {
    const int64_t bytes = part_bytes(op);
    std::vector<std::string_view> given(mesh.size, view(read_by(op, mesh)));
    if (op.kind == Kind::reduce_scatter)
        for (int rank = 0; rank < mesh.size; rank++) given[rank] = given[rank].substr(rank * bytes, bytes);
    const Parts parts = mesh.gather(Place::stream, terms_of(op), given);
    if (reduces(op)) {
        types[op.type].reducer(op.output, parts, op.count, op.reduction);
    } else if (op.kind == Kind::broadcast) {
        store(op.output, parts[op.peer]);
    } else {
        for (int rank = 0; rank < mesh.size; rank++) store(static_cast<char*>(op.output) + rank * bytes, parts[rank]);
    }
}

std::vector<const NcclOperation*> with_self(const std::vector<NcclOperation>& operations, Kind kind, const Mesh& mesh) {
    std::vector<const NcclOperation*> found;
    for (const NcclOperation& op : operations)
        if (op.kind == kind && op.peer == mesh.rank) found.push_back(&op);
    return found;
}

}  // namespace

const char* NcclOperation::name() const {
    constexpr std::array<const char*, 6> names = {"ncclAllGather", "ncclReduceScatter", "ncclAllReduce",
                                                  "ncclBroadcast", "ncclSend",          "ncclRecv"};
    return names[static_cast<int>(kind)];
}

void NcclOperation::check(const Mesh& mesh) const {
    require(type >= 0 && type < std::ssize(types), "{}: there is no data type {}", name(), type);
    require(count >= 0 && count < int64_t{1} << 48, "{}: a count of {} is absurd", name(), count);
    if (kind == Kind::broadcast || !is_collective())
        require(peer >= 0 && peer < mesh.size, "{}: there is no rank {} among {}", name(), peer, mesh.size);
    if (reduces(*this)) {
        require(reduction == sum || reduction == maximum || reduction == minimum, "{}: operator {} is unsupported",
                name(), reduction);
        require(types[type].reducer != nullptr, "{}: sums in {} are unsupported", name(), types[type].name);
    }

    const Region from = read_by(*this, mesh);
    const Region to = written_by(*this, mesh);
    if (from.run_bytes > 0) require_live_memory(from, types[type].bytes, fmt::format("{}'s send buffer", name()));
    if (to.run_bytes > 0) require_live_memory(to, types[type].bytes, fmt::format("{}'s receive buffer", name()));
    const int64_t own_part = mesh.rank * part_bytes(*this);
    const int64_t in_place = kind == Kind::all_gather ? own_part : kind == Kind::reduce_scatter ? -own_part : 0;
    require(!overlap(from, to) || from.address() - to.address() == in_place,
            "{}: the buffers overlap, but not in place: on rank {}, send - receive is {} bytes instead of {}", name(),
            mesh.rank, from.address() - to.address(), in_place);
}

void check_launch(const std::vector<NcclOperation>& operations, const Mesh& mesh) {
    const auto sends = with_self(operations, Kind::send, mesh);
    const auto receives = with_self(operations, Kind::receive, mesh);
    require(sends.size() == receives.size(), "NCCL: a send to oneself and its receive must be in one group");
    for (size_t index = 0; index < sends.size(); index++) {
        require(terms_of(*sends[index]) == terms_of(*receives[index]), "NCCL: rank {} sends itself {}, but receives {}",
                mesh.rank, terms_of(*sends[index]), terms_of(*receives[index]));
    }
    for (const NcclOperation& writer : operations) {
        const Region written = written_by(writer, mesh);
        for (const NcclOperation& other : operations) {
            require(&other == &writer ||
                        !(overlap(written, read_by(other, mesh)) || overlap(written, written_by(other, mesh))),
                    "NCCL: {} writes to a buffer of {} in the same group", writer.name(), other.name());
        }
    }
}

void run_launch(const std::vector<NcclOperation>& operations, Mesh& mesh) {
    std::vector<Swap> swaps;
    std::vector<void*> outputs;
    for (const NcclOperation& op : operations) {
        if (op.is_collective()) {
            run_collective(op, mesh);
        } else if (op.peer != mesh.rank) {
            swaps.push_back({op.peer, op.role(), terms_of(op), view(read_by(op, mesh))});
            outputs.push_back(op.output);
        }
    }
    mesh.swap(Place::stream, swaps);
    for (size_t index = 0; index < swaps.size(); index++) store(outputs[index], swaps[index].taken);

    const auto sends = with_self(operations, Kind::send, mesh);
    const auto receives = with_self(operations, Kind::receive, mesh);
    for (size_t index = 0; index < sends.size(); index++)
        store(receives[index]->output, std::string(view(read_by(*sends[index], mesh))));
}

}  // namespace titanite::simt
