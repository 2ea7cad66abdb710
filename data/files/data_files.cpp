#include "data/files/data_files.h"

#include <algorithm>

#include "core/checksum.h"
#include "core/json.h"
#include "data/setup_error.h"
#include "data/tokenizer/unicode.h"

namespace titanite {
namespace {

// The offset of the first line that is not UTF-8, or 0.
int64_t start_of_bad_line(std::string_view text) {
    size_t start = 0;
    try {
        for (size_t end = 0; start < text.size(); start = end + 1) {
            end = std::min(text.find('\n', start), text.size());
            check_utf8(text.substr(start, end - start));
        }
        return 0;
    } catch (const InputError&) {
        return static_cast<int64_t>(start);
    }
}

// A bad piece starts at its first bad line, so that its place is that line.
RecordIndex index_utf8_pieces(const TextFile& file) {
    RecordIndex index;
    for (RecordIndex::Span piece : index_pieces(file).spans) {
        const std::string text = file.read(piece.offset, piece.length);
        if (const int64_t good = start_of_bad_line(text); good > 0) {
            index.spans.push_back({piece.offset, good, piece.line});
            piece = {piece.offset + good, piece.length - good,
                     piece.line + std::count(text.begin(), text.begin() + good, '\n')};
        }
        index.spans.push_back(piece);
    }
    return index;
}

RecordIndex index_of(const TextFile& file, Encoding encoding, FileKind kind, bool text_in_pieces) {
    if (kind == FileKind::json_lines) return index_lines(file);
    if (kind == FileKind::json_values) return index_values(file);
    if (!text_in_pieces) return {{{0, file.size()}}};
    return encoding.unit_bytes == 1 ? index_utf8_pieces(file) : index_pieces(file);
}

// The spans ascend, so this reads the file once, in large parts.
std::vector<uint32_t> checksums_of(const TextFile& file, Encoding encoding, const RecordIndex& index) {
    constexpr int64_t part_units = 1 << 20;
    const int64_t size = file.size();
    std::vector<uint32_t> checksums;
    checksums.reserve(index.spans.size());
    Extent held;
    std::string bytes;
    for (const RecordIndex::Span& span : index.spans) {
        uint32_t& checksum = checksums.emplace_back();
        for (int64_t at = span.offset, end = at + span.length; at < end; at = held.end()) {
            if (at >= held.end()) {
                held = {at, std::clamp<int64_t>(size - at, 1, part_units)};
                bytes = file.read_bytes(held.first, held.count);
            }
            const int64_t unit = encoding.unit_bytes;
            checksum = crc32c(std::string_view(bytes).substr((at - held.first) * unit, (end - at) * unit), checksum);
        }
    }
    return checksums;
}

// Where the JSON is broken, the record's end is a guess, so the error says how much counts as this record.
Record parse_span(std::string_view content, const fs::path& media_folder, int64_t first_line) {
    try {
        return parse_record(content, media_folder, first_line);
    } catch (const InputError& error) {
        content = content.substr(0, content.find_last_not_of(" \t\r\n") + 1);
        const int64_t last_line = first_line + std::count(content.begin(), content.end(), '\n');
        if (last_line == first_line || !std::string_view(error.what()).starts_with("not valid JSON")) throw;
        throw InputError("{} (lines {} to {} count as this record)", error.what(), first_line, last_line);
    }
}

// CRLF becomes LF, as when Python reads a text.
std::string plain_text(std::string_view rest, int64_t line_number) {
    std::string text;
    for (; !rest.empty(); line_number++) {
        const std::string_view line = rest.substr(0, std::min(rest.find('\n'), rest.size() - 1) + 1);
        rest.remove_prefix(line.size());
        try {
            check_utf8(line);
        } catch (const InputError& error) {
            throw InputError("line {}: {}", line_number, error.what());
        }
        text += line;
        if (line.ends_with("\r\n")) text.erase(text.size() - 2, 1);
    }
    return text;
}

}  // namespace

std::string Place::text() const {
    if (line == 0) return fmt::format("{}: from token {}", file.string(), token);
    return fmt::format("{}:{}{}", file.string(), line, record > 0 ? fmt::format(": record {}", record) : "");
}

Json Place::json() const {
    Json object{{"file", file.string()}, {"line", line}};
    if (record > 0) object["record"] = record;
    if (line == 0) object["token"] = token;
    return object;
}

DataFiles::DataFiles(const std::vector<fs::path>& files_and_folders, const fs::path& media_root, bool text_in_pieces) {
    for (const fs::path& path : list_data_files(files_and_folders)) {
        Source source{path, media_root.empty() ? path.parent_path() : media_root, kind_of_file(path)};
        File file = File::open(path);
        source.bytes = file.size();
        source.first = source.end = sources_.empty() ? 0 : size();
        if (source.kind == FileKind::token_shard) {
            source.end += source.shard.emplace(file).size() > 0 ? 1 : 0;
        } else {
            source.encoding = Encoding::of(file);
            const TextFile text(std::move(file), source.encoding);
            source.index = index_of(text, source.encoding, source.kind, text_in_pieces);
            source.checksums = checksums_of(text, source.encoding, source.index);
            source.end += std::ssize(source.index.spans);
        }
        if (source.end == source.first) throw InputError("{}:1: the file is empty; leave it out", path.string());
        sources_.push_back(std::move(source));
    }
    EXPECT(!sources_.empty());
}

int64_t DataFiles::bytes_indexed() const {
    int64_t bytes = 0;
    for (const Source& source : sources_) bytes += source.shard ? TokenShard::header_bytes : source.bytes;
    return bytes;
}

std::vector<fs::path> DataFiles::paths() const {
    std::vector<fs::path> paths;
    paths.reserve(sources_.size());
    for (const Source& source : sources_) paths.push_back(source.path);
    return paths;
}

const DataFiles::Source& DataFiles::source_of(int64_t entry) const {
    EXPECT(entry >= 0 && entry < size());
    return *std::partition_point(sources_.begin(), sources_.end(),
                                 [&](const Source& source) { return source.end <= entry; });
}

// A data set may have more files than a process can keep open. A file that is gone or cut short does not make its
// records bad, so they are not skipped.
File DataFiles::Source::open() const {
    try {
        File file = File::open(path);
        if (file.size() < bytes) throw InputError("the file was shortened during the run");
        if (shard && file.size() > bytes) throw InputError("the file was changed during the run");
        return file;
    } catch (const InputError& error) {
        throw SetupError("{}", error.what());
    }
}

Place DataFiles::place(int64_t entry) const {
    const Source& source = source_of(entry);
    if (source.shard) return {source.path};
    const int64_t index = entry - source.first;
    return {source.path, source.index.spans[index].line, source.index.is_array ? index + 1 : 0};
}

uint32_t DataFiles::checksum(int64_t entry) const {
    const Source& source = source_of(entry);
    return source.shard ? 0 : source.checksums[entry - source.first];
}

const TokenShard* DataFiles::shard(int64_t entry) const {
    const Source& source = source_of(entry);
    return source.shard ? &*source.shard : nullptr;
}

std::vector<fs::path> DataFiles::shard_paths() const {
    std::vector<fs::path> paths;
    for (const Source& source : sources_) {
        if (source.shard) paths.push_back(source.path);
    }
    return paths;
}

Record DataFiles::read(int64_t entry) const {
    const Source& source = source_of(entry);
    EXPECT(!source.shard);
    const auto problem = source.index.problems.find(entry - source.first);
    if (problem != source.index.problems.end()) throw InputError("{}", problem->second);

    const RecordIndex::Span& span = source.index.spans[entry - source.first];
    const int64_t bytes = span.length * source.encoding.unit_bytes;
    const bool is_text = source.kind == FileKind::plain_text;
    if (bytes > longest_record) {
        throw InputError("it has {} bytes, and the limit for a line or record is {} MiB; {}", bytes,
                         longest_record >> 20, is_text ? "pass --seq-len, which cuts a text of any size" : "split it");
    }
    const TextFile file(source.open(), source.encoding);
    std::string content;
    try {
        content = file.read_bytes(span.offset, span.length);
    } catch (const InputError& error) {
        throw SetupError("{}", error.what());
    }
    if (crc32c(content) != checksum(entry)) throw SetupError("the file was changed during the run");
    content = file.decode(std::move(content));
    Record record = is_text ? Record{.text = plain_text(content, span.line),
                                     .starts_document = entry == source.first,
                                     .ends_document = entry + 1 == source.end}
                            : parse_span(content, source.media_folder, span.line);
    record.bytes_read = bytes;
    return record;
}

Record DataFiles::read_shard(int64_t entry, int64_t first, int64_t count) const {
    const Source& source = source_of(entry);
    return {.tokens = source.shard->read(source.open(), first, count),
            .bytes_read = count * source.shard->token_bytes()};
}

}  // namespace titanite
