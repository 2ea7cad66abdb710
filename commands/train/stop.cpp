#include "commands/train/stop.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <string_view>

#include "core/stopwatch.h"

namespace titanite {
namespace {

const Stopwatch process_clock;
std::atomic<int> signalled = 0;

void on_signal(int number) {
    constexpr std::string_view notice = "\nsaving and stopping after this step; Ctrl-C again to end at once\n";
    if (number != SIGPIPE) signalled = number;  // the reader of the log has gone, which need not stop the run
    if (number != SIGINT) return;
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, notice.data(), notice.size());
}

void handle(int number, int flags) {
    struct sigaction action {};
    sigaction(number, nullptr, &action);
    if (number == SIGHUP && action.sa_handler == SIG_IGN) return;  // by nohup
    action.sa_handler = on_signal;
    action.sa_flags = SA_RESTART | flags;
    sigaction(number, &action, nullptr);
}

}  // namespace

void catch_stop_signal() {
    handle(SIGUSR1, 0);
    std::signal(SIGXFSZ, SIG_IGN);  // a limit on files' size is then an error like a full disk, and does not kill
}

void catch_ending_signals() {
    handle(SIGINT, SA_RESETHAND);
    for (const int number : {SIGTERM, SIGHUP, SIGUSR2, SIGXCPU, SIGPIPE}) handle(number, 0);
}

int stop_signal() { return signalled; }

int exit_status_after(int signal) { return signal == 0 || signal == SIGUSR1 || signal == SIGINT ? 0 : 128 + signal; }

double seconds_since_start() { return process_clock.seconds(); }

bool is_asked_to_stop(std::optional<double> time_limit) {
    return stop_signal() != 0 || (time_limit && seconds_since_start() >= *time_limit);
}

}  // namespace titanite
