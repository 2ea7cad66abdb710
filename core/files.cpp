#include "core/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "core/error.h"

namespace titanite {
namespace {

std::string last_error() { return std::generic_category().message(errno); }

}  // namespace

File File::open(const fs::path& path) {
    // Without O_NONBLOCK, opening a pipe would wait for a writer instead of reaching the error below.
    const int descriptor = ::open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0) throw InputError("{}: cannot open it: {}", path.string(), last_error());
    File file(path, descriptor);
    struct stat status {};
    fstat(descriptor, &status);
    if (S_ISDIR(status.st_mode)) throw InputError("{}: this is a folder, and a file is needed", path.string());
    if (!S_ISREG(status.st_mode)) throw InputError("{}: this is a pipe or a device; save it as a file", path.string());
    return file;
}

File File::create(const fs::path& path, int64_t kept_bytes) {
    const int descriptor = ::open(path.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | (kept_bytes > 0 ? 0 : O_TRUNC), 0666);
    if (descriptor < 0) throw RunError("{}: cannot create it: {}", path.string(), last_error());
    File file(path, descriptor);
    if (kept_bytes > 0 && ftruncate(descriptor, kept_bytes) != 0)
        throw RunError("{}: cannot write it: {}", path.string(), last_error());
    return file;
}

File File::duplicate(fs::path name) const {
    const int descriptor = fcntl(descriptor_, F_DUPFD_CLOEXEC, 0);
    if (descriptor < 0) throw InputError("{}: cannot open it: {}", name.string(), last_error());
    return {std::move(name), descriptor};
}

File::File(File&& other) noexcept : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}

File& File::operator=(File&& other) noexcept {
    std::swap(path_, other.path_);
    std::swap(descriptor_, other.descriptor_);
    return *this;
}

File::~File() {
    if (descriptor_ >= 0) close(descriptor_);
}

int64_t File::size() const {
    struct stat status {};
    if (fstat(descriptor_, &status) != 0) throw InputError("{}: cannot read it: {}", path_.string(), last_error());
    return status.st_size;
}

int64_t File::changed_at() const {
    struct stat status {};
    if (fstat(descriptor_, &status) != 0) return -1;
    return status.st_ctim.tv_sec * 1'000'000'000 + status.st_ctim.tv_nsec;
}

void File::read(int64_t offset, void* data, int64_t bytes) const {
    for (int64_t done = 0; done < bytes;) {
        const ssize_t count = pread(descriptor_, static_cast<char*>(data) + done, bytes - done, offset + done);
        if (count < 0 && errno == EINTR) continue;
        if (count < 0) throw InputError("{}: cannot read it: {}", path_.string(), last_error());
        if (count == 0)
            throw InputError("{}: it ends before byte {}, so it is cut off", path_.string(), offset + bytes);
        done += count;
    }
}

void File::write(int64_t offset, const void* data, int64_t bytes) const {
    for (int64_t done = 0; done < bytes;) {
        const ssize_t count = pwrite(descriptor_, static_cast<const char*>(data) + done, bytes - done, offset + done);
        if (count < 0 && errno == EINTR) continue;
        if (count < 0) throw RunError("{}: cannot write it: {}", path_.string(), last_error());
        done += count;
    }
}

void File::append(std::string_view bytes) const {
    const int64_t end = size();
    try {
        write(end, bytes.data(), std::ssize(bytes));
    } catch (const RunError&) {
        [[maybe_unused]] const int failed = ftruncate(descriptor_, end);
        throw;
    }
}

void File::sync() const {
    if (fsync(descriptor_) != 0) throw RunError("{}: cannot write it: {}", path_.string(), last_error());
}

std::string read_file(const fs::path& path) {
    const File file = File::open(path);
    std::string content(file.size(), '\0');
    file.read(0, content.data(), std::ssize(content));
    return content;
}

void write_file(const fs::path& path, std::string_view content) {
    File::create(path).write(0, content.data(), std::ssize(content));
}

bool is_absent(const fs::path& path) {
    std::error_code error;
    return fs::symlink_status(path, error).type() == fs::file_type::not_found;
}

fs::path unused_name(const fs::path& path) {
    fs::path name = path;
    for (int number = 2; fs::exists(fs::symlink_status(name)); number++)
        name.replace_filename(fmt::format("{}-{}{}", path.stem().string(), number, path.extension().string()));
    return name;
}

}  // namespace titanite
