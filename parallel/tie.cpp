#include "parallel/tie.h"

#include "kernels/elementwise.h"
#include "parallel/param.h"

namespace titanite {

Tie::Tie(Mesh& mesh, ParamBuffer& table, ParamBuffer& copy) : mesh_(mesh), table_{table}, copy_{copy} {
    const Layout& layout = mesh.layout();
    const std::vector<int64_t>& shape = table.params()[0].slices[0].shape;
    const bool is_placed = layout.is_placed(Tower::embedding);
    struct Holding {
        int rank;
        int replica;
        Rectangle share;
    };
    // In the decoder, tp splits the vocabulary and FSDP cuts each part between rows.
    const auto in_stage = [&](int stage, int place) {
        const int shards = mesh.shards(Tower::decoder, layout.tp);
        const Extent ids = share_of(shape[0], layout.tp, place % layout.tp);
        const Extent rows =
            Extent{place / layout.tp % shards, 1}.times(divide_up(ids.count, shards)).within({0, ids.count});
        return Holding{layout.rank_at(Tower::decoder, stage * layout.stage_ranks() + place),
                       place / layout.tp / shards,
                       {{ids.first + rows.first, rows.count}, {0, shape[1]}}};
    };
    const int owners = layout.size_of(Tower::embedding);
    const auto owner_at = [&](int place) {
        if (!is_placed) return in_stage(0, place);
        return Holding{layout.rank_at(Tower::embedding, place), 0, {{0, shape[0]}, share_of(shape[1], owners, place)}};
    };
    const int last_stage = layout.pipeline.stage_of(layout.pipeline.chunks() - 1);
    const auto borrower_at = [&](int place) { return in_stage(last_stage, place); };

    const auto find_overlaps = [&](End& end, const Holding& mine, int others, const auto& other_at) {
        end.share = mine.share;
        for (int place = 0; place < others; place++) {
            const Holding theirs = other_at(place);
            const Rectangle both{theirs.share.rows.within(mine.share.rows),
                                 theirs.share.columns.within(mine.share.columns)};
            if (both.rows.count * both.columns.count > 0 && (is_placed || theirs.replica == mine.replica))
                end.overlaps.push_back({theirs.rank, both, theirs.replica == mine.replica});
        }
    };
    if (const int place = layout.place_of(Tower::embedding, mesh.rank()); place >= 0)
        find_overlaps(table_, owner_at(place), layout.stage_ranks(), borrower_at);
    if (mesh.stage() == last_stage) {
        const int place = layout.place_of(Tower::decoder, mesh.rank()) % layout.stage_ranks();
        find_overlaps(copy_, borrower_at(place), owners, owner_at);
    }
}

void Tie::refresh_copy() const {
    const Labelled labelled(mesh_.device(), copy_.buffer.name());
    Offloadable& table = table_.buffer.own_weights();
    Offloadable& copy = copy_.buffer.own_weights();
    const std::vector<Message> from = table_.messages(table.load(), false);
    carry(from, copy_.messages(copy.load(), false), false);
    table.drop();
    copy.start_store();
    copy.finish_store();
}

void Tie::return_gradient() const {
    const Labelled labelled(mesh_.device(), {copy_.buffer.name(), "reduce"});
    Offloadable& table = table_.buffer.own_gradient();
    Offloadable& copy = copy_.buffer.own_gradient();
    const std::vector<Message> from = copy_.messages(copy.load(), true);
    carry(from, table_.messages(table.load(), true), true);
    copy.drop();
    table.start_store();
    table.finish_store();
}

std::vector<Message> Tie::End::messages(const Tensor& shard, bool is_gradient) const {
    std::vector<Message> list;
    for (const auto& [rank, part, same_replica] : overlaps) {
        if (is_gradient && !same_replica) continue;
        const Tensor rows =
            shard.slice_rows(part.rows.first * share.columns.count, part.rows.count * share.columns.count)
                .reshape(part.rows.count, share.columns.count);
        list.push_back({rank, rows.slice_columns(part.columns.first, part.columns.count)});
    }
    return list;
}

// A message is contiguous, and some columns of a tensor are not.
void Tie::carry(const std::vector<Message>& from, const std::vector<Message>& to, bool add) const {
    if (from.empty() && to.empty()) return;
    Device& device = mesh_.device();
    std::vector<Message> sends = from;
    std::vector<Message> receives = to;
    for (auto& [rank, tensor] : sends) {
        if (tensor.contiguous()) continue;
        const Tensor columns = std::exchange(tensor, device.empty_like(tensor));
        device.run(Copy{tensor, columns});
    }
    for (auto& [rank, tensor] : receives) {
        if (add || !tensor.contiguous()) tensor = device.empty_like(tensor);
    }
    mesh_.all().exchange({"send_recv", reads(), writes(), 0}, sends, receives).wait();
    for (size_t i = 0; i < to.size(); i++) {
        if (add) {
            device.run(Add{to[i].tensor, to[i].tensor, receives[i].tensor});
        } else if (!to[i].tensor.contiguous()) {
            device.run(Copy{to[i].tensor, receives[i].tensor});
        }
    }
}

}  // namespace titanite
