// A run that goes on beside the test, which can watch it and send it signals.
#pragma once

#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <sstream>
#include <thread>

#include "core/stopwatch.h"
#include "tests/support/program.h"

namespace titanite::test {

// Unlike read_file, it takes what is in /proc, and what is absent or changing.
inline std::string peek(const fs::path& path) {
    std::ostringstream text;
    text << std::ifstream(path).rdbuf();
    return text.str();
}

class LiveRun {
public:
    explicit LiveRun(const Words& words, int ranks = 1, const Words& environment = {}) : ranks_(ranks) {
        const std::string command = "exec " + shell_command(words, ranks, environment) +
                                    " < /dev/null > /dev/null 2> " + (scratch_ / "errors").string();
        process_ = fork();
        if (process_ == 0) {
            std::signal(SIGHUP, SIG_DFL);  // the tests may run under nohup
            _exit(execl("/bin/sh", "sh", "-c", command.c_str(), nullptr));
        }
        EXPECT(process_ > 0);
    }
    LiveRun(const LiveRun&) = delete;
    ~LiveRun() {
        if (has_ended()) return;
        kill(process_, SIGTERM);  // which mpirun passes on
        kill(process_, SIGCONT);
        waitpid(process_, nullptr, 0);
    }

    void signal(int number) {
        if (!has_ended()) kill(process_, number);
    }

    // To a process, a limit on its files' size is a disk that is full.
    void limit_files(int number, rlim_t bytes) const {
        const rlimit limit{bytes, RLIM_INFINITY};
        REQUIRE(prlimit(rank(number), RLIMIT_FSIZE, &limit, nullptr) == 0);
    }

    // One of mpirun's children, or the lone process.
    pid_t rank(int number) const {
        if (ranks_ == 1) return process_;
        const std::string wanted = fmt::format("{0}OMPI_COMM_WORLD_RANK={1}{0}", '\0', number);
        for (const std::string& child : words_of(peek(fmt::format("/proc/{0}/task/{0}/children", process_)))) {
            if (peek("/proc/" + child + "/environ").find(wanted) != std::string::npos) return std::stoi(child);
        }
        throw RunError("the run has no rank {}: {}", number, errors());
    }

    // False if the run ends first.
    template <class Condition>
    bool await(const Condition& holds) {
        for (const Stopwatch clock; !holds(); std::this_thread::sleep_for(std::chrono::microseconds(200))) {
            if (has_ended()) return holds();
            if (clock.seconds() > 200) throw RunError("the run does not get there: {}", errors());
        }
        return true;
    }
    void await_path(const fs::path& path) {
        const bool appeared = await([&] { return fs::exists(path); });
        REQUIRE_MESSAGE(appeared, errors());
    }

    // The status is -1 if a signal ended it.
    Outcome finish() {
        await([&] { return has_ended(); });
        return {WIFEXITED(*status_) ? WEXITSTATUS(*status_) : -1, "", errors()};
    }

    std::string errors() const { return peek(scratch_ / "errors"); }
    bool await_words(const std::string& words) {
        return await([&] { return errors().find(words) != std::string::npos; });
    }

private:
    bool has_ended() {
        if (int status = 0; !status_ && waitpid(process_, &status, WNOHANG) == process_) status_ = status;
        return status_.has_value();
    }

    Scratch scratch_;
    int ranks_;
    pid_t process_;
    std::optional<int> status_;
};

// Stops one rank of an endless run once it has taken three steps, and waits for the watchdog. On a busy machine a short
// timeout can run out before that, so longer ones are tried then.
inline Outcome hang(const Words& words, const fs::path& out, int ranks, int stopped, const Words& environment = {}) {
    for (int timeout = 1;; timeout *= 4) {
        fs::remove_all(out);
        LiveRun run(words + Words{"--timeout", std::to_string(timeout)}, ranks, environment);
        if (run.await([&] { return std::ranges::count(peek(out / "metrics.jsonl"), '\n') >= 3; }))
            kill(run.rank(stopped), SIGSTOP);
        Outcome outcome = run.finish();
        if (timeout > 10 || outcome.errors.find("no answer") != std::string::npos) return outcome;
    }
}

}  // namespace titanite::test
