// Linked into the emulated program, so that nobody takes it for the real one.
#include <cstdio>
#include <cstdlib>

namespace {

__attribute__((constructor)) void introduce() {
    const char* rank = std::getenv("PMIX_RANK");
    if (rank != nullptr && std::strtol(rank, nullptr, 10) != 0) return;
    std::fputs("This is a test instrument: its GPUs are emulated on the CPU, and their times mean nothing.\n", stderr);
}

}  // namespace
