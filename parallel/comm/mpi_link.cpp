#include "parallel/comm/mpi_link.h"

#include <exception>
#include <map>

#include "core/stopwatch.h"

namespace titanite {
namespace {

// Where MPI finds the bytes of one transfer's tensors: in the tensors themselves, or for a GPU in copies on the host.
class HostView {
public:
    explicit HostView(Device& device) : device_(device) {}
    HostView(const HostView&) = delete;

    ~HostView() {
        if (std::uncaught_exceptions() == 0) return;
        for (auto& entry : copies_) (void)entry.second.release();  // messages may still be on their way into it
    }

    std::span<std::byte> outgoing(const Tensor& tensor) {
        const bool fresh = !copies_.contains(key_of(tensor));  // an all-gather sends one tensor to every member
        const std::span<std::byte> bytes = place_of(tensor);
        if (is_staged() && fresh) device_.download(bytes.data(), tensor);
        return bytes;
    }

    std::span<std::byte> incoming(const Tensor& tensor) {
        if (is_staged()) expected_.push_back(tensor);
        return place_of(tensor);
    }

    // Once everything has come.
    void deliver() {
        for (const Tensor& tensor : expected_) device_.upload(tensor, place_of(tensor).data(), tensor.bytes());
    }

private:
    using Key = std::pair<std::byte*, int64_t>;
    static Key key_of(const Tensor& tensor) { return {tensor.address(), tensor.bytes()}; }

    bool is_staged() const { return device_.backend() != Backend::cpu; }

    std::span<std::byte> place_of(const Tensor& tensor) {
        EXPECT(tensor.contiguous());
        const auto bytes = static_cast<size_t>(tensor.bytes());
        if (!is_staged()) return {tensor.address(), bytes};
        auto& copy = copies_[key_of(tensor)];
        if (!copy) copy = std::make_unique_for_overwrite<std::byte[]>(bytes);
        return {copy.get(), bytes};
    }

    Device& device_;
    std::map<Key, std::unique_ptr<std::byte[]>> copies_;
    std::vector<Tensor> expected_;
};

class MpiLink final : public Link {
public:
    MpiLink(const World& world, Device& device, std::vector<int> ranks)
        : world_(world), device_(device), ranks_(std::move(ranks)) {}

    std::unique_ptr<Transfer> exchange(const char* call, const std::vector<Message>& sends,
                                       const std::vector<Message>& receives) override {
        return std::make_unique<Exchange>(*this, call, sends, receives);
    }

    double take_wait_seconds() override { return std::exchange(wait_seconds_, 0); }

private:
    class Exchange final : public Transfer {
    public:
        Exchange(MpiLink& link, const char* call, const std::vector<Message>& sends,
                 const std::vector<Message>& receives)
            : link_(link), view_(link.device_) {
            std::vector<World::Parcel> outgoing;
            std::vector<World::Parcel> incoming;
            outgoing.reserve(sends.size());
            incoming.reserve(receives.size());
            for (const auto& [member, tensor] : sends)
                outgoing.push_back({link.ranks_[member], view_.outgoing(tensor)});
            for (const auto& [member, tensor] : receives)
                incoming.push_back({link.ranks_[member], view_.incoming(tensor)});
            messages_ = link.world_.start(outgoing, incoming, {call, &link.ranks_});
        }

        void wait() override {
            const Stopwatch clock;
            messages_->wait();
            view_.deliver();
            link_.wait_seconds_ += clock.seconds();
        }

    private:
        MpiLink& link_;
        HostView view_;
        std::unique_ptr<Transfer> messages_;
    };

    const World& world_;
    Device& device_;
    std::vector<int> ranks_;
    double wait_seconds_ = 0;
};

}  // namespace

std::unique_ptr<Link> link_by_mpi(const World& world, Device& device, std::vector<int> ranks) {
    return std::make_unique<MpiLink>(world, device, std::move(ranks));
}

}  // namespace titanite
