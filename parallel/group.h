// Collectives over any ordered list of ranks. In a group of one they are the identity, and cost nothing.
//
// Every member must make the same calls in the same order, whatever data it has. Sums are taken in fp32 in the
// members' order, so every run and every member gets the same bits.
#pragma once

#include <functional>
#include <utility>
#include <vector>

#include "kernels/device.h"
#include "parallel/transport.h"

namespace titanite {

// A collective that has been started. It holds its tensors, so the arena cannot reuse them while they are in flight.
class Pending {
public:
    Pending() = default;
    explicit Pending(std::function<void()> finish) : finish_(std::move(finish)) {}

    // Only the first call does anything.
    void wait() {
        if (finish_) std::exchange(finish_, nullptr)();
    }

private:
    std::function<void()> finish_;
};

class Group {
public:
    // `transport` may be null on the null device, and in a group of one.
    Group(Device& device, Transport* transport, std::vector<int> ranks, int my_rank);
    static Group of_all(Device& device, Transport* transport, int size, int my_rank);

    Device& device() const { return device_; }
    int size() const { return static_cast<int>(ranks_.size()); }
    int index() const { return index_; }

    // whole = every member's `part`, one below the other
    [[nodiscard]] Pending all_gather(Tensor& whole, const Tensor& part);

    // part += the sum over the members of this rank's share of the rows of their `whole`
    [[nodiscard]] Pending reduce_scatter(const Tensor& part, const Tensor& whole);

    // The sum of every member's x. For small tensors: each member receives all of them.
    Tensor all_reduce(const Tensor& x);

    double take_wait_seconds() { return std::exchange(wait_seconds_, 0); }  // since the last call

private:
    Tensor share(const Tensor& whole, int member) const;

    // Sends outgoing(member) to each other member and receives incoming(member) from it. Waiting then calls `finish`.
    using TensorOf = std::function<Tensor(int member)>;
    Pending exchange(const OpInfo& info, const TensorOf& outgoing, const TensorOf& incoming,
                     std::function<void()> finish);

    Device& device_;
    Transport* transport_;
    std::vector<int> ranks_;
    int index_;
    double wait_seconds_ = 0;
};

}  // namespace titanite
