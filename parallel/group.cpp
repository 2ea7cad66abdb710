#include "parallel/group.h"

#include <algorithm>
#include <numeric>

#include "core/stopwatch.h"
#include "kernels/elementwise.h"

namespace titanite {

Group::Group(Device& device, Transport* transport, std::vector<int> ranks, int my_rank)
    : device_(device),
      transport_(transport),
      ranks_(std::move(ranks)),
      index_(static_cast<int>(std::find(ranks_.begin(), ranks_.end(), my_rank) - ranks_.begin())) {
    EXPECT(index_ < size() && (transport != nullptr || device.is_null() || size() == 1));
}

Group Group::of_all(Device& device, Transport* transport, int size, int my_rank) {
    std::vector<int> ranks(size);
    std::iota(ranks.begin(), ranks.end(), 0);
    return {device, transport, std::move(ranks), my_rank};
}

Pending Group::all_gather(Tensor& whole, const Tensor& part) {
    if (size() == 1) {
        whole = part;
        return {};
    }
    whole = device_.empty(part.dtype(), size() * part.rows(), part.columns());
    device_.run(Copy{share(whole, index_), part});
    return exchange(
        {"all_gather", reads(part), writes(whole), 0}, [&](int) { return part; },
        [&](int member) { return share(whole, member); }, [] {});
}

Pending Group::reduce_scatter(const Tensor& part, const Tensor& whole) {
    EXPECT(part.dtype() == DType::fp32 && part.like(share(whole, index_)));
    if (size() == 1) {
        device_.run(Add{part, part, whole});
        return {};
    }
    const Tensor arrived = device_.empty(DType::fp32, (size() - 1) * part.rows(), part.columns());
    const auto from = [=, this](int member) {
        if (member == index_) return share(whole, member);
        return arrived.slice_rows((member < index_ ? member : member - 1) * part.rows(), part.rows());
    };
    return exchange(
        {"reduce_scatter", reads(whole), writes(arrived), 0}, [&](int member) { return share(whole, member); }, from,
        [=, this] {
            for (int member = 0; member < size(); member++) device_.run(Add{part, part, from(member)});
        });
}

Tensor Group::all_reduce(const Tensor& x) {
    EXPECT(x.dtype() == DType::fp32);
    if (size() == 1) return x;
    const Tensor arrived = device_.empty(DType::fp32, size() * x.rows(), x.columns());
    const auto from = [&](int member) { return member == index_ ? x : share(arrived, member); };
    Tensor sum = device_.zeros(DType::fp32, x.rows(), x.columns());
    exchange(
        {"all_reduce", reads(x), writes(arrived), 0}, [&](int) { return x; }, from,
        [&] {
            for (int member = 0; member < size(); member++) device_.run(Add{sum, sum, from(member)});
        })
        .wait();
    return sum;
}

Tensor Group::share(const Tensor& whole, int member) const {
    EXPECT(whole.rows() % size() == 0);
    return whole.slice_rows(member * (whole.rows() / size()), whole.rows() / size());
}

Pending Group::exchange(const OpInfo& info, const TensorOf& outgoing, const TensorOf& incoming,
                        std::function<void()> finish) {
    device_.record(info);
    std::vector<Message> sends;
    std::vector<Message> receives;
    for (int step = 1; step < size(); step++) {  // each member starts with its own neighbour, to spread the load
        const int member = (index_ + step) % size();
        sends.push_back({ranks_[member], outgoing(member)});
        receives.push_back({ranks_[member], incoming(member)});
    }
    const std::shared_ptr<Transfer> transfer = device_.is_null() ? nullptr : transport_->start(sends, receives);
    return Pending(
        [this, transfer, held = std::pair(std::move(sends), std::move(receives)), finish = std::move(finish)] {
            const Stopwatch clock;
            if (transfer) transfer->wait();
            wait_seconds_ += clock.seconds();
            finish();
        });
}

}  // namespace titanite
