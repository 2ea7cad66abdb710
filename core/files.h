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

    File(File&& other) noexcept;
    File& operator=(File&& other) noexcept;
    ~File();

    const fs::path& path() const { return path_; }
    int64_t size() const;
    void read(int64_t offset, void* data, int64_t bytes) const;  // all of them, or an error
    void write(int64_t offset, const void* data, int64_t bytes) const;
    void append(std::string_view bytes) const { write(size(), bytes.data(), std::ssize(bytes)); }  // one thread only
    void sync() const;

private:
    File(fs::path path, int descriptor) : path_(std::move(path)), descriptor_(descriptor) {}

    fs::path path_;
    int descriptor_;
};

std::string read_file(const fs::path& path);
void write_file(const fs::path& path, std::string_view content);

}  // namespace titanite
