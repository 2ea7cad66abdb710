// Reading and writing files, with errors that name the file.
// What cannot be read is an InputError; what cannot be written is a RunError.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace titanite {

namespace fs = std::filesystem;

// An open file. Every access names its offset, so threads can share one.
class File {
public:
    static File open(const fs::path& path);
    static File create(const fs::path& path, int64_t kept_bytes = 0);  // of what is there
    static File adopt(fs::path name, int descriptor) { return {std::move(name), descriptor}; }
    File duplicate(fs::path name) const;

    File(File&& other) noexcept;
    File& operator=(File&& other) noexcept;
    ~File();

    const fs::path& path() const { return path_; }
    int descriptor() const { return descriptor_; }
    int64_t size() const;
    int64_t changed_at() const;  // in nanoseconds. Any write moves it, and no program can set it back
    void read(int64_t offset, void* data, int64_t bytes) const;  // all of them, or an error
    void write(int64_t offset, const void* data, int64_t bytes) const;
    void append(std::string_view bytes) const;  // all of them or none; one thread only
    void sync() const;

private:
    File(fs::path path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {}

    fs::path path_;
    int descriptor_;
};

std::string read_file(const fs::path& path);
void write_file(const fs::path& path, std::string_view content);

// Only if nothing has that name. What cannot be looked at, and a link that leads nowhere, may be there again later.
bool is_absent(const fs::path& path);

// `path` if it is absent, and else the first that is of NAME-2.EXTENSION, NAME-3.EXTENSION and so on.
fs::path unused_name(const fs::path& path);

}  // namespace titanite
