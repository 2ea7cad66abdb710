// Notes, warnings and progress, on standard error. In a job of many ranks only one speaks.
#pragma once

#include <string_view>

#include "core/stopwatch.h"

namespace titanite::log {

void silence();

void note(std::string_view text);
void warning(std::string_view text);
void error(std::string_view text);  // is never silenced

// On a terminal, each of these replaces the one before. Elsewhere it is a line like any other.
void progress(std::string_view text);
void end_progress();  // so that other output starts on a fresh line
bool on_terminal();

// Says when the next line of progress is due: each second on a terminal, and seldom in a log.
class Pace {
public:
    bool is_due();

private:
    Stopwatch since_last_;
};

}  // namespace titanite::log
