#include "commands/train/stop.h"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <string_view>

#include "core/stopwatch.h"

namespace titanite {
namespace {

const Stopwatch process_clock;
std::atomic<bool> signalled = false;

void on_signal(int number) {
    constexpr std::string_view notice = "\nsaving and stopping after this step; Ctrl-C again to end at once\n";
    signalled = true;
    if (number != SIGINT) return;
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, notice.data(), notice.size());
}

void handle(int number, int flags) {
    struct sigaction action {};
    action.sa_handler = on_signal;
    action.sa_flags = SA_RESTART | flags;
    sigaction(number, &action, nullptr);
}

}  // namespace

void catch_stop_signal() {
    handle(SIGUSR1, 0);
    std::signal(SIGXFSZ, SIG_IGN);  // a limit on files' size is then an error like a full disk, and does not kill
}

void catch_ctrl_c() { handle(SIGINT, SA_RESETHAND); }

bool stop_was_signalled() { return signalled; }

double seconds_since_start() { return process_clock.seconds(); }

}  // namespace titanite
