// OUT/report.html: a run on one page. It has no script, and refers to no other file.
#pragma once

#include "commands/flags/settings.h"
#include "commands/train/report/history.h"

namespace titanite {

struct Report {
    int64_t steps = 0;  // that the run is to take
    bool is_finished = false;
    History history;
    std::vector<std::pair<std::string, std::string>> settings;
    std::string samples;  // from report_samples.h; empty if there are none

    void note_settings(Settings chosen);
    void recover_samples(const fs::path& out);  // from the page that is there, until a resumed run evaluates
    void write(const fs::path& out) const;
};

// Under another name if the user has a file of that one.
fs::path report_path(const fs::path& out);

}  // namespace titanite
