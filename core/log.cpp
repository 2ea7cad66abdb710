#include "core/log.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cstdio>
#include <string>
#include <utility>

#include "core/text.h"

namespace titanite::log {
namespace {

bool silent = false;
bool line_open = false;  // a progress line is waiting to be replaced

void print(const std::string& text) { std::fwrite(text.data(), 1, text.size(), stderr); }

void print_line(std::string_view prefix, std::string_view text) {
    end_progress();
    print(std::string(prefix) + printable(text) + "\n");
}

}  // namespace

void silence() { silent = true; }

void note(std::string_view text) {
    if (!silent) print_line("", text);
}

void warning(std::string_view text) {
    if (!silent) print_line("warning: ", text);
}

void error(std::string_view text) { print_line("error: ", text); }

void progress(std::string_view text) {
    if (silent || !on_terminal()) return note(text);
    winsize window{};  // a line that wraps could not be replaced
    if (ioctl(STDERR_FILENO, TIOCGWINSZ, &window) == 0 && window.ws_col > 1) text = text.substr(0, window.ws_col - 1);
    print("\r" + std::string(text) + "\033[K");
    line_open = true;
}

void end_progress() {
    if (std::exchange(line_open, false)) print("\n");
}

bool on_terminal() { return isatty(STDERR_FILENO) != 0; }

bool Pace::is_due() {
    if (since_last_.seconds() < (on_terminal() ? 1 : 30)) return false;
    since_last_ = {};
    return true;
}

}  // namespace titanite::log
