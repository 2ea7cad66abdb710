#include "core/publish.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <thread>

#include "core/error.h"
#include "core/stopwatch.h"

namespace titanite {

fs::path partial_name(const fs::path& path) {
    return path.parent_path() / ("." + path.filename().string() + ".partial");
}

void sync_path(const fs::path& path) {
    const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC);
    const int error = descriptor < 0 || fsync(descriptor) != 0 ? errno : 0;
    if (descriptor >= 0) close(descriptor);
    if (error != 0 && error != EINVAL)  // which means that this file system has no such thing for folders
        throw RunError("{}: cannot write it: {}", path.string(), std::generic_category().message(error));
}

void publish(const fs::path& path) {
    const fs::path partial = partial_name(path);
    if (fs::is_directory(partial)) {
        for (const fs::directory_entry& entry : fs::recursive_directory_iterator(partial)) sync_path(entry);
    }
    sync_path(partial);
    // A rename replaces a file, but not a folder. Those are swapped, which NFS can do only in several moves.
    if (!fs::is_directory(path)) {
        fs::rename(partial, path);
    } else if (renameat2(AT_FDCWD, partial.c_str(), AT_FDCWD, path.c_str(), RENAME_EXCHANGE) != 0) {
        const fs::path old = partial.string() + "-old";
        fs::remove_all(old);
        fs::rename(path, old);
        fs::rename(partial, path);
        fs::rename(old, partial);
    }
    sync_path(fs::absolute(path).parent_path());
    std::error_code still_open;  // NFS keeps a file that someone is reading
    fs::remove_all(partial, still_open);
}

void write_whole(const fs::path& path, const std::function<void(const fs::path&)>& write) {
    const fs::path partial = partial_name(path);
    fs::remove_all(partial);
    try {
        write(partial);
        publish(path);
    } catch (...) {
        std::error_code ignored;
        fs::remove_all(partial, ignored);
        throw;
    }
}

void remove_whole(const fs::path& path) {
    fs::remove_all(partial_name(path));
    fs::rename(path, partial_name(path));
    std::error_code still_open;
    fs::remove_all(partial_name(path), still_open);
}

bool appears(const fs::path& path, double seconds) {
    for (const Stopwatch clock; is_absent(path); std::this_thread::sleep_for(std::chrono::milliseconds(20))) {
        if (clock.seconds() > seconds) return false;
        // Opening a folder makes the client ask the server whether it has changed.
        for (fs::path folder = fs::absolute(path); folder.has_relative_path();) {
            folder = folder.parent_path();
            std::error_code absent;
            const fs::directory_iterator opened(folder, absent);
        }
    }
    return true;
}

}  // namespace titanite
