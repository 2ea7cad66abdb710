#include "parallel/group.h"

#include <algorithm>

#include "kernels/elementwise.h"

namespace titanite {

Group::Group(Device& device, std::unique_ptr<Link> link, std::vector<int> ranks, int my_rank)
    : device_(device),
      link_(std::move(link)),
      ranks_(std::move(ranks)),
      index_(static_cast<int>(std::find(ranks_.begin(), ranks_.end(), my_rank) - ranks_.begin())) {
    EXPECT(index_ < size() && (link_ != nullptr || device.is_null() || size() == 1));
}

Pending Group::all_gather(Tensor& whole, const Tensor& part) {
    if (size() == 1) {
        whole = part;
        return {};
    }
    EXPECT(part.contiguous());
    whole = device_.empty(part.dtype(), size() * part.rows(), part.columns());
    device_.record({"all_gather", reads(part), writes(whole), 0});
    std::unique_ptr<Transfer> transfer = link_ ? link_->all_gather(whole, part) : nullptr;
    if (!transfer) {
        device_.run(Copy{share(whole, index_), part});
        transfer = swap_with_others([&](int) { return part; }, [&](int member) { return share(whole, member); });
    }
    return {std::move(transfer), {whole, part}};
}

Pending Group::reduce_scatter(const Tensor& part, const Tensor& whole) {
    Tensor mine = share(whole, index_);
    EXPECT(part.dtype() == DType::fp32 && part.like(mine) && whole.contiguous());
    if (size() == 1) {
        device_.run(Add{part, part, whole});
        return {};
    }
    device_.record({"reduce_scatter", reads(whole), writes(part), 0});
    if (auto transfer = link_ ? link_->reduce_scatter(mine, whole) : nullptr)
        return {std::move(transfer), {whole}, [=, this] { device_.run(Add{part, part, mine}); }};

    const Tensor arrived = device_.empty(DType::fp32, (size() - 1) * part.rows(), part.columns());
    const auto from = [=, this](int member) {
        if (member == index_) return mine;
        return arrived.slice_rows((member < index_ ? member : member - 1) * part.rows(), part.rows());
    };
    return {swap_with_others([&](int member) { return share(whole, member); }, from), {whole, arrived}, [=, this] {
                for (int member = 0; member < size(); member++) device_.run(Add{part, part, from(member)});
            }};
}

Tensor Group::all_reduce(const Tensor& x) {
    EXPECT(x.dtype() == DType::fp32 && x.contiguous());
    if (size() == 1) return x;
    Tensor sum = device_.zeros(DType::fp32, x.rows(), x.columns());
    device_.record({"all_reduce", reads(x), writes(sum), 0});
    if (const auto transfer = link_ ? link_->all_reduce(sum, x) : nullptr) {
        transfer->wait();
        return sum;
    }
    const Tensor arrived = device_.empty(DType::fp32, size() * x.rows(), x.columns());
    const auto from = [&](int member) { return member == index_ ? x : share(arrived, member); };
    if (const auto transfer = swap_with_others([&](int) { return x; }, from)) transfer->wait();
    for (int member = 0; member < size(); member++) device_.run(Add{sum, sum, from(member)});
    return sum;
}

Pending Group::exchange(const OpInfo& info, std::vector<Message> sends, std::vector<Message> receives) {
    if (size() > 1) device_.record(info);
    const auto is_own = [&](const Message& message) { return message.member == index_; };
    auto to = receives.begin();
    for (const Message& from : sends) {
        if (!is_own(from)) continue;
        to = std::find_if(to, receives.end(), is_own);
        EXPECT(to != receives.end());
        const Tensor& target = (to++)->tensor;
        if (target.address() != from.tensor.address()) device_.run(Copy{target, from.tensor});
    }
    std::erase_if(sends, is_own);
    std::erase_if(receives, is_own);
    std::vector<Tensor> held;
    for (const auto* messages : {&sends, &receives}) {
        for (const Message& message : *messages) held.push_back(message.tensor);
    }
    return {link_ ? link_->exchange(sends, receives) : nullptr, std::move(held)};
}

Pending Group::exchange(const OpInfo& info, const TensorOf& outgoing, const TensorOf& incoming) {
    std::vector<Message> sends;
    std::vector<Message> receives;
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

std::unique_ptr<Transfer> Group::swap_with_others(const TensorOf& outgoing, const TensorOf& incoming) {
    if (!link_) return nullptr;
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (int step = 1; step < size(); step++) {  // each member starts with its own neighbour, to spread the load
        const int member = (index_ + step) % size();
        sends.push_back({member, outgoing(member)});
        receives.push_back({member, incoming(member)});
    }
    return link_->exchange(sends, receives);
}

}  // namespace titanite
