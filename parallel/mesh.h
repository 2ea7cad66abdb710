// One rank's place in a layout, and the groups that it belongs to.
#pragma once

#include <map>

#include "parallel/group.h"
#include "parallel/layout.h"

namespace titanite {

// The ranks that hold the same part of a parameter. It is sharded over the first group, and each shard has a copy on
// every member of the second. Its gradient is summed over both.
struct Holders {
    Group& shards;
    Group& replicas;
};

class Mesh {
public:
    // Every rank calls this once for each group, in the same order. On the null device, and for a lone rank, it may be
    // absent.
    using Connect = std::function<std::unique_ptr<Link>(const std::vector<int>& ranks)>;

    explicit Mesh(Device& device, Layout layout = {}, int rank = 0, Connect connect = {});
    Mesh(const Mesh&) = delete;

    Device& device() const { return device_; }
    const Layout& layout() const { return layout_; }
    int rank() const { return rank_; }

    Group& all() { return along(1, layout_.ranks()); }
    Group& tp() { return along(1, layout_.tp); }
    Group& cp() { return along(layout_.tp, layout_.cp); }
    Group& sharing() { return along(1, layout_.sharing_ranks()); }  // tp and cp together
    Group& ep() { return along(1, layout_.ep); }
    Group& vision_tp() { return along(1, layout_.vision_tp); }
    Group& pipeline() { return along(layout_.stage_ranks(), layout_.pipeline.stages); }

    // The fewest neighbours among which images find their way from the ViT's teams to the decoder's tokens.
    Group& image_sharing();

    // Of a parameter that `parts` neighbouring ranks split among them; 1 for one that is not split.
    Holders holders(int parts);

    double take_wait_seconds();  // in all the groups, since the last call

private:
    // This rank's group among those of `count` ranks that lie `stride` apart.
    Group& along(int stride, int count);

    Device& device_;
    Layout layout_;
    int rank_;
    Connect connect_;
    std::map<std::pair<int, int>, Group> groups_;
};

}  // namespace titanite
