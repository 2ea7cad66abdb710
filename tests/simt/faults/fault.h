// A fault that the emulator must catch.
//
// Its body runs twice, each time in a process of its own. As it should be written, it must end quietly. With the fault
// planted, the process must fail and print `symptom`. tests/cuda/faults_test.cpp does that for all of them.
#pragma once

#include <functional>
#include <map>
#include <string>

namespace titanite::simt {

struct Fault {
    std::string symptom;
    std::function<void(bool planted)> body;
};

std::map<std::string, Fault>& all_faults();

// For a variable at file scope. A name is "KIND: what is wrong".
bool add_fault(const std::string& name, std::string symptom, std::function<void(bool planted)> body);

}  // namespace titanite::simt
