// The emulator catches each fault in tests/simt/faults/, and passes the same code without the fault.
#include <future>
#include <sstream>

#include "kernels/cuda/runtime.h"
#include "tests/simt/simt.h"
#include "tests/support/program.h"

namespace titanite::test {
namespace {

void check_faults_of(const std::string& kind) {
    const Words faults{use_program("simt/sanitized/faults")};
    std::istringstream list(succeed({}, 1, faults).out);
    int count = 0;
    for (std::string name, symptom; std::getline(list, name, '\t') && std::getline(list, symptom);) {
        if (!name.starts_with(kind + ": ")) continue;
        INFO(name);
        succeed({name, "sound"}, 1, faults);
        const Outcome planted = attempt({name, "planted"}, 1, faults);
        CHECK(planted.status != 0);
        check_mentions(planted.errors, {symptom});
        count++;
    }
    CHECK(count > 0);
}

}  // namespace

TEST_CASE("planted faults: kernel") { check_faults_of("kernel"); }
TEST_CASE("planted faults: hopper") { check_faults_of("hopper"); }
TEST_CASE("planted faults: runtime") { check_faults_of("runtime"); }
TEST_CASE("planted faults: cublas") { check_faults_of("cublas"); }
TEST_CASE("planted faults: cudnn") { check_faults_of("cudnn"); }
TEST_CASE("planted faults: nccl") { check_faults_of("nccl"); }

// Otherwise a sound program would hang, with one rank in MPI and another in a collective that needs it.
TEST_CASE("emulator: a collective runs while the host waits for something else") {
    static const int chain = 0;
    std::promise<void> ran;
    const cuda::Stream stream = cuda::make_stream();
    simt::enqueue_in_chain(&chain, stream.get(), "collective", [&] { ran.set_value(); });
    CHECK(ran.get_future().wait_for(std::chrono::seconds(60)) == std::future_status::ready);
}

}  // namespace titanite::test
