#include "data/dataset.h"

#include <algorithm>

#include "core/error.h"

namespace titanite {
namespace {

using namespace std::string_view_literals;

constexpr int64_t longest_line = int64_t{256} << 20;
constexpr int64_t chunk_bytes = 1 << 20;
constexpr std::string_view byte_order_mark = "\xef\xbb\xbf";
constexpr std::string_view spaces = " \t\r\n";

std::string read_part(const File& file, int64_t offset, int64_t bytes) {
    std::string content(bytes, '\0');
    file.read(offset, content.data(), bytes);
    return content;
}

// What a file that starts like this is, and how to mend it. Empty if it may be JSON lines.
std::string_view other_kind_of_file(std::string_view start) {
    if (start.starts_with("PAR1")) {
        return "Parquet; convert it with pandas.read_parquet(IN).to_json(OUT, orient='records', lines=True)";
    }
    if (start.starts_with("\x1f\x8b")) return "compressed with gzip; unpack it";
    if (start.starts_with("\x28\xb5\x2f\xfd")) return "compressed with zstd; unpack it";
    if (start.starts_with("PK\3\4")) return "a zip archive; unpack it";
    for (const std::string_view utf16 : {"\xff\xfe"sv, "\xfe\xff"sv, "{\0"sv, "\0{"sv, "[\0"sv, "\0["sv}) {
        if (start.starts_with(utf16)) return "UTF-16; convert it with `iconv -f UTF-16 -t UTF-8`";
    }
    start.remove_prefix(std::min(start.find_first_not_of(spaces), start.size()));
    if (start.starts_with('[')) return "one JSON array; convert it with `jq -c '.[]'`";
    if (start.starts_with("{\n") || start.starts_with("{\r")) return "indented JSON; convert it with `jq -c .`";
    return {};
}

}  // namespace

Dataset::Dataset(const std::vector<fs::path>& files, const fs::path& media_root) {
    for (const fs::path& path : files) {
        const File file = File::open(path);
        const int64_t before = size();
        index_lines(file);
        if (size() == before) throw InputError("{}: the file is empty; it needs one JSON record a line", path.string());
        sources_.push_back({path, media_root.empty() ? path.parent_path() : media_root, file.size(), size()});
    }
}

void Dataset::index_lines(const File& file) {
    const int64_t file_bytes = file.size();
    const std::string start = read_part(file, 0, std::min<int64_t>(file_bytes, 256));
    Line line{.offset = start.starts_with(byte_order_mark) ? std::ssize(byte_order_mark) : 0, .number = 1};
    if (const auto kind = other_kind_of_file(std::string_view(start).substr(line.offset)); !kind.empty()) {
        throw InputError("{}:1: titanite reads UTF-8 with one JSON record a line, and this is {}", file.path().string(),
                         kind);
    }

    bool blank = true;
    for (int64_t offset = line.offset; offset < file_bytes; offset += chunk_bytes) {
        const std::string chunk = read_part(file, offset, std::min(chunk_bytes, file_bytes - offset));
        for (std::string_view rest = chunk; !rest.empty();) {
            const std::string_view text = rest.substr(0, rest.find('\n'));
            line.bytes += std::ssize(text);
            blank = blank && text.find_first_not_of(spaces) == text.npos;
            if (text.size() == rest.size()) break;  // the line goes on in the next chunk
            if (!blank) lines_.push_back(line);
            line = {.offset = line.offset + line.bytes + 1, .number = line.number + 1};
            blank = true;
            rest.remove_prefix(text.size() + 1);
        }
    }
    if (!blank) lines_.push_back(line);
}

int64_t Dataset::bytes_indexed() const {
    int64_t bytes = 0;
    for (const Source& source : sources_) bytes += source.bytes;
    return bytes;
}

const Dataset::Source& Dataset::source_of(int64_t index) const {
    EXPECT(index >= 0 && index < size());
    return *std::partition_point(sources_.begin(), sources_.end(),
                                 [&](const Source& source) { return source.end <= index; });
}

Place Dataset::place(int64_t index) const {
    if (!is_open()) return {"the data's record", index + 1};
    return {source_of(index).path, lines_[index].number};
}

Record Dataset::read(int64_t index) const {
    const Source& source = source_of(index);
    const Line& line = lines_[index];
    if (line.bytes > longest_line) {
        throw InputError("the line has {} bytes, and the limit is {} MiB; split it", line.bytes, longest_line >> 20);
    }
    const File file = File::open(source.path);  // a data set may have more files than a process can keep open
    if (file.size() < source.bytes) throw RunError("{}: the file was shortened during the run", source.path.string());
    Record record = parse_record(read_part(file, line.offset, line.bytes), source.media_folder);
    record.bytes_read = line.bytes;
    return record;
}

}  // namespace titanite
