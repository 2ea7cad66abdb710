// A transfer runs on a stream of its own, tied to the kernels' stream by two events:
//
//     kernels   --- ready ------- more kernels ------- wait() ---
//                      \                               /
//     group's           `------ the collective ---- done
//
// The host waits for neither. Each group has one communicator, whose operations run in turn: a second would take as
// much memory again, and share the same wires.
#include "parallel/comm/nccl.h"

#include <nccl.h>

#include <algorithm>
#include <cstdlib>
#include <deque>

#include "kernels/cuda/runtime.h"

namespace titanite {
namespace {

std::string describe_failure(ncclResult_t status, std::string_view doing) {
    return fmt::format("NCCL failed while {}: {}. {}\nNCCL_DEBUG=WARN tells more; --transport mpi does without NCCL",
                       doing, ncclGetErrorString(status), ncclGetLastError(nullptr));
}

void check(ncclResult_t status, std::string_view doing) {
    if (status != ncclSuccess) throw RunError("{}", describe_failure(status, doing));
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
    // Unless the user says otherwise, connect the collectives now, before the arena takes what memory is free. Messages
    // ignore this: see parallel/connections.h.
    setenv("NCCL_RUNTIME_CONNECT", "0", 0);
}

std::vector<int> without(std::vector<int> ranks, int rank) {
    std::erase(ranks, rank);
    return ranks;
}

using Communicator = std::unique_ptr<ncclComm, cuda::Release<ncclCommDestroy>>;

Communicator join(const World& world, const std::vector<int>& ranks) {
    const auto member = static_cast<int>(std::find(ranks.begin(), ranks.end(), world.rank()) - ranks.begin());
    const CallName name{"the start of NCCL", &ranks};
    ncclUniqueId id{};  // the first member makes it, and sends it to the others
    const auto bytes = std::as_writable_bytes(std::span(&id, 1));
    if (member == 0) {
        check(ncclGetUniqueId(&id), "starting");
        for (size_t other = 1; other < ranks.size(); other++) world.start({{ranks[other], bytes}}, {}, name)->wait();
    } else {
        world.start({}, {{ranks[0], bytes}}, name)->wait();
    }
    const OpenCalls::Entry open(world.open_calls(), name, [&] { return without(ranks, world.rank()); });
    ncclComm_t made = nullptr;
    const ncclResult_t status = ncclCommInitRank(&made, static_cast<int>(ranks.size()), id, member);
    if (status != ncclSuccess && std::getenv("SLURM_JOB_ID") != nullptr && Gpu::count() == 1) {
        throw RunError(
            "{}\nSlurm shows this rank only one GPU. Where --gpus-per-task or --gpu-bind hides a host's other GPUs, "
            "NCCL "
            "cannot reach them: ask for --gpus-per-node instead, and each rank takes its own",
            describe_failure(status, "connecting the ranks"));
    }
    check(status, "connecting the ranks");
    return Communicator(made);
}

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
        : world_(world), gpu_(gpu), ranks_(ranks), communicator_(join(world, ranks_)) {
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
        return start(name, std::move(peers), [&](ncclComm_t communicator, cudaStream_t stream) {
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

    // NCCL's order of summing depends on the topology and can vary between calls, so --deterministic takes Group's.
    bool has_own_gather() const override { return true; }
    bool has_own_sums() const override { return !gpu_.settings.deterministic; }

    std::unique_ptr<Transfer> all_gather(const Tensor& whole, const Tensor& part) override {
        return start("all_gather", ranks_, [&](ncclComm_t communicator, cudaStream_t stream) {
            return ncclAllGather(part.address(), whole.address(), part.bytes(), ncclUint8, communicator, stream);
        });
    }

    // Weights' gradients are fp32. Activations may be bf16, and are then rounded at each hop.
    std::unique_ptr<Transfer> reduce_scatter(const Tensor& part, const Tensor& whole) override {
        const ncclDataType_t type = part.dtype() == DType::bf16 ? ncclBfloat16 : ncclFloat32;
        return start("reduce_scatter", ranks_, [&](ncclComm_t communicator, cudaStream_t stream) {
            return ncclReduceScatter(whole.address(), part.address(), part.size(), type, ncclSum, communicator, stream);
        });
    }

    std::unique_ptr<Transfer> all_reduce(const Tensor& x) override {
        return start("all_reduce", ranks_, [&](ncclComm_t communicator, cudaStream_t stream) {
            return ncclAllReduce(x.data<float>(), x.data<float>(), x.size(), ncclFloat32, ncclSum, communicator,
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
        explicit Launched(NcclLink& owner) : link(owner) {}
        cudaStream_t stream() const override { return link.stream_.get(); }
        void wait() override { link.stalls_.wait(link.gpu_.stream(), *done); }

        NcclLink& link;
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
    std::unique_ptr<Transfer> start(const char* name, std::vector<int> peers, const Call& call) {
        peers = without(std::move(peers), world_.rank());
        cuda::record(ready_, gpu_.stream());
        cuda::wait(stream_.get(), ready_);
        {  // NCCL connects two ranks at their first message, and that does make the host wait.
            const OpenCalls::Entry open(world_.open_calls(), {name, &ranks_}, [&] { return peers; });
            check(call(communicator_.get(), stream_.get()), "starting a collective");
        }
        auto launched = std::make_unique<Launched>(*this);
        cuda::record(*launched->done, stream_.get());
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

    // A network's fault shows nowhere else: the collective simply never ends.
    std::string find_fault() const {
        ncclResult_t status = ncclSuccess;
        ncclCommGetAsyncError(communicator_.get(), &status);
        return status == ncclSuccess || status == ncclInProgress ? ""
                                                                 : describe_failure(status, "running a collective");
    }

    const World& world_;
    Gpu& gpu_;
    int gpu_index_ = 0;
    std::vector<int> ranks_;
    cuda::Stream stream_ = cuda::make_stream(true);  // urgent, or a collective would queue behind a long matmul
    Communicator communicator_;
    OpenCalls::Alarm alarm_{world_.open_calls(), [this] { return find_fault(); }};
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
