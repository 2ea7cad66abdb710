#include "data/files/data_files.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "core/checksum.h"
#include "core/json.h"
#include "data/files/feature_records.h"
#include "data/files/folders.h"
#include "data/files/json_text.h"
#include "data/files/table.h"
#include "data/files/webdataset.h"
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
    if (kind == FileKind::json_lines || kind == FileKind::criteo) return index_lines(file);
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

void check_suits_features(const fs::path& path, FileKind kind, const FeatureRules& rules) {
    if (kind == FileKind::token_shard || kind == FileKind::tar)
        throw InputError("{}: a recommender's data is JSON, Parquet, Arrow or Criteo's TSV", path.string());
    if (kind != FileKind::criteo || (rules.dense_features == CriteoNumbering::integer_columns &&
                                     std::ssize(rules.table_rows) == CriteoNumbering::hash_columns))
        return;
    throw InputError(
        "{}: it is not JSON, so it is read as Criteo's TSV, which needs a model of 13 dense features and 26 tables. "
        "This one has {} and {}",
        path.string(), rules.dense_features, rules.table_rows.size());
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

void DataFiles::Source::identify() {
    const auto examine = [&] {
        const auto file = [&] { return unpacked ? open() : File::open(path); };
        std::optional<FileKind> found = kind_of(file(), unpacked.has_value());
        if (rules.features && (!found || found == FileKind::csv || found == FileKind::plain_text))
            found = FileKind::criteo;
        check_readable(file(), found);
        return *found;
    };
    kind = examine();
    if (kind < FileKind::table) return;
    unpacked.emplace(File::open(path), kind);
    if (kind == FileKind::table) return;
    kind = examine();
    if (kind >= FileKind::table)
        throw InputError("{}:1: it holds a table or another compressed file; unpack it", path.string());
}

void DataFiles::Source::make_index(bool text_in_pieces) {
    File file = open();
    bytes = file.size();
    if (kind == FileKind::token_shard) {
        end = first + (shard.emplace(file).size() > 0 ? 1 : 0);
        return;
    }
    const bool is_binary = kind == FileKind::tar || kind == FileKind::table;
    if (is_binary) {
        index = kind == FileKind::tar ? index_tar(file) : index_rows(file);
    } else {
        encoding = Encoding::of(file);
    }
    const TextFile text(std::move(file), encoding);
    if (kind == FileKind::csv) {
        csv.emplace(text, rules, index);
    } else if (!is_binary) {
        index = index_of(text, encoding, kind, text_in_pieces);
    }
    checksums = checksums_of(text, encoding, index);
    if (kind == FileKind::criteo) rules.features->criteo.learn(text, index);
    end = first + std::ssize(index.spans);
}

DataFiles::DataFiles(const std::vector<fs::path>& files_and_folders, const RecordRules& rules, bool text_in_pieces) {
    for (const fs::path& path : list_data_files(files_and_folders)) {
        Source source{.path = path, .rules = rules, .first = sources_.empty() ? 0 : size()};
        if (rules.media_roots.empty()) source.rules.media_roots = {path.parent_path()};
        source.identify();
        if (rules.features) check_suits_features(path, source.kind, *rules.features);
        source.make_index(text_in_pieces);
        // Filtering a dataset can leave one of its tables without a row.
        if (source.end == source.first && source.kind != FileKind::table)
            throw InputError("{}:1: the file is empty; leave it out", path.string());
        sources_.push_back(std::move(source));
    }
    EXPECT(!sources_.empty());
    if (rules.features) rules.features->criteo.finish_data_set();
    if (size() == 0) throw InputError("{}: the table has no row", sources_[0].path.string());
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
        if (unpacked) return unpacked->open(path);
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

std::string DataFiles::Source::read_span(int64_t number) const {
    if (const auto problem = index.problems.find(number); problem != index.problems.end())
        throw InputError("{}", problem->second);
    const RecordIndex::Span& span = index.spans[number];
    if (const int64_t length = span.length * encoding.unit_bytes; length > longest_record) {
        throw InputError("it has {} bytes, and the limit for a line or record is {} MiB; {}", length,
                         longest_record >> 20,
                         kind == FileKind::plain_text ? "pass --seq-len, which cuts a text of any size" : "split it");
    }
    const TextFile file(open(), encoding);
    std::string content;
    try {
        content = file.read_bytes(span.offset, span.length);
    } catch (const InputError& error) {
        throw SetupError("{}", error.what());
    }
    if (crc32c(content) != checksums[number]) throw SetupError("the file was changed during the run");
    return file.decode(std::move(content));
}

Json DataFiles::Source::parse_span(int64_t number) const {
    const std::string content = read_span(number);
    if (kind == FileKind::table) return parse_row(content);
    if (kind == FileKind::tar) return parse_tar_sample(content);
    return csv ? csv->parse(content) : parse_json(content, index.spans[number].line);
}

Features DataFiles::Source::features_in_span(int64_t number) const {
    if (kind == FileKind::criteo)
        return rules.features->criteo.features_of(read_span(number), rules.features->table_rows);
    std::optional<Features> sample;
    if (kind == FileKind::json_lines && rules.columns.empty()) sample = read_plain_features(read_span(number));
    if (!sample) {
        Json object = parse_span(number);
        rename_columns(object, rules);
        sample = read_features(object);
    }
    check_features(*sample, *rules.features);
    return std::move(*sample);
}

Record DataFiles::read(int64_t entry) const {
    const Source& source = source_of(entry);
    EXPECT(!source.shard);
    const int64_t number = entry - source.first;
    const RecordIndex::Span& span = source.index.spans[number];
    Record record;
    if (source.rules.features) {
        record.features = source.features_in_span(number);
    } else if (source.kind == FileKind::plain_text) {
        record = {.text = plain_text(source.read_span(number), span.line),
                  .starts_document = entry == source.first,
                  .ends_document = entry + 1 == source.end};
    } else {
        Json object = source.parse_span(number);
        rename_columns(object, source.rules);
        if (source.kind == FileKind::tar) use_caption(object);
        record = read_record(std::move(object), source.rules);
    }
    record.bytes_read = span.length * source.encoding.unit_bytes;
    return record;
}

void DataFiles::check_columns() const {
    constexpr int64_t records_searched = 10'000;
    std::set<std::string> missing, found;
    for (const auto& [key, column] : sources_[0].rules.columns) {
        if (!column.empty()) missing.insert(column);
    }
    for (const Source& source : sources_) {
        const int64_t count =
            source.kind == FileKind::plain_text || source.kind == FileKind::criteo ? 0 : std::ssize(source.index.spans);
        for (int64_t number = 0; number < std::min(count, records_searched) && !missing.empty(); number++) {
            try {
                const Json object = source.parse_span(number);
                for (const auto& item : object.items()) {
                    missing.erase(item.key());
                    if (found.size() < 20) found.insert(excerpt(item.key()));
                }
            } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): a bad record is reported in its turn
            }
        }
    }
    if (missing.empty() || found.empty()) return;
    throw InputError("--columns: {} has no column {}; it has {}", sources_[0].path.string(), excerpt(*missing.begin()),
                     fmt::join(found, ", "));
}

Record DataFiles::read_shard(int64_t entry, int64_t first, int64_t count) const {
    const Source& source = source_of(entry);
    return {.tokens = source.shard->read(source.open(), first, count),
            .bytes_read = count * source.shard->token_bytes()};
}

}  // namespace titanite
