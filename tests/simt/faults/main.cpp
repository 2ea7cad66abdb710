// `faults` lists each fault's name and symptom, and `faults NAME sound|planted` runs one.
#include <fmt/core.h>

#include "tests/simt/faults/fault.h"

namespace titanite::simt {

std::map<std::string, Fault>& all_faults() {
    static std::map<std::string, Fault> faults;
    return faults;
}

bool add_fault(const std::string& name, std::string symptom, std::function<void(bool planted)> body) {
    return all_faults().emplace(name, Fault{std::move(symptom), std::move(body)}).second;
}

}  // namespace titanite::simt

int main(int argc, char** argv) try {  // NOLINT(bugprone-exception-escape): printing the error is all that is left
    const auto& faults = titanite::simt::all_faults();
    if (argc == 3) {
        faults.at(argv[1]).body(std::string(argv[2]) == "planted");
    } else {
        for (const auto& entry : faults) fmt::print("{}\t{}\n", entry.first, entry.second.symptom);
    }
    return 0;
} catch (const std::exception& error) {
    fmt::print(stderr, "{}\n", error.what());
    return 1;
}
