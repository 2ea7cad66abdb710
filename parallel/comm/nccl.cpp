// A transfer runs on a stream of its own, tied to the kernels' stream by two events:
//
//     kernels   --- ready ------- more kernels ------- wait() ---
//                      \                               /
//     lane              `------ the collective ---- done
//
// The host waits for neither. One communicator's operations run in turn, so a link has two lanes: weights are gathered
// on one while gradients are summed on the other.
#include "parallel/comm/nccl.h"

#include <nccl.h>

#include <algorithm>
#include <cstdlib>
#include <deque>

#include "kernels/cuda/runtime.h"

namespace titanite {
namespace {

void check(ncclResult_t status, std::string_view doing) {
    if (status == ncclSuccess) return;
    throw RunError("NCCL failed while {}: {}. {}\nNCCL_DEBUG=WARN tells more; --transport mpi does without NCCL", doing,
                   ncclGetErrorString(status), ncclGetLastError(nullptr));
}

// NCCL reads these at its first use.
void configure() {
    int version = 0;
    check(ncclGetVersion(&version), "starting");
    if (version < NCCL_VERSION(2, 26, 0)) {
        throw InputError("NCCL {}.{} is too old: 2.26 or later is needed. --transport mpi does without",
                         version / 10000, version / 100 % 100);
    }
    // Two communicators on a GPU can deadlock unless every rank starts their kernels in one order: the host's.
    setenv("NCCL_LAUNCH_ORDER_IMPLICIT", "1", 1);
    // Unless the user says otherwise, connect now, so that the buffers exist before the arena takes what is free.
    setenv("NCCL_RUNTIME_CONNECT", "0", 0);
}

std::vector<int> without(std::vector<int> ranks, int rank) {
    std::erase(ranks, rank);
    return ranks;
}

struct Lane {
    Lane(const World& world, const std::vector<int>& ranks) {
        const auto member = static_cast<int>(std::find(ranks.begin(), ranks.end(), world.rank()) - ranks.begin());
        const CallName name{"the start of NCCL", &ranks};
        ncclUniqueId id{};  // the first member makes it, and sends it to the others
        const auto bytes = std::as_writable_bytes(std::span(&id, 1));
        if (member == 0) {
            check(ncclGetUniqueId(&id), "starting");
            for (size_t other = 1; other < ranks.size(); other++)
                world.start({{ranks[other], bytes}}, {}, name)->wait();
        } else {
            world.start({}, {{ranks[0], bytes}}, name)->wait();
        }
        const OpenCalls::Entry open(world.open_calls(), name, [&] { return without(ranks, world.rank()); });
        ncclComm_t made = nullptr;
        check(ncclCommInitRank(&made, static_cast<int>(ranks.size()), id, member), "connecting the ranks");
        communicator.reset(made);
    }

    cuda::Stream stream = cuda::make_stream(true);  // urgent, or a collective would queue behind a long product
    std::unique_ptr<ncclComm, cuda::Release<ncclCommDestroy>> communicator;
};

// Measures how long a stream stands still, without making the host wait for it.
class StallClock {
public:
    void wait(cudaStream_t stream, const cuda::Event& event) {
        if (running_.size() == most_running) read_oldest();
        if (spare_.empty()) spare_.emplace_back();
        const Marks& marks = running_.emplace_back(std::move(spare_.back()));
        spare_.pop_back();
        cuda::record(marks.before, stream);
        cuda::wait(stream, event);
        cuda::record(marks.after, stream);
    }

    double take_seconds() {
        while (!running_.empty()) read_oldest();
        return std::exchange(seconds_, 0);
    }

private:
    static constexpr size_t most_running = 1024;  // the host is never so far ahead of the GPU

    struct Marks {
        cuda::Event before = cuda::make_event(true);
        cuda::Event after = cuda::make_event(true);
    };

    void read_oldest() {
        const Marks& marks = spare_.emplace_back(std::move(running_.front()));
        running_.pop_front();
        float milliseconds = 0;
        cuda::check(cudaEventSynchronize(marks.after.get()), "running collectives");
        cuda::check(cudaEventElapsedTime(&milliseconds, marks.before.get(), marks.after.get()), "timing collectives");
        seconds_ += milliseconds / 1e3;
    }

    std::deque<Marks> running_;
    std::vector<Marks> spare_;
    double seconds_ = 0;
};

class NcclLink final : public Link {
public:
    NcclLink(const World& world, Gpu& gpu, const std::vector<int>& ranks)
        : world_(world), gpu_(gpu), ranks_(ranks), gathers_(world, ranks), sums_(world, ranks) {
        cuda::check(cudaGetDevice(&gpu_index_), "connecting the ranks");
    }

    // Destroying a communicator takes all its members, so first let them have what they are waiting for.
    ~NcclLink() override {
        if (std::uncaught_exceptions() == 0) cudaDeviceSynchronize();
    }

    std::unique_ptr<Transfer> exchange(const char* name, const std::vector<Message>& sends,
                                       const std::vector<Message>& receives) override {
        std::vector<int> peers;
        for (const auto* messages : {&sends, &receives}) {
            for (const auto& [member, tensor] : *messages) {
                if (tensor.size() > 0) peers.push_back(ranks_[member]);
            }
        }
        return start(sums_, name, std::move(peers), [&](ncclComm_t communicator, cudaStream_t stream) {
            const auto post = [&](const std::vector<Message>& messages, const auto& call) {
                for (const auto& [member, tensor] : messages) {
                    EXPECT(tensor.contiguous());
                    if (tensor.size() == 0) continue;
                    check(call(tensor.address(), tensor.bytes(), ncclUint8, member, communicator, stream),
                          "exchanging");
                }
            };
            check(ncclGroupStart(), "exchanging");  // each alone would block the stream until it was matched
            post(sends, ncclSend);
            post(receives, ncclRecv);
            return ncclGroupEnd();
        });
    }

    std::unique_ptr<Transfer> all_gather(const Tensor& whole, const Tensor& part) override {
        return start(gathers_, "all_gather", ranks_, [&](ncclComm_t communicator, cudaStream_t stream) {
            return ncclAllGather(part.address(), whole.address(), part.bytes(), ncclUint8, communicator, stream);
        });
    }

    // NCCL's order of summing depends on the topology and can vary between calls, so --deterministic takes Group's.
    std::unique_ptr<Transfer> reduce_scatter(const Tensor& share, const Tensor& whole) override {
        if (gpu_.settings.deterministic) return nullptr;
        return start(sums_, "reduce_scatter", ranks_, [&](ncclComm_t communicator, cudaStream_t stream) {
            return ncclReduceScatter(whole.data<float>(), share.data<float>(), share.size(), ncclFloat32, ncclSum,
                                     communicator, stream);
        });
    }

    std::unique_ptr<Transfer> all_reduce(const Tensor& sum, const Tensor& x) override {
        if (gpu_.settings.deterministic) return nullptr;
        return start(sums_, "all_reduce", ranks_, [&](ncclComm_t communicator, cudaStream_t stream) {
            return ncclAllReduce(x.data<float>(), sum.data<float>(), x.size(), ncclFloat32, ncclSum, communicator,
                                 stream);
        });
    }

    double take_wait_seconds() override {
        const double seconds = stalls_.take_seconds();
        open_.clear();  // that has waited for them
        return seconds;
    }

private:
    static constexpr size_t most_open = 1024;  // the host is never so far ahead of the GPU

    struct Launched final : Transfer {
        Launched(NcclLink& owner, cudaStream_t on) : link(owner), lane(on) {}
        cudaStream_t stream() const override { return lane; }
        void wait() override { link.stalls_.wait(link.gpu_.stream(), *done); }

        NcclLink& link;
        cudaStream_t lane;
        std::shared_ptr<cuda::Event> done = link.spare_event();
    };

    // Events are let go of in about the order of their use. So once the first step has made enough, none is made.
    std::shared_ptr<cuda::Event> spare_event() {
        if (events_.empty() || events_.front().use_count() > 1)
            events_.push_front(std::make_shared<cuda::Event>(cuda::make_event()));
        events_.push_back(std::move(events_.front()));
        events_.pop_front();
        return events_.back();
    }

    template <class Call>
    std::unique_ptr<Transfer> start(const Lane& lane, const char* name, std::vector<int> peers, const Call& call) {
        peers = without(std::move(peers), world_.rank());
        cuda::record(ready_, gpu_.stream());
        cuda::wait(lane.stream.get(), ready_);
        {  // NCCL connects two ranks at their first message, and that does make the host wait.
            const OpenCalls::Entry open(world_.open_calls(), {name, &ranks_}, [&] { return peers; });
            check(call(lane.communicator.get(), lane.stream.get()), "starting a collective");
        }
        auto launched = std::make_unique<Launched>(*this, lane.stream.get());
        cuda::record(*launched->done, lane.stream.get());
        watch(name, std::move(peers), launched->done);
        return launched;
    }

    // A collective that hangs stops the host later, in some other call. So the watchdog's thread asks the event.
    void watch(const char* name, std::vector<int> peers, std::shared_ptr<cuda::Event> done) {
        if (open_.size() == most_open) open_.pop_front();
        open_.emplace_back(world_.open_calls(), CallName{name, &ranks_},
                           [this, awaited = std::move(peers), event = std::move(done)] {
                               cudaSetDevice(gpu_index_);  // or that thread would take memory on the first GPU
                               return cudaEventQuery(event->get()) == cudaErrorNotReady ? awaited : std::vector<int>();
                           });
    }

    const World& world_;
    Gpu& gpu_;
    int gpu_index_ = 0;
    std::vector<int> ranks_;
    Lane gathers_;
    Lane sums_;
    cuda::Event ready_ = cuda::make_event();  // one serves all, since a wait binds to the record before it
    std::deque<std::shared_ptr<cuda::Event>> events_;
    StallClock stalls_;
    std::deque<OpenCalls::Entry> open_;
};

}  // namespace

std::unique_ptr<Link> link_by_nccl(const World& world, Gpu& gpu, const std::vector<int>& ranks) {
    configure();
    return std::make_unique<NcclLink>(world, gpu, ranks);
}

}  // namespace titanite
