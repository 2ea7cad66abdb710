// Runs another program and reads what it prints. No shell is involved, so its arguments can hold any text.
#pragma once

#include <sys/types.h>

#include <array>
#include <cstdio>
#include <memory>
#include <span>
#include <streambuf>
#include <string>
#include <vector>

namespace titanite {

class ChildProcess : public std::streambuf {
public:
    // Looks for words[0] in PATH. Throws a std::system_error if it cannot be started.
    // Its standard input is a file in memory that holds `input`.
    explicit ChildProcess(std::vector<std::string> words, std::string_view input = {});
    ChildProcess(const ChildProcess&) = delete;
    ~ChildProcess() override;  // ends it, if it still runs

    // Its output is read by these, or else through a std::istream. The first returns false at its end.
    bool read(std::span<uint8_t> bytes);
    size_t read_some(std::span<char> bytes);  // fills them, unless the output ends first

    struct Ending {
        bool succeeded = false;
        std::vector<std::string> complaints;  // the lines of its standard error, up to a megabyte
    };
    Ending finish();

private:
    int_type underflow() override;

    using Stream = std::unique_ptr<FILE, int (*)(FILE*)>;

    Stream output_{nullptr, fclose};
    Stream errors_{nullptr, fclose};
    pid_t id_ = 0;
    std::array<char, 4096> buffer_{};
};

}  // namespace titanite
