// Reading through libarchive, with errors that name the file.
#pragma once

#include <archive.h>
#include <archive_entry.h>

#include <memory>
#include <span>

#include "core/error.h"
#include "core/files.h"

namespace titanite {

inline InputError damaged_file(const fs::path& path, std::string_view cause) {
    return InputError("{}: the file is cut off or damaged ({:.300}); copy or download it again", path.string(), cause);
}

class ArchiveReader {
public:
    enum class Content { one_stream, tar };  // only the first may be compressed

    ArchiveReader(const File& file, Content content) : path_(file.path()) {
        expect(content);
        check(archive_read_open_fd(archive_.get(), file.descriptor(), 1 << 16));
    }
    ArchiveReader(std::string_view members, fs::path path) : path_(std::move(path)) {
        expect(Content::tar);
        check(archive_read_open_memory(archive_.get(), members.data(), members.size()));
    }

    archive_entry* next_member() const {  // null at the end
        archive_entry* member = nullptr;
        return check(archive_read_next_header(archive_.get(), &member)) == ARCHIVE_EOF ? nullptr : member;
    }
    size_t read(std::span<char> bytes) const {  // of that member; 0 at its end
        const int64_t count = archive_read_data(archive_.get(), bytes.data(), bytes.size());
        return check(count < 0 ? ARCHIVE_FATAL : count);
    }

    int64_t header_offset() const { return archive_read_header_position(archive_.get()); }
    int64_t bytes_read() const { return archive_filter_bytes(archive_.get(), -1); }

private:
    void expect(Content content) const {
        if (content == Content::tar) {
            archive_read_support_format_tar(archive_.get());
            return;
        }
        for (const auto support : {archive_read_support_filter_zstd, archive_read_support_filter_xz,
                                   archive_read_support_filter_bzip2, archive_read_support_format_raw})
            support(archive_.get());
    }

    int64_t check(int64_t status) const {
        if (status >= 0 || status == ARCHIVE_WARN) return status;  // a warning is about a name's character set
        const char* cause = archive_error_string(archive_.get());
        throw damaged_file(path_, cause != nullptr ? cause : "it ends early");
    }

    fs::path path_;
    std::unique_ptr<archive, int (*)(archive*)> archive_{archive_read_new(), archive_read_free};
};

}  // namespace titanite
