// All the processes of a job. This is the only code that calls MPI, and a lone process never starts it.
// Only the main thread makes collective calls. Any thread may post and collect notes, or end the job.
#pragma once

#include <cstring>
#include <functional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "parallel/comm/link.h"
#include "parallel/comm/open_calls.h"

namespace titanite {

// An error that every rank throws at the same point, so that they can still work together.
class SharedError : public std::runtime_error {
public:
    SharedError(int exit_status, const std::string& text) : std::runtime_error(text), status(exit_status) {}

    int status;
};

int exit_status_for(const std::exception& error);

bool is_later_rank_of_mpirun();  // known without starting MPI

class World {
public:
    World();
    World(const World&) = delete;
    ~World();

    int rank() const { return rank_; }
    int size() const { return size_; }

    // Some of the host's memory, going to a rank or coming from it.
    struct Parcel {
        int rank;
        std::span<std::byte> bytes;
    };
    std::unique_ptr<Transfer> start(const std::vector<Parcel>& sends, const std::vector<Parcel>& receives,
                                    CallName name = {"exchange"}) const;

    // For plans, metrics and other small things on the host. Every rank gets every rank's, in order of rank.
    std::vector<std::string> all_gather(std::string_view mine) const;

    template <class Plain>
    std::vector<Plain> all_gather_values(const Plain& mine) const {
        return all_gather_lists(std::span(&mine, 1));
    }

    // The lists may differ in length, and are joined.
    template <class Plain>
    std::vector<Plain> all_gather_lists(std::span<const Plain> mine) const {
        static_assert(std::is_trivially_copyable_v<Plain>);
        std::vector<Plain> values;
        for (const std::string& bytes : all_gather({reinterpret_cast<const char*>(mine.data()), mine.size_bytes()})) {
            for (size_t at = 0; at < bytes.size(); at += sizeof(Plain))
                std::memcpy(&values.emplace_back(), &bytes[at], sizeof(Plain));
        }
        return values;
    }

    void barrier() const;

    // Every rank calls `work`. If it fails on any, all throw the lowest such rank's error, as a SharedError.
    void together(const std::function<void()>& work) const;

    // If it is set, it hears of each call on the host's memory before that is made. A Group's are for Watchers.
    std::function<void(const char* function, int64_t bytes)> listener;

    // Short notes, which the sender does not wait for. Those from one rank on one topic come in order.
    enum class Topic { failure = 1, question, answer, shard_written };
    struct Note {
        int rank;
        std::string text;
    };
    void post(int rank, Topic topic, std::string text) const;
    std::optional<Note> collect(Topic topic, std::optional<int> from = {}) const;  // nothing, if none has come

    OpenCalls& open_calls() const { return open_calls_; }

    // Ends the whole job. If several ranks fail at about the same time, only the lowest prints its message.
    [[noreturn]] void fail(int status, std::string_view message) const;
    [[noreturn]] void abort(int status, std::string_view message) const;  // at once, for a rank that speaks for all

private:
    bool uses_mpi_ = false;
    int rank_ = 0;
    int size_ = 1;
    mutable OpenCalls open_calls_;
};

}  // namespace titanite
