#include "parallel/mesh.h"

#include <numeric>

namespace titanite {

// Connecting takes every rank and some of a GPU's memory, so all the groups are made now.
Mesh::Mesh(Device& device, Layout layout, int rank, Connect connect)
    : device_(device), layout_(std::move(layout)), rank_(rank), connect_(std::move(connect)) {
    for (const auto group : {&Mesh::all, &Mesh::tp, &Mesh::cp, &Mesh::sharing, &Mesh::ep, &Mesh::vision_tp,
                             &Mesh::pipeline, &Mesh::image_sharing})
        (this->*group)();
    for (const int parts : {1, layout_.tp, layout_.ep, layout_.vision_tp}) holders(parts);
    connect_ = nullptr;
}

Group& Mesh::image_sharing() { return along(1, std::lcm(layout_.sharing_ranks(), layout_.vision_tp)); }

// Of a stage's ranks, every `parts`-th holds the same part. They form dp replicas, or as many as divide both.
Holders Mesh::holders(int parts) {
    const int count = layout_.stage_ranks() / parts;
    const int replicas = std::gcd(layout_.dp, count);
    const int shards = count / replicas;
    return {along(parts, shards), along(parts * shards, replicas)};
}

double Mesh::take_wait_seconds() {
    double seconds = 0;
    for (auto& entry : groups_) seconds += entry.second.take_wait_seconds();
    return seconds;
}

Group& Mesh::along(int stride, int count) {
    const std::pair key{count == 1 ? 1 : stride, count};
    if (const auto found = groups_.find(key); found != groups_.end()) return found->second;
    std::vector<int> ranks(count);
    for (int member = 0; member < count; member++) ranks[member] = rank_ + (member - rank_ / stride % count) * stride;
    std::unique_ptr<Link> link = count > 1 && connect_ ? connect_(ranks) : nullptr;
    return groups_.try_emplace(key, device_, std::move(link), std::move(ranks), rank_).first->second;
}

}  // namespace titanite
