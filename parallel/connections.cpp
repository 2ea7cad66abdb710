#include "parallel/connections.h"

namespace titanite {
namespace {

// Whether a tower's results, or a tied table, can go from one rank to the other.
bool can_feed(const Layout& layout, int from, int to) {
    const bool to_first_stage = layout.stage_of(to) == 0;
    if (layout.has(Tower::embedding, from)) {
        if (layout.is_placed(Tower::embedding) && (to_first_stage || layout.has_head(to))) return true;
        const auto place = [&](int rank) { return layout.place_of(Tower::decoder, rank) % layout.stage_ranks(); };
        if (layout.has_head(to) && place(from) == place(to)) return true;
    }
    if (!layout.with_vision || !layout.has(Tower::vision, from) || !to_first_stage) return false;
    if (layout.is_placed(Tower::vision)) return true;
    const Extent tp_group = Extent{layout.place_of(Tower::vision, from) / layout.vision_tp, 1}.times(layout.vision_tp);
    return tp_group.within(Extent{layout.data_rank_of(to), 1}.times(layout.sharing_ranks())).count > 0;
}

bool carries_muon_matrices(Mesh& mesh, const Group& group) {
    const Layout& layout = mesh.layout();
    return &group == &mesh.tp() || std::ranges::any_of(std::array{1, layout.tp, layout.ep}, [&](int parts) {
        const ShardGroups groups = mesh.shard_groups(Tower::decoder, parts);
        return &group == &groups.shards || &group == &groups.replicas;
    });
}

bool exchanges_with(Mesh& mesh, const Group& group, int member) {
    const Layout& layout = mesh.layout();
    if (&group == &mesh.cp() || (&group == &mesh.table() && layout.exchanges_lookups())) return true;
    if (layout.with_muon && carries_muon_matrices(mesh, group)) return true;
    const int apart = std::abs(member - group.index());
    if (&group == &mesh.pipeline() && (apart == 1 || apart == group.size() - 1)) return true;
    const int other = group.ranks()[member];
    return &group == &mesh.all() && (can_feed(layout, mesh.rank(), other) || can_feed(layout, other, mesh.rank()));
}

}  // namespace

std::vector<Connections> connections_of(Mesh& mesh, bool with_all) {
    std::vector<Connections> all;
    for (Group* group : mesh.groups()) {
        std::vector<int>& peers = all.emplace_back(Connections{group}).peers;
        for (int member = 0; member < group->size(); member++) {
            if (member == group->index() || mesh.layout().distance(mesh.rank(), group->ranks()[member]).first) continue;
            if (with_all || exchanges_with(mesh, *group, member)) peers.push_back(member);
        }
    }
    return all;
}

int64_t nccl_bytes(const std::vector<Connections>& all) {
    int64_t bytes = 0;
    for (const Connections& connections : all) bytes += communicator_bytes + peer_bytes * std::ssize(connections.peers);
    return bytes;
}

void connect_peers(const std::vector<Connections>& all) {
    for (const auto& [group, peers] : all) {
        if (peers.empty()) continue;
        std::vector<Message> sends;
        std::vector<Message> receives;
        for (const int peer : peers) {
            sends.push_back({peer, group->device().zeros(DType::uint8, 1)});
            receives.push_back({peer, group->device().empty(DType::uint8, 1)});
        }
        group->exchange({"send_recv", reads(), writes(), 0}, sends, receives).wait();
    }
}

}  // namespace titanite
