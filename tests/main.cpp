// The test program's entry point. Its last line is "N passed, N failed".
#define DOCTEST_CONFIG_IMPLEMENT
#include <doctest/doctest.h>

#include <iostream>

namespace {

struct Tally : doctest::ConsoleReporter {
    using ConsoleReporter::ConsoleReporter;

    void test_run_end(const doctest::TestRunStats& stats) override {
        ConsoleReporter::test_run_end(stats);
        std::cout << stats.numTestCasesPassingFilters - stats.numTestCasesFailed << " passed, "
                  << stats.numTestCasesFailed << " failed\n"
                  << std::flush;
    }
};
REGISTER_REPORTER("tally", 0, Tally);

}  // namespace

int main(int argc, char** argv) {
    doctest::Context context;
    context.setOption("reporters", "tally");
    context.applyCommandLine(argc, argv);
    return context.run();
}
