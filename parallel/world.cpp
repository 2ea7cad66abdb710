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

// How many processes the launcher says that it started; -1 if there is no launcher, or it does not say.
int launched_tasks() {
    // mpirun comes first, since it may itself run inside a Slurm job.
    for (const char* name : {"OMPI_COMM_WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "PMI_SIZE"}) {
        if (environment_number(name) > 0) return environment_number(name);
    }
    // A batch script has SLURM_NTASKS too, though it is one process. It is task 0, and belongs to no step.
    const bool in_step = environment_number("SLURM_STEP_ID") >= 0 || environment_number("SLURM_PROCID") > 0;
    return in_step ? environment_number("SLURM_NTASKS") : -1;
}

class MpiTransfer final : public Transfer {
public:
    // `call` is MPI_Irecv or MPI_Issend.
    template <class Call>
    void post(const World::Parcel& parcel, const Call& call) {
        for (int64_t done = 0; done < std::ssize(parcel.bytes); done += longest_message) {
            const auto bytes = static_cast<int>(std::min(longest_message, std::ssize(parcel.bytes) - done));
            call(parcel.bytes.data() + done, bytes, MPI_BYTE, parcel.rank, tensor_tag, MPI_COMM_WORLD,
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
    const int tasks = launched_tasks();
    // Without a launcher that it can talk to, Open MPI would start alone, or end the process in its own words.
    const bool can_connect = environment_number("PMIX_RANK") >= 0 || environment_number("PMI_FD") >= 0 ||
                             environment_number("OMPI_COMM_WORLD_SIZE") > 0;
    uses_mpi_ = can_connect && tasks != 1;
    if (uses_mpi_) {
        int provided = 0;
        MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
        MPI_Comm_rank(MPI_COMM_WORLD, &rank_);
        MPI_Comm_size(MPI_COMM_WORLD, &size_);
    }
    if (rank_ != 0) log::silence();
    if (tasks > size_) {
        fail(2, fmt::format("the launcher started {} tasks, but MPI sees {}, so each would train alone. Use Open MPI's "
                            "mpirun, or `srun --mpi=pmix`",
                            tasks, size_));
    }
}

World::~World() {
    if (!uses_mpi_) return;
    barrier();  // Open MPI can hang if one rank fails while another is finalizing
    MPI_Finalize();
}

// Sends are synchronous, so an order of calls that would hang without buffering hangs here too, and tests see it.
std::unique_ptr<Transfer> World::start(const std::vector<Parcel>& sends, const std::vector<Parcel>& receives) const {
    auto transfer = std::make_unique<MpiTransfer>();
    for (const Parcel& parcel : receives) transfer->post(parcel, MPI_Irecv);
    for (const Parcel& parcel : sends) transfer->post(parcel, MPI_Issend);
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

void World::barrier() const {
    if (size_ > 1) MPI_Barrier(MPI_COMM_WORLD);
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
