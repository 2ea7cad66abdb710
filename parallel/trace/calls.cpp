#include "parallel/trace/calls.h"

#include <fmt/format.h>

#include <algorithm>

#include "core/log.h"

namespace titanite {
namespace {

constexpr std::array<std::string_view, 8> op_names{"kernel",     "all_gather", "reduce_scatter", "all_reduce",
                                                   "all_to_all", "send",       "recv",           "send_recv"};

class ImitatedNccl final : public Link {
public:
    explicit ImitatedNccl(bool sums) : sums_(sums) {}

    std::unique_ptr<Transfer> exchange(const char* /*call*/, const std::vector<Message>& /*sends*/,
                                       const std::vector<Message>& /*receives*/) override {
        return nullptr;
    }
    bool has_own_gather() const override { return true; }
    bool has_own_sums() const override { return sums_; }
    double take_wait_seconds() override { return 0; }

private:
    bool sums_;
};

}  // namespace

const char* name_of(Op op) { return op_names[static_cast<size_t>(op)].data(); }

Op op_of(const Call& call) {
    const auto* name = std::find(op_names.begin(), op_names.end(), call.info.name);
    EXPECT(name != op_names.end());
    return static_cast<Op>(name - op_names.begin());
}

std::string list_ranks(const std::vector<int>& ranks) {
    std::vector<std::string> runs;
    for (size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
        const int stride = first + 1 < ranks.size() ? ranks[first + 1] - ranks[first] : 0;
        while (stride > 0 && last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + stride) last++;
        if (stride > 1 && last - first < 4) last = first;  // a few are clearer one by one
        std::string& run = runs.emplace_back(fmt::to_string(ranks[first]));
        if (last > first) run += fmt::format("-{}", ranks[last]);
        if (last > first && stride > 1) run += fmt::format(":{}", stride);
    }
    return fmt::to_string(fmt::join(runs, ","));
}

std::string name_of(const Group& group, Mesh& mesh) {
    const Layout& layout = mesh.layout();
    const ShardGroups matrices = mesh.shard_groups(Tower::decoder, layout.tp);
    const ShardGroups vectors = mesh.shard_groups(Tower::decoder, 1);
    const ShardGroups experts = mesh.shard_groups(Tower::decoder, layout.ep);
    const ShardGroups vision = mesh.shard_groups(Tower::vision, layout.vision_tp);
    const ShardGroups vision_vectors = mesh.shard_groups(Tower::vision, 1);
    using Named = std::pair<const char*, const Group*>;

    std::vector<const char*> axes;
    for (const auto& [name, axis] : {Named{"fsdp", &matrices.shards},
                                     {"dp", &matrices.replicas},
                                     {"tp", &mesh.tp()},
                                     {"cp", &mesh.cp()},
                                     {"ep", &mesh.ep()},
                                     {"pp", &mesh.pipeline()},
                                     {"vision tp", &mesh.vision_tp()}}) {
        if (axis == &group) axes.push_back(name);
    }
    if (!axes.empty()) return fmt::to_string(fmt::join(axes, "+"));

    const bool is_placed = layout.is_placed(Tower::vision);
    for (const auto& [name, other] : {Named{"fsdp x tp", &vectors.shards},
                                      {"dp x tp", &vectors.replicas},
                                      {"expert fsdp", &experts.shards},
                                      {"expert dp", &experts.replicas},
                                      {"vision fsdp", &vision.shards},
                                      {"vision dp", &vision.replicas},
                                      {"vision fsdp x tp", is_placed ? &vision_vectors.shards : nullptr},
                                      {"vision dp x tp", is_placed ? &vision_vectors.replicas : nullptr},
                                      {"cp x tp", &mesh.sharing()},
                                      {"embedding", &mesh.table()}}) {
        if (other == &group) return name;
    }
    return "all";
}

bool is_left_to_library(const Call& call, Transport transport) {
    if (call.is_exchange || transport == Transport::mpi) return false;
    return transport == Transport::nccl || op_of(call) == Op::all_gather;
}

// Without a link, Group does what it does over MPI.
Mesh::Connect imitate(Transport transport) {
    if (transport == Transport::mpi) return {};
    return [=](const std::vector<int>&) { return std::make_unique<ImitatedNccl>(transport == Transport::nccl); };
}

void CallLog::before_call(const Call& call) {
    const Label& label = mesh_.device().label;
    std::string place(label.pass.empty() ? "outside the step" : label.pass);
    if (label.micro_batch >= 0) place += fmt::format(" {}", label.micro_batch);
    if (!label.block.empty()) place += fmt::format(" of {}", label.block);
    log::end_progress();
    fmt::print(stderr, "rank {}: {}: {} in {} [{}]: {}\n", mesh_.rank(), place, call.info.name,
               name_of(call.group, mesh_), list_ranks(call.group.ranks()), arguments(call));
}

std::string CallLog::arguments(const Call& call) const {
    const Op op = op_of(call);
    if (is_left_to_library(call, transport_)) {
        const Tensor& input = *call.info.reads[0];
        if (input.size() == 0) return "nothing to move";
        if (op == Op::all_gather) return fmt::format("ncclAllGather({} x uint8)", input.bytes());
        if (op == Op::all_reduce) return fmt::format("ncclAllReduce({} x float32, sum)", input.size());
        return fmt::format("ncclReduceScatter({} x {}, sum)", input.size() / call.group.size(),
                           input.dtype() == DType::bf16 ? "bfloat16" : "float32");
    }
    const bool by_mpi = transport_ == Transport::mpi;
    const char* send = by_mpi ? "MPI_Issend" : "ncclSend";
    const char* receive = by_mpi ? "MPI_Irecv" : "ncclRecv";
    if (!call.is_exchange) {
        return fmt::format("{} and {}({} bytes) with each other member", send, receive,
                           input_bytes(call) / (op == Op::reduce_scatter ? call.group.size() : 1));
    }
    std::vector<std::string> words;
    const auto list = [&](std::span<const Message> messages, const char* function, const char* direction) {
        for (const auto& [member, tensor] : messages) {
            if (tensor.size() == 0) continue;
            words.push_back(
                fmt::format("{}({} bytes {} {})", function, tensor.bytes(), direction, call.group.ranks()[member]));
        }
    };
    list(call.sends, send, "to");
    list(call.receives, receive, "from");
    return words.empty() ? "nothing to move" : fmt::to_string(fmt::join(words, " "));
}

}  // namespace titanite
