#include "parallel/mesh.h"

#include <algorithm>
#include <numeric>

namespace titanite {
namespace {

// Of a tower's ranks, or in the decoder a stage's, every `parts`-th holds the same part of a parameter.
int count_copies(const Layout& layout, Tower tower, int parts) {
    return (tower == Tower::decoder ? layout.stage_ranks() : layout.size_of(tower)) / parts;
}

}  // namespace

// Connecting takes all the members and some of a GPU's memory, so all the groups are made now.
Mesh::Mesh(Device& device, Layout layout, int rank, Connect connect)
    : device_(device),
      layout_(std::move(layout)),
      rank_(rank),
      stage_(layout_.stage_of(rank)),
      connect_(std::move(connect)) {
    for (const auto group :
         {&Mesh::all, &Mesh::tp, &Mesh::cp, &Mesh::sharing, &Mesh::ep, &Mesh::pipeline, &Mesh::vision_tp, &Mesh::table})
        (this->*group)();
    for (const int parts : {1, layout_.tp, layout_.ep}) shard_groups(Tower::decoder, parts);
    for (const int parts : {1, layout_.vision_tp}) shard_groups(Tower::vision, parts);
    connect_ = nullptr;
}

Group& Mesh::all() {
    if (!layout_.any_placed()) return along(Tower::decoder, 1, layout_.ranks());
    if (const auto found = groups_.find({}); found != groups_.end()) return found->second;
    std::vector<int> ranks(layout_.ranks());
    std::iota(ranks.begin(), ranks.end(), 0);
    return add({}, std::move(ranks));
}

Group& Mesh::table() {
    return layout_.exchanges_lookups() ? along(Tower::embedding, 1, layout_.size_of(Tower::embedding)) : tp();
}

// The ranks form dp replicas, or as many as divide both their number and dp.
int Mesh::shards(Tower tower, int parts) const {
    const int count = count_copies(layout_, tower, parts);
    return count / std::gcd(layout_.dp, count);
}

ShardGroups Mesh::shard_groups(Tower tower, int parts) {
    const int count = count_copies(layout_, tower, parts);
    const int each = shards(tower, parts);
    return {along(tower, parts, each), along(tower, parts * each, count / each)};
}

std::vector<Group*> Mesh::groups() {
    std::vector<Group*> mine;
    for (auto& [key, group] : groups_) {
        if (&group.device() == &device_ && group.size() > 1) mine.push_back(&group);
    }
    return mine;
}

double Mesh::take_wait_seconds() {
    double seconds = 0;
    for (auto& entry : groups_) seconds += entry.second.take_wait_seconds();
    return seconds;
}

Group& Mesh::along(Tower tower, int stride, int count) {
    const Tower placement = layout_.placement_of(tower);
    const Key key{placement, count == 1 ? 1 : stride, count};
    if (const auto found = groups_.find(key); found != groups_.end()) return found->second;
    const int place = std::max(layout_.place_of(placement, rank_), 0);
    std::vector<int> ranks(count);
    const int my_index = place / stride % count;
    for (int member = 0; member < count; member++)
        ranks[member] = layout_.rank_at(placement, place + (member - my_index) * stride);
    return add(key, std::move(ranks));
}

Group& Mesh::add(const Key& key, std::vector<int> ranks) {
    if (std::find(ranks.begin(), ranks.end(), rank_) == ranks.end())
        return groups_.try_emplace(key, *nowhere_, nullptr, ranks, ranks[0]).first->second;
    std::unique_ptr<Link> link = ranks.size() > 1 && connect_ ? connect_(ranks) : nullptr;
    return groups_.try_emplace(key, device_, std::move(link), std::move(ranks), rank_).first->second;
}

}  // namespace titanite
