// Which rows of a tensor go from which ranks to which. Every row goes to one place, so the backward is the reverse.
// It carries tokens to their experts, and image features to their tokens.
#pragma once

#include "core/extent.h"
#include "parallel/group.h"

namespace titanite {

class Route {
public:
    Route() = default;
    explicit Route(Group& group) : group_(&group) {}

    // Two members must list the rows that pass between them in the same order. Rows that are received follow each
    // other.
    void send(int member, Extent rows) {
        sends_.push_back({member, rows});
        rows_sent_ += rows.count;
    }
    void receive(int member, int64_t count) {
        receives_.push_back({member, {rows_received_, count}});
        rows_received_ += count;
    }
    int64_t rows_received() const { return rows_received_; }

    // In a group of one, rows must keep their order.
    Tensor forward(const Tensor& x) const { return carry(x, sends_, receives_, rows_received_); }
    Tensor backward(const Tensor& dy) const { return carry(dy, receives_, sends_, rows_sent_); }

private:
    struct Leg {
        int member;
        Extent rows;
    };

    Tensor carry(const Tensor& from, const std::vector<Leg>& out, const std::vector<Leg>& in, int64_t rows) const {
        if (group_->size() == 1) return from;
        Tensor to = group_->device().empty(from.dtype(), rows, from.columns());
        const auto messages = [](const std::vector<Leg>& legs, const Tensor& tensor) {
            std::vector<Message> list;
            list.reserve(legs.size());
            for (const Leg& leg : legs) list.push_back({leg.member, tensor.slice_rows(leg.rows.first, leg.rows.count)});
            return list;
        };
        group_->exchange({"all_to_all", reads(from), writes(to), 0}, messages(out, from), messages(in, to)).wait();
        return to;
    }

    Group* group_ = nullptr;
    std::vector<Leg> sends_;
    std::vector<Leg> receives_;
    int64_t rows_sent_ = 0;
    int64_t rows_received_ = 0;
};

}  // namespace titanite
