// Collectives over any ordered list of ranks. In a group of one they are the identity, and cost nothing.
//
// Every member must make the same calls in the same order, whatever data it has, and every member gets the same bits.
// Unless the link reduces by itself, terms are added in fp32 in the members' order, so that every run does too.
//
// To add a collective, write a method that calls exchange(), as send() does; that works over MPI, NCCL and the null
// device alike. Name it all_to_all or send_recv in its OpInfo, or else add an Op in parallel/trace/calls.* and its
// Chakra type in graph_files.cpp. A library's own version is a method of Link, which ImitatedNccl needs too. Give it a
// name and a case in parallel/comm/check.*, which `titanite check` runs.
#pragma once

#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "kernels/device.h"
#include "parallel/comm/link.h"

namespace titanite {

class Group;

// One call between ranks, as a Watcher sees it. `info` is named as a collective, which all the members call, or else
// "send", "recv" or "send_recv", in which only the two ends of each message take part.
struct Call {
    int64_t number;  // among its device's
    const OpInfo& info;
    const Group& group;
    bool is_exchange;  // if not, it is one of Group's three collectives of equal parts, and lists no messages
    std::span<const Message> sends;  // to the other members
    std::span<const Message> receives;

    bool is_collective() const {
        const std::string_view name = info.name;
        return name != "send" && name != "recv" && name != "send_recv";
    }
};

// A collective that has been started. It holds its tensors, so the arena cannot reuse them while they are in flight.
class Pending {
public:
    // What the device is given from now on sees the result. Only the first call does anything.
    void wait();

private:
    friend Group;

    Device* device_ = nullptr;
    int64_t number_ = 0;
    std::unique_ptr<Transfer> transfer_;  // null on the null device
    std::vector<Tensor> held_;
    std::function<void()> finish_;
};

// A tensor that a collective is still filling.
struct Arriving {
    Tensor wait() {
        pending.wait();
        return std::move(tensor);
    }

    Tensor tensor;
    Pending pending;
    bool travels = false;  // its group has other members
};

class Group {
public:
    // `link` is null on the null device, and in a group of one.
    Group(Device& device, std::unique_ptr<Link> link, std::vector<int> ranks, int my_rank);

    Device& device() const { return device_; }
    int size() const { return static_cast<int>(ranks_.size()); }
    int index() const { return index_; }
    const std::vector<int>& ranks() const { return ranks_; }  // in the job, of each member

    // whole = every member's `part`, one below the other. If `whole` is absent, it is made. Otherwise `part` may be
    // this member's rows of it.
    [[nodiscard]] Pending all_gather(Tensor& whole, const Tensor& part);

    // part = the sum over the members of this one's rows of their `whole`; with `add`, part += that. Those rows may be
    // overwritten, and `part` may be them.
    [[nodiscard]] Pending reduce_scatter(const Tensor& part, const Tensor& whole, bool add = false);

    // x = the sum of every member's x, in fp32. Without sums of the link's own, each member receives all of them.
    [[nodiscard]] Pending all_reduce(const Tensor& x);

    bool has_own_sums() const { return link_ && link_->has_own_sums(); }

    // Any messages between members, this one included. Only the two ends of a message take part. `info` is for the
    // record: see Call.
    [[nodiscard]] Pending exchange(const OpInfo& info, std::vector<Message> sends, std::vector<Message> receives);

    // Sends outgoing(member) to every member, and receives incoming(member) from it.
    using TensorOf = std::function<Tensor(int member)>;
    [[nodiscard]] Pending exchange(const OpInfo& info, const TensorOf& outgoing, const TensorOf& incoming);

    [[nodiscard]] Pending send(int member, const Tensor& x) {
        return exchange({"send", reads(x), writes(), 0}, {{member, x}}, std::vector<Message>());
    }
    [[nodiscard]] Pending receive(int member, const Tensor& x) {
        return exchange({"recv", reads(), writes(x), 0}, std::vector<Message>(), {{member, x}});
    }

    double take_wait_seconds() { return link_ ? link_->take_wait_seconds() : 0; }  // since the last call

private:
    template <class Launch>
    Pending start(const Call& call, const Launch& launch);

    Tensor share(const Tensor& whole, int member) const;
    std::unique_ptr<Transfer> swap_with_others(const char* call, const TensorOf& outgoing, const TensorOf& incoming);
    Pending sum_in_order(const OpInfo& info, const Tensor& sum, const TensorOf& term_for);

    Device& device_;
    std::unique_ptr<Link> link_;
    std::vector<int> ranks_;
    int index_;
};

}  // namespace titanite
