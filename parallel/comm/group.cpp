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
    if (!whole) whole = device_.workspace(part.dtype(), size() * part.rows(), part.columns());
    const Tensor mine = share(whole, index_);
    EXPECT(part.like(mine) && part.contiguous() && whole.contiguous());
    const bool by_library = link_ && link_->has_own_gather();
    Pending pending = start({device_.calls++, {"all_gather", reads(part), writes(whole), 0}, *this}, [&] {
        if (by_library) return link_->all_gather(whole, part);
        return swap_with_others(
            "all_gather", [&](int) { return part; }, [&](int member) { return share(whole, member); });
    });
    pending.held_ = {whole, part};
    if (!by_library && part.address() != mine.address())
        pending.finish_ = [this, copy = Copy{mine, part}] { device_.run(copy); };
    return pending;
}

Pending Group::reduce_scatter(const Tensor& part, const Tensor& whole, bool add) {
    const Tensor mine = share(whole, index_);
    EXPECT(part.like(mine) && part.contiguous() && whole.contiguous());
    const Tensor& sum = add ? mine : part;
    const OpInfo info{"reduce_scatter", reads(whole), writes(sum), 0};
    Pending pending;
    if (has_own_sums()) {
        pending = start({device_.calls++, info, *this}, [&] { return link_->reduce_scatter(sum, whole); });
    } else if (size() > 1) {
        pending = sum_in_order(info, sum, [&](int member) { return share(whole, member); });
    } else {
        add ? device_.run(Add{part, part, whole}) : device_.run(Copy{part, whole});
        return {};
    }
    pending.held_ = {whole, part};
    if (add) {
        pending.finish_ = [=, this, sum_terms = std::move(pending.finish_)] {
            if (sum_terms) sum_terms();
            device_.run(Add{part, part, mine});
        };
    }
    return pending;
}

Pending Group::all_reduce(const Tensor& x) {
    EXPECT(x.dtype() == DType::fp32 && x.contiguous());
    if (size() == 1) return {};
    const OpInfo info{"all_reduce", reads(x), writes(x), 0};
    Pending pending = has_own_sums() ? start({device_.calls++, info, *this}, [&] { return link_->all_reduce(x); })
                                     : sum_in_order(info, x, [&](int) { return x; });
    pending.held_ = {x};
    return pending;
}

// Each member gets every member's term_for(it), and adds them up itself.
Pending Group::sum_in_order(const OpInfo& info, const Tensor& sum, const TensorOf& term_for) {
    const Tensor terms = device_.workspace(sum.dtype(), size() * sum.rows(), sum.columns());
    Pending pending = start({device_.calls++, info, *this}, [&] {
        return swap_with_others(info.name, term_for, [&](int member) { return share(terms, member); });
    });
    pending.finish_ = [=, this, own_term = term_for(index_)] {
        device_.run(Copy{share(terms, index_), own_term});
        device_.run(SumParts{sum, terms});
    };
    return pending;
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
