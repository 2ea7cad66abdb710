#include "parallel/comm/world.h"

#include <mpi.h>

#include <cstdio>
#include <cstdlib>
#include <thread>

#include "core/error.h"
#include "core/log.h"
#include "core/stopwatch.h"

namespace titanite {
namespace {

constexpr int tensor_tag = 0;                 // the others are the notes' topics
constexpr int64_t longest_message = 1 << 30;  // MPI counts in ints

// -1 if it is not set.
int environment_number(const char* name) {
    const char* text = std::getenv(name);
    return text == nullptr ? -1 : static_cast<int>(std::strtol(text, nullptr, 10));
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

// Threads take turns in MPI, which every build of it allows. So no call may block, and waiting is polling, as it is
// inside MPI anyway.
std::mutex mpi_mutex;
using Turn = std::lock_guard<std::mutex>;

constexpr int everyone = -1;

class MpiTransfer final : public Transfer {
public:
    MpiTransfer(const World& world, CallName name) : world_(world), name_(name) {}

    // `start` begins something with `peer`, given the place for its request.
    template <class Start>
    void add(int peer, const Start& start) {
        const Turn turn(mpi_mutex);
        peers_.push_back(peer);
        start(&requests_.emplace_back());
    }

    // `call` is MPI_Irecv or MPI_Issend.
    template <class Call>
    void post(const World::Parcel& parcel, const Call& call) {
        for (int64_t done = 0; done < std::ssize(parcel.bytes); done += longest_message) {
            const auto bytes = static_cast<int>(std::min(longest_message, std::ssize(parcel.bytes) - done));
            add(parcel.rank, [&](MPI_Request* request) {
                call(parcel.bytes.data() + done, bytes, MPI_BYTE, parcel.rank, tensor_tag, MPI_COMM_WORLD, request);
            });
        }
    }

    void wait() override {
        const OpenCalls::Entry open(world_.open_calls(), name_, [this] { return awaited(); });
        for (MPI_Request& request : requests_) {
            while (!is_done(request)) std::this_thread::yield();
        }
    }

private:
    static bool is_done(MPI_Request& request) {
        const Turn turn(mpi_mutex);
        int done = 0;
        MPI_Test(&request, &done, MPI_STATUS_IGNORE);
        return done != 0;
    }

    std::vector<int> awaited() {
        std::vector<int> ranks;
        for (size_t i = 0; i < requests_.size(); i++) {
            if (is_done(requests_[i])) continue;
            for (int rank = 0; rank < world_.size(); rank++) {
                if (peers_[i] == everyone ? rank != world_.rank() : rank == peers_[i]) ranks.push_back(rank);
            }
        }
        return ranks;
    }

    const World& world_;
    CallName name_;
    std::vector<MPI_Request> requests_;
    std::vector<int> peers_;
};

template <class Start>
void run_with_everyone(const World& world, const char* collective, const Start& start) {
    MpiTransfer transfer(world, {collective});
    transfer.add(everyone, start);
    transfer.wait();
}

// Notes that MPI may still be reading.
std::list<std::pair<MPI_Request, std::string>> outbox;

}  // namespace

int exit_status_for(const std::exception& error) {
    if (const auto* shared = dynamic_cast<const SharedError*>(&error)) return shared->status;
    return dynamic_cast<const InputError*>(&error) != nullptr ? 2 : 1;
}

bool is_later_rank_of_mpirun() { return environment_number("OMPI_COMM_WORLD_RANK") > 0; }

World::World() {
    const int tasks = launched_tasks();
    // Without a launcher that it can talk to, Open MPI would start alone, or end the process in its own words.
    const bool can_connect = environment_number("PMIX_RANK") >= 0 || environment_number("PMI_FD") >= 0 ||
                             environment_number("OMPI_COMM_WORLD_SIZE") > 0;
    uses_mpi_ = can_connect && tasks != 1;
    if (uses_mpi_) {
        int provided = 0;
        MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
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
    for (auto& note : outbox) MPI_Request_free(&note.first);
    MPI_Finalize();
}

// Sends are synchronous, so an order of calls that would hang without buffering hangs here too, and tests see it.
std::unique_ptr<Transfer> World::start(const std::vector<Parcel>& sends, const std::vector<Parcel>& receives,
                                       CallName name) const {
    if (listener && name.group == nullptr) {
        for (const Parcel& parcel : receives) listener("MPI_Irecv", std::ssize(parcel.bytes));
        for (const Parcel& parcel : sends) listener("MPI_Issend", std::ssize(parcel.bytes));
    }
    auto transfer = std::make_unique<MpiTransfer>(*this, name);
    for (const Parcel& parcel : receives) transfer->post(parcel, MPI_Irecv);
    for (const Parcel& parcel : sends) transfer->post(parcel, MPI_Issend);
    return transfer;
}

std::vector<std::string> World::all_gather(std::string_view mine) const {
    if (size_ == 1) return {std::string(mine)};
    const auto length = static_cast<int>(mine.size());
    std::vector<int> lengths(size_);
    if (listener) listener("MPI_Iallgather", sizeof length);
    run_with_everyone(*this, "all_gather on the host", [&](MPI_Request* request) {
        MPI_Iallgather(&length, 1, MPI_INT, lengths.data(), 1, MPI_INT, MPI_COMM_WORLD, request);
    });
    std::vector<int> starts(size_ + 1);
    for (int rank = 0; rank < size_; rank++) starts[rank + 1] = starts[rank] + lengths[rank];
    std::string joined(starts.back(), '\0');
    if (listener) listener("MPI_Iallgatherv", length);
    run_with_everyone(*this, "all_gather on the host", [&](MPI_Request* request) {
        MPI_Iallgatherv(mine.data(), length, MPI_BYTE, joined.data(), lengths.data(), starts.data(), MPI_BYTE,
                        MPI_COMM_WORLD, request);
    });
    std::vector<std::string> parts(size_);
    for (int rank = 0; rank < size_; rank++) parts[rank] = joined.substr(starts[rank], lengths[rank]);
    return parts;
}

void World::barrier() const {
    if (size_ == 1) return;
    if (listener) listener("MPI_Ibarrier", 0);
    run_with_everyone(*this, "barrier", [](MPI_Request* request) { MPI_Ibarrier(MPI_COMM_WORLD, request); });
}

void World::together(const std::function<void()>& work) const {
    std::string mine;  // the status as a byte, and the message
    try {
        work();
    } catch (const std::exception& error) {
        mine = fmt::format("{:c}{}{}", exit_status_for(error), rank_ == 0 ? "" : fmt::format("rank {}: ", rank_),
                           error.what());
    }
    for (const std::string& failure : all_gather(mine)) {
        if (!failure.empty()) throw SharedError(static_cast<uint8_t>(failure[0]), failure.substr(1));
    }
}

void World::post(int rank, Topic topic, std::string text) const {
    const Turn turn(mpi_mutex);
    auto& [request, kept] = outbox.emplace_back(MPI_REQUEST_NULL, std::move(text));
    MPI_Isend(kept.data(), static_cast<int>(kept.size()), MPI_BYTE, rank, static_cast<int>(topic), MPI_COMM_WORLD,
              &request);
    outbox.remove_if([](auto& note) {
        int sent = 0;
        MPI_Test(&note.first, &sent, MPI_STATUS_IGNORE);
        return sent != 0;
    });
}

std::optional<World::Note> World::collect(Topic topic, std::optional<int> from) const {
    const Turn turn(mpi_mutex);
    int found = 0;
    int bytes = 0;
    MPI_Status status;
    MPI_Iprobe(from.value_or(MPI_ANY_SOURCE), static_cast<int>(topic), MPI_COMM_WORLD, &found, &status);
    if (found == 0) return std::nullopt;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    Note note{status.MPI_SOURCE, std::string(bytes, '\0')};
    MPI_Recv(note.text.data(), bytes, MPI_BYTE, note.rank, status.MPI_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    return note;
}

// A rank cannot know whether the others failed too, or are waiting for it in a collective. So it tells the ranks
// above it, listens briefly for those below, and speaks if it hears none.
void World::fail(int status, std::string_view message) const {
    for (int peer = rank_ + 1; peer < size_; peer++) post(peer, Topic::failure, "");
    if (rank_ == 0) abort(status, message);
    for (const Stopwatch clock; clock.seconds() < 2; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
        if (collect(Topic::failure)) std::this_thread::sleep_for(std::chrono::seconds(10));  // that rank ends the job
    }
    abort(status, fmt::format("rank {}: {}", rank_, message));
}

void World::abort(int status, std::string_view message) const {
    const Turn turn(mpi_mutex);
    std::fflush(stdout);
    log::error(message);
    if (size_ > 1) MPI_Abort(MPI_COMM_WORLD, status);
    std::_Exit(status);
}

}  // namespace titanite
