#include "parallel/world.h"

#include <mpi.h>

#include <cstdio>
#include <cstdlib>
#include <thread>

#include "core/log.h"
#include "core/stopwatch.h"

namespace titanite {
namespace {

constexpr int tensor_tag = 0;
constexpr int failure_tag = 1;
constexpr int64_t longest_message = 1 << 30;  // MPI counts in ints

// -1 if it is not set.
int environment_number(const char* name) {
    const char* text = std::getenv(name);
    return text == nullptr ? -1 : std::atoi(text);
}

struct Launch {
    int rank = 0;
    int tasks = 1;
};

// What the launcher says that it started. mpirun comes first, since it may itself run inside a Slurm job.
Launch read_launch() {
    const auto from = [](const char* rank, const char* tasks) {
        return Launch{std::max(0, environment_number(rank)), environment_number(tasks)};
    };
    for (const Launch launch : {from("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
                                from("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"), from("PMI_RANK", "PMI_SIZE")}) {
        if (launch.tasks > 0) return launch;
    }
    // A batch script has SLURM_NTASKS too, though it is one process. It is task 0, and belongs to no step.
    const bool in_step = environment_number("SLURM_STEP_ID") >= 0 || environment_number("SLURM_PROCID") > 0;
    return in_step ? from("SLURM_PROCID", "SLURM_NTASKS") : Launch{};
}

class MpiTransfer final : public Transfer {
public:
    // `call` is MPI_Irecv or MPI_Issend.
    template <class Call>
    void post(const Message& message, const Call& call) {
        EXPECT(message.tensor.contiguous());
        for (int64_t done = 0; done < message.tensor.bytes(); done += longest_message) {
            const auto bytes = static_cast<int>(std::min(longest_message, message.tensor.bytes() - done));
            call(message.tensor.address() + done, bytes, MPI_BYTE, message.peer, tensor_tag, MPI_COMM_WORLD,
                 &requests_.emplace_back());
        }
    }

    void wait() override { MPI_Waitall(static_cast<int>(requests_.size()), requests_.data(), MPI_STATUSES_IGNORE); }

private:
    std::vector<MPI_Request> requests_;
};

bool lower_rank_fails_within(double seconds) {
    int heard = 0;
    for (const Stopwatch clock; heard == 0 && clock.seconds() < seconds;) {
        MPI_Iprobe(MPI_ANY_SOURCE, failure_tag, MPI_COMM_WORLD, &heard, MPI_STATUS_IGNORE);
        std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
    return heard != 0;
}

}  // namespace

World::World() {
    const Launch launch = read_launch();
    if (launch.tasks > 1 || (std::getenv("PMIX_RANK") != nullptr && std::getenv("OMPI_COMM_WORLD_SIZE") == nullptr)) {
        // Without one of these Open MPI cannot find the other tasks, and would start alone or end in its own words.
        uses_mpi_ = std::getenv("PMIX_RANK") != nullptr || std::getenv("PMI_FD") != nullptr ||
                    std::getenv("OMPI_COMM_WORLD_SIZE") != nullptr;
    }
    if (uses_mpi_) {
        int provided = 0;
        MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
        MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
        MPI_Comm_size(MPI_COMM_WORLD, &size_);
    }
    if (rank_ != 0) log::silence();
    if (launch.tasks > size_) {
        fail(2, fmt::format("the launcher started {} tasks, but MPI sees {}, so each would train alone. Use Open MPI's "
                            "mpirun, or `srun --mpi=pmix`",
                            launch.tasks, size_));
    }
}

World::~World() {
    if (!uses_mpi_) return;
    MPI_Barrier(MPI_COMM_WORLD);  // Open MPI can hang if one rank fails while another is finalizing
    MPI_Finalize();
}

// Sends are synchronous, so an order of calls that would hang without buffering hangs here too, and tests see it.
std::unique_ptr<Transfer> World::start(const std::vector<Message>& sends, const std::vector<Message>& receives) {
    auto transfer = std::make_unique<MpiTransfer>();
    for (const Message& message : receives) transfer->post(message, MPI_Irecv);
    for (const Message& message : sends) transfer->post(message, MPI_Issend);
    return transfer;
}

std::vector<std::string> World::all_gather(std::string_view mine) const {
    if (size_ == 1) return {std::string(mine)};
    const auto length = static_cast<int>(mine.size());
    std::vector<int> lengths(size_);
    MPI_Allgather(&length, 1, MPI_INT, lengths.data(), 1, MPI_INT, MPI_COMM_WORLD);
    std::vector<int> starts(size_ + 1);
    for (int rank = 0; rank < size_; rank++) starts[rank + 1] = starts[rank] + lengths[rank];
    std::string joined(starts.back(), '\0');
    MPI_Allgatherv(mine.data(), length, MPI_BYTE, joined.data(), lengths.data(), starts.data(), MPI_BYTE,
                   MPI_COMM_WORLD);
    std::vector<std::string> parts(size_);
    for (int rank = 0; rank < size_; rank++) parts[rank] = joined.substr(starts[rank], lengths[rank]);
    return parts;
}

// A rank cannot know whether the others failed too, or are waiting for it in a collective. So it tells the ranks
// above it, listens briefly for those below, and speaks if it hears none.
void World::fail(int status, std::string_view message) const {
    std::fflush(stdout);
    if (size_ == 1) {
        log::error(message);
        std::_Exit(status);
    }
    for (int peer = rank_ + 1; peer < size_; peer++) {
        MPI_Request request = MPI_REQUEST_NULL;
        MPI_Isend(nullptr, 0, MPI_BYTE, peer, failure_tag, MPI_COMM_WORLD, &request);
        MPI_Request_free(&request);
    }
    if (rank_ == 0) {
        log::error(message);
    } else if (lower_rank_fails_within(2)) {
        std::this_thread::sleep_for(std::chrono::seconds(10));  // that rank ends the job long before this
    } else {
        log::error(fmt::format("rank {}: {}", rank_, message));
    }
    MPI_Abort(MPI_COMM_WORLD, status);
    std::_Exit(status);
}

}  // namespace titanite
