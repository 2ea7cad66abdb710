#include "parallel/comm/group.h"

#include <algorithm>

#include "kernels/elementwise.h"

namespace titanite {

void Pending::wait() {
    if (device_ == nullptr) return;
    if (transfer_) transfer_->wait();
    for (Watcher* watcher : device_->watchers) watcher->after_wait(number_);
    if (finish_) finish_();
    *this = {};
}

Group::Group(Device& device, std::unique_ptr<Link> link, std::vector<int> ranks, int my_rank)
    : device_(device),
      link_(std::move(link)),
      ranks_(std::move(ranks)),
      index_(static_cast<int>(std::find(ranks_.begin(), ranks_.end(), my_rank) - ranks_.begin())) {
    EXPECT(index_ < size() && (link_ != nullptr || device.is_null() || size() == 1));
}

// Every tensor that leaves a rank or reaches it does so through here. `launch` hands the call to the link.
template <class Launch>
Pending Group::start(const Call& call, const Launch& launch) {
    for (Watcher* watcher : device_.watchers) watcher->before_call(call);
    Pending pending;
    pending.device_ = &device_;
    pending.number_ = call.number;
    if (link_) pending.transfer_ = launch();
    for (Watcher* watcher : device_.watchers) watcher->after_call(pending.transfer_.get());
    return pending;
}

Pending Group::all_gather(Tensor& whole, const Tensor& part) {
    if (size() == 1) {
        whole = part;
        return {};
    }
    EXPECT(part.contiguous());
    whole = device_.workspace(part.dtype(), size() * part.rows(), part.columns());
    bool by_library = false;
    Pending pending = start({device_.calls++, {"all_gather", reads(part), writes(whole), 0}, *this}, [&] {
        std::unique_ptr<Transfer> transfer = link_->all_gather(whole, part);
        by_library = transfer != nullptr;
        if (by_library) return transfer;
        return swap_with_others(
            "all_gather", [&](int) { return part; }, [&](int member) { return share(whole, member); });
    });
    pending.held_ = {whole, part};
    if (!by_library) pending.finish_ = [this, copy = Copy{share(whole, index_), part}] { device_.run(copy); };
    return pending;
}

Pending Group::reduce_scatter(const Tensor& part, const Tensor& whole) {
    const Tensor mine = share(whole, index_);
    EXPECT(part.dtype() == DType::fp32 && part.like(mine) && whole.contiguous());
    if (size() == 1) {
        device_.run(Add{part, part, whole});
        return {};
    }
    Tensor arrived;
    bool by_library = false;
    Pending pending = start({device_.calls++, {"reduce_scatter", reads(whole), writes(part), 0}, *this}, [&] {
        std::unique_ptr<Transfer> transfer = link_->reduce_scatter(mine, whole);
        by_library = transfer != nullptr;
        if (by_library) return transfer;
        arrived = room_for_others(part);
        return swap_with_others(
            "reduce_scatter", [&](int member) { return share(whole, member); },
            [&](int member) { return term(mine, arrived, member); });
    });
    if (!link_) arrived = room_for_others(part);
    pending.held_ = {whole};
    pending.finish_ = [=, this] {
        if (by_library) return device_.run(Add{part, part, mine});
        for (int member = 0; member < size(); member++) device_.run(Add{part, part, term(mine, arrived, member)});
    };
    return pending;
}

Tensor Group::all_reduce(const Tensor& x) {
    EXPECT(x.dtype() == DType::fp32 && x.contiguous());
    if (size() == 1) return x;
    Tensor sum = device_.zeros(DType::fp32, x.rows(), x.columns());
    Tensor arrived;
    start({device_.calls++, {"all_reduce", reads(x), writes(sum), 0}, *this}, [&] {
        if (auto transfer = link_->all_reduce(sum, x)) return transfer;
        arrived = room_for_others(x);
        return swap_with_others(
            "all_reduce", [&](int) { return x; }, [&](int member) { return term(x, arrived, member); });
    }).wait();
    if (!link_) arrived = room_for_others(x);
    for (int member = 0; arrived && member < size(); member++) device_.run(Add{sum, sum, term(x, arrived, member)});
    return sum;
}

Pending Group::exchange(const OpInfo& info, std::vector<Message> sends, std::vector<Message> receives) {
    const auto is_own = [&](const Message& message) { return message.member == index_; };
    auto to = receives.begin();
    for (const Message& from : sends) {
        if (!is_own(from)) continue;
        to = std::find_if(to, receives.end(), is_own);
        EXPECT(to != receives.end());
        const Tensor& target = (to++)->tensor;
        if (target.address() != from.tensor.address()) device_.run(Copy{target, from.tensor});
    }
    if (size() == 1) return {};
    std::erase_if(sends, is_own);
    std::erase_if(receives, is_own);
    Pending pending = start({device_.calls++, info, *this, true, sends, receives},
                            [&] { return link_->exchange(info.name, sends, receives); });
    pending.held_.reserve(sends.size() + receives.size());
    for (auto* messages : {&sends, &receives}) {
        for (Message& message : *messages) pending.held_.push_back(std::move(message.tensor));
    }
    return pending;
}

Pending Group::exchange(const OpInfo& info, const TensorOf& outgoing, const TensorOf& incoming) {
    std::vector<Message> sends;
    std::vector<Message> receives;
    sends.reserve(size());
    receives.reserve(size());
    for (int step = 0; step < size(); step++) {
        const int member = (index_ + step) % size();
        sends.push_back({member, outgoing(member)});
        receives.push_back({member, incoming(member)});
    }
    return exchange(info, std::move(sends), std::move(receives));
}

Tensor Group::share(const Tensor& whole, int member) const {
    EXPECT(whole.rows() % size() == 0);
    return whole.slice_rows(member * (whole.rows() / size()), whole.rows() / size());
}

Tensor Group::room_for_others(const Tensor& mine) const {
    return device_.workspace(mine.dtype(), (size() - 1) * mine.rows(), mine.columns());
}

Tensor Group::term(const Tensor& mine, const Tensor& others, int member) const {
    if (member == index_) return mine;
    return others.slice_rows((member < index_ ? member : member - 1) * mine.rows(), mine.rows());
}

std::unique_ptr<Transfer> Group::swap_with_others(const char* call, const TensorOf& outgoing,
                                                  const TensorOf& incoming) {
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (int step = 1; step < size(); step++) {  // each member starts with its own neighbour, to spread the load
        const int member = (index_ + step) % size();
        sends.push_back({member, outgoing(member)});
        receives.push_back({member, incoming(member)});
    }
    return link_->exchange(call, sends, receives);
}

}  // namespace titanite
