#include "data/media/child_process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <sstream>
#include <system_error>
#include <utility>

namespace titanite {
namespace {

FILE* stream_of(int descriptor, const char* mode) {
    FILE* stream = descriptor < 0 ? nullptr : fdopen(descriptor, mode);
    if (stream == nullptr) throw std::system_error(errno, std::generic_category());
    return stream;
}

// One of this process's signals may interrupt a read. Returns whether that is why it stopped.
bool interrupted(FILE* stream) {
    if (ferror(stream) == 0 || errno != EINTR) return false;
    clearerr(stream);
    return true;
}

bool exits_with_success(pid_t id) {
    int status = -1;
    while (waitpid(id, &status, 0) < 0 && errno == EINTR) {
    }
    return status == 0;
}

}  // namespace

// posix_spawn copies no memory, so it is safe beside threads, MPI and CUDA, as fork is not.
ChildProcess::ChildProcess(std::vector<std::string> words, std::string_view input) {
    const Stream given(stream_of(memfd_create("input", MFD_CLOEXEC), "w"), fclose);
    const bool written = input.empty() || fwrite(input.data(), input.size(), 1, given.get()) == 1;
    if (!written || fseek(given.get(), 0, SEEK_SET) != 0) throw std::system_error(errno, std::generic_category());

    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) throw std::system_error(errno, std::generic_category());
    output_.reset(stream_of(ends[0], "r"));
    const Stream childs_end(stream_of(ends[1], "w"), fclose);
    errors_.reset(stream_of(memfd_create("errors", MFD_CLOEXEC), "r"));  // a second pipe could fill up and block it

    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, fileno(given.get()), STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, fileno(errors_.get()), STDERR_FILENO);
    // In a group of its own it does not get the terminal's Ctrl-C, which would make a good file look damaged.
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    // Nor may the signals to save and stop end it, which Slurm sends to every process of a job.
    sigset_t blocked;
    sigemptyset(&blocked);
    for (const int number : {SIGUSR1, SIGUSR2, SIGTERM, SIGHUP, SIGINT}) sigaddset(&blocked, number);
    posix_spawnattr_setsigmask(&attributes, &blocked);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK);

    std::vector<char*> arguments(words.size() + 1);
    for (size_t i = 0; i < words.size(); i++) arguments[i] = words[i].data();
    const int error = posix_spawnp(&id_, arguments[0], &actions, &attributes, arguments.data(), environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    if (error != 0) throw std::system_error(error, std::generic_category());
}

ChildProcess::~ChildProcess() {
    if (id_ == 0) return;
    kill(id_, SIGKILL);
    exits_with_success(id_);
}

size_t ChildProcess::read_some(std::span<char> bytes) {
    size_t done = 0;
    do {
        done += fread(bytes.data() + done, 1, bytes.size() - done, output_.get());
    } while (done < bytes.size() && interrupted(output_.get()));
    return done;
}

bool ChildProcess::read(std::span<uint8_t> bytes) {
    return read_some({reinterpret_cast<char*>(bytes.data()), bytes.size()}) == bytes.size();
}

ChildProcess::int_type ChildProcess::underflow() {
    const size_t size = read_some(buffer_);
    setg(buffer_.data(), buffer_.data(), buffer_.data() + size);
    return size > 0 ? traits_type::to_int_type(buffer_[0]) : traits_type::eof();
}

ChildProcess::Ending ChildProcess::finish() {
    output_.reset();
    Ending ending{exits_with_success(std::exchange(id_, 0))};
    std::string text(1 << 20, '\0');
    text.resize(std::max<ssize_t>(0, pread(fileno(errors_.get()), text.data(), text.size(), 0)));
    std::istringstream lines(text);
    for (std::string line; std::getline(lines, line);) ending.complaints.push_back(line);
    return ending;
}

}  // namespace titanite
