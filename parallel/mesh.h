// One rank's places in a layout, and the groups that it belongs to, as in PyTorch's DeviceMesh.
//
// Every rank describes the whole model, also the towers that it has no part in. For those it gets the groups of the
// tower's first rank, joined to nothing.
#pragma once

#include <functional>
#include <map>

#include "core/extent.h"
#include "parallel/comm/group.h"
#include "parallel/layout.h"

namespace titanite {

// The ranks that hold the same part of a parameter. It is sharded over the first group, and each shard has a copy on
// every member of the second. Its gradient is summed over both.
struct ShardGroups {
    Group& shards;
    Group& replicas;
};

// One member's part of a width that a group splits. The cuts fall on multiples of 8 where they can, as a GPU likes.
inline Extent share_of(int64_t width, int members, int member) {
    const int64_t unit = width % 8 == 0 && width / 8 >= members ? 8 : 1;
    return Cuts::even(width / unit, members)[member].times(unit);
}
inline Extent share_of(int64_t width, const Group& group) { return share_of(width, group.size(), group.index()); }

class Mesh {
public:
    // Each member of a group calls this, and any two ranks do so in the same order. On the null device, and for a lone
    // rank, it may be absent.
    using Connect = std::function<std::unique_ptr<Link>(const std::vector<int>& ranks)>;

    explicit Mesh(Device& device, Layout layout = {}, int rank = 0, Connect connect = {});
    Mesh(const Mesh&) = delete;

    Device& device() const { return device_; }
    const Layout& layout() const { return layout_; }
    void set_recompute(Recompute recompute) { layout_.recompute = recompute; }  // between steps
    Offload offload() const { return device_.backend() == Backend::cuda ? layout_.offload : Offload::none; }
    int rank() const { return rank_; }
    int stage() const { return stage_; }  // -1 outside the decoder
    bool has(Tower tower) const { return layout_.has(tower, rank_); }

    Group& all();  // in order of rank: for scalars, and for messages between towers
    Group& tp() { return along(Tower::decoder, 1, layout_.tp); }
    Group& cp() { return along(Tower::decoder, layout_.tp, layout_.cp); }
    Group& sharing() { return along(Tower::decoder, 1, layout_.sharing_ranks()); }  // tp and cp together
    Group& ep() { return along(Tower::decoder, 1, layout_.ep); }
    Group& pipeline() { return along(Tower::decoder, layout_.stage_ranks(), layout_.pipeline.stages); }
    Group& vision_tp() { return along(Tower::vision, 1, layout_.vision_tp); }
    Group& table();  // the ranks that split the embedding's table among them

    // Of a parameter that `parts` neighbours in a tower split among them; 1 for one that is not split.
    ShardGroups shard_groups(Tower tower, int parts);
    int shards(Tower tower, int parts) const;

    // Those in which this rank has company. Any two ranks have the ones that they share in the same order.
    std::vector<Group*> groups();

    double take_wait_seconds();  // in all the groups, since the last call

private:
    // This rank's group among those of `count` places that lie `stride` apart.
    Group& along(Tower tower, int stride, int count);
    using Key = std::tuple<Tower, int, int>;
    Group& add(const Key& key, std::vector<int> ranks);

    Device& device_;
    std::unique_ptr<Device> nowhere_ = Device::null();
    Layout layout_;
    int rank_;
    int stage_;
    Connect connect_;
    std::map<Key, Group> groups_;
};

}  // namespace titanite
