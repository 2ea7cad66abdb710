#include "data/files/unpacked.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>
#include <zlib.h>

#include <cstring>

#include "core/text.h"
#include "data/files/archive_reader.h"
#include "data/files/table.h"

namespace titanite {
namespace {

constexpr int64_t unpacking_buffer = 1 << 20;

// Text shrinks 20 times at best. A table keeps a text that many rows share only once.
constexpr int64_t harmless_size = int64_t{512} << 20;
constexpr int64_t most_growth = 200;
constexpr int64_t most_table_growth = 2000;

class CopyWriter {
public:
    CopyWriter(const File& packed, const File& copy, int64_t growth) : packed_(packed), copy_(copy), growth_(growth) {}

    // `read` is how much of the packed file it took to get this far.
    void write(std::string_view bytes, int64_t read) {
        if (written_ > harmless_size + growth_ * read) {
            throw InputError(
                "{}: its first {} unpack to over {}, as a decompression bomb's do. The limit is {} MiB, and {} times "
                "the packed size; if it is data, unpack or split it yourself",
                packed_.path().string(), format_bytes(read), format_bytes(written_), harmless_size >> 20, growth_);
        }
        try {
            copy_.write(written_, bytes.data(), std::ssize(bytes));
        } catch (const RunError& error) {
            throw InputError("{}: cannot unpack it: {}; set TMPDIR to a folder with room", packed_.path().string(),
                             error.what());
        }
        written_ += std::ssize(bytes);
    }

private:
    const File& packed_;
    const File& copy_;
    int64_t growth_;
    int64_t written_ = 0;
};

// libarchive would not compare gzip's checksum.
void unpack_gzip(const File& packed, CopyWriter& writer) {
    const std::unique_ptr<gzFile_s, int (*)(gzFile)> stream(gzdopen(dup(packed.descriptor()), "rb"), gzclose);
    EXPECT(stream != nullptr);
    gzbuffer(stream.get(), 1 << 16);
    std::string buffer(unpacking_buffer, '\0');
    for (int count = 0; (count = gzread(stream.get(), buffer.data(), buffer.size())) > 0;)
        writer.write({buffer.data(), static_cast<size_t>(count)}, gzoffset(stream.get()));
    int status = Z_OK;
    const std::string_view message = gzerror(stream.get(), &status);
    if (status != Z_OK) throw damaged_file(packed.path(), message.substr(message.find(' ') + 1));
}

void unpack_other(const File& packed, CopyWriter& writer) {
    const ArchiveReader reader(packed, ArchiveReader::Content::one_stream);
    reader.next_member();
    std::string buffer(unpacking_buffer, '\0');
    for (size_t count = 0; (count = reader.read(buffer)) > 0;)
        writer.write({buffer.data(), count}, reader.bytes_read());
}

// A copy is locked while it is written, and read-only once it is whole. `link` leads to it through /proc.
std::optional<File> wait_for_copy(const fs::path& link, const fs::path& name) {
    File copy = File::adopt(name, open(link.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
    std::error_code stale;
    const std::string target = fs::read_symlink(fmt::format("/proc/self/fd/{}", copy.descriptor()), stale).filename();
    struct stat status {};
    const auto is_mine = [&] { return fstat(copy.descriptor(), &status) == 0 && status.st_uid == geteuid(); };
    if (!target.starts_with(link.filename().string()) || !is_mine()) return std::nullopt;
    if (flock(copy.descriptor(), LOCK_SH) != 0 || !is_mine() || (status.st_mode & S_IWUSR) != 0) return std::nullopt;
    return copy;
}

// Each copy stays open for the whole run, and a data set may have thousands of files.
void allow_all_descriptors() {
    rlimit limit{};
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = limit.rlim_max;
    setrlimit(RLIMIT_NOFILE, &limit);
}

}  // namespace

UnpackedCopy::Link::~Link() { unlink(path.c_str()); }

UnpackedCopy::UnpackedCopy(const File& packed, FileKind kind) {
    allow_all_descriptors();
    struct stat source {};
    fstat(packed.descriptor(), &source);
    const char* chosen = std::getenv("TMPDIR");
    const fs::path folder = chosen != nullptr && *chosen != '\0' ? chosen : "/var/tmp";  // /tmp may be in memory
    const fs::path link = folder / fmt::format("titanite-{:x}-{:x}-{:x}-{:x}", geteuid(), source.st_dev, source.st_ino,
                                               packed.changed_at());
    std::string name = link.string() + "-XXXXXX";
    const File& copy = file_.emplace(File::adopt(folder, mkostemp(name.data(), O_CLOEXEC)));
    if (copy.descriptor() < 0) {
        throw InputError("{}: cannot unpack it in {}: {}; set TMPDIR to another folder", packed.path().string(),
                         folder.string(), std::strerror(errno));
    }
    unlink(name.c_str());
    flock(copy.descriptor(), LOCK_EX);
    const auto publish = [&] {
        return symlink(fmt::format("/proc/{}/fd/{}", getpid(), copy.descriptor()).c_str(), link.c_str()) == 0;
    };
    for (int attempt = 0; attempt < 3 && !publish(); attempt++) {
        if (std::optional<File> shared = wait_for_copy(link, packed.path())) {
            file_ = std::move(shared);
            return;
        }
        unlink(link.c_str());  // its process has ended, or has failed
    }
    link_ = std::make_unique<Link>();
    link_->path = link;

    CopyWriter writer(packed, copy, kind == FileKind::table ? most_table_growth : most_growth);
    if (kind == FileKind::table) {
        unpack_table(packed.path(), [&](std::string_view rows) { writer.write(rows, source.st_size); });
    } else {
        (kind == FileKind::gzip ? unpack_gzip : unpack_other)(packed, writer);
    }
    fchmod(copy.descriptor(), S_IRUSR);
    flock(copy.descriptor(), LOCK_UN);
}

}  // namespace titanite
