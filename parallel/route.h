// Which rows of a tensor go from which ranks to which. It carries a tower's results to the decoder. Only the ranks that
// have rows for each other take part.
//
// Every row goes to exactly one place, so a route is a permutation of all the ranks' rows: y = P x. Then dx = Pᵀ dy,
// and a permutation's transpose is its inverse. So the backward sends each row back the way it came.
#pragma once

#include <algorithm>

#include "core/extent.h"
#include "parallel/comm/group.h"

namespace titanite {

class Route {
public:
    Route() = default;
    explicit Route(Group& group) : group_(&group) {}

    // Two members must list the rows that pass between them in the same order. Rows that are received follow each
    // other. If all of them stay on this rank, they must keep their order.
    void send(int member, Extent rows) {
        sends_.push_back({member, rows});
        rows_sent_ += rows.count;
    }
    void receive(int member, int64_t count) {
        receives_.push_back({member, {rows_received_, count}});
        rows_received_ += count;
    }
    int64_t rows_sent() const { return rows_sent_; }

    // Each replaces the tensor by the one that will arrive.
    [[nodiscard]] Pending start_forward(Tensor& x) const { return start(x, sends_, receives_, rows_received_); }
    [[nodiscard]] Pending start_backward(Tensor& dy) const { return start(dy, receives_, sends_, rows_sent_); }

private:
    struct Leg {
        int member;
        Extent rows;
    };

    Pending start(Tensor& x, const std::vector<Leg>& out, const std::vector<Leg>& in, int64_t rows) const {
        const auto stay = [&](const std::vector<Leg>& legs) {
            return std::all_of(legs.begin(), legs.end(), [&](const Leg& leg) { return leg.member == group_->index(); });
        };
        if (stay(out) && stay(in)) return {};
        const Tensor from = std::exchange(x, group_->device().empty(x.dtype(), rows, x.columns()));
        const auto messages = [](const std::vector<Leg>& legs, const Tensor& tensor) {
            std::vector<Message> list;
            list.reserve(legs.size());
            for (const Leg& leg : legs) list.push_back({leg.member, tensor.slice_rows(leg.rows.first, leg.rows.count)});
            return list;
        };
        return group_->exchange({"send_recv", reads(from), writes(x), 0}, messages(out, from), messages(in, x));
    }

    Group* group_ = nullptr;
    std::vector<Leg> sends_;
    std::vector<Leg> receives_;
    int64_t rows_sent_ = 0;
    int64_t rows_received_ = 0;
};

}  // namespace titanite
