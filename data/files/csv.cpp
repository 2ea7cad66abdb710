#include "data/files/csv.h"

#include <algorithm>

#include "core/text.h"
#include "data/files/json_text.h"
#include "data/tokenizer/unicode.h"

namespace titanite {
namespace {

constexpr int64_t csv_chunk = 1 << 20;

// RFC 4180, a byte at a time. A quote counts only where it opens a cell.
class CsvScanner {
public:
    enum class Byte { syntax, text, ends_cell, ends_row, after_closing_quote };

    explicit CsvScanner(CsvFile::Dialect dialect) : dialect_(dialect) {}

    bool is_in_quotes() const { return state_ == State::quoted; }

    Byte take(char byte) {
        const State before = std::exchange(state_, State::bare);
        if (before == State::quoted) {
            state_ = byte == '"' ? State::closed : State::quoted;
            return byte == '"' ? Byte::syntax : Byte::text;
        }
        if (byte == '\n' || byte == '\r' || byte == dialect_.separator) {
            state_ = State::start;
            return byte == '\n' || byte == '\r' ? Byte::ends_row : Byte::ends_cell;
        }
        if (before == State::bare) return Byte::text;
        if (byte == '"') {
            state_ = State::quoted;
            return before == State::closed ? Byte::text : Byte::syntax;
        }
        if (byte == ' ' && (before == State::closed || dialect_.skips_spaces)) {
            state_ = before;
            return Byte::syntax;
        }
        return before == State::closed ? Byte::after_closing_quote : Byte::text;
    }

private:
    enum class State { start, bare, quoted, closed };

    CsvFile::Dialect dialect_;
    State state_ = State::start;
};

// The separator is the one that the header has outside quotes. A tab goes before the others, which a name may hold.
CsvFile::Dialect dialect_of(std::string_view start, const fs::path& path) {
    start.remove_prefix(std::min(start.find_first_not_of(" \r\n"), start.size()));
    std::string header;
    bool quoted = false;
    for (const char byte : start) {
        quoted ^= byte == '"';
        if (!quoted && (byte == '\n' || byte == '\r')) break;
        if (!quoted || byte == '"') header += byte;
    }
    if (header.size() == 5 && header.starts_with("sep=")) return {header[4]};  // Excel's own hint
    const auto has = [&](char byte) { return header.find(byte) != header.npos; };
    if (has(',') && has(';') && !has('\t')) {
        throw InputError("{}:1: the header has both commas and semicolons; put quotes round the names that hold one",
                         path.string());
    }
    const char separator = has('\t') ? '\t' : has(';') ? ';' : has(',') ? ',' : has('|') ? '|' : '\n';
    return {separator, header.find({separator, ' '}) != header.npos};
}

RecordIndex index_csv_rows(const TextFile& file, CsvFile::Dialect dialect) {
    RecordIndex index;
    CsvScanner scanner(dialect);
    RecordIndex::Span row;
    int64_t line = 1;
    bool empty = true;
    char previous = 0;
    for (int64_t offset = 0, size = file.size(); offset < size;) {
        for (const char byte : file.outline(offset, std::min(csv_chunk, size - offset))) {
            const CsvScanner::Byte kind = scanner.take(byte);
            line += byte == '\r' || (byte == '\n' && previous != '\r') ? 1 : 0;
            previous = byte;
            offset++;
            empty = empty && (kind == CsvScanner::Byte::syntax || byte == ' ' || byte == dialect.separator ||
                              kind == CsvScanner::Byte::ends_row);
            if (kind != CsvScanner::Byte::ends_row) continue;
            if (!std::exchange(empty, true)) index.spans.push_back({row.offset, offset - 1 - row.offset, row.line});
            row = {.offset = offset, .line = line};
        }
    }
    if (scanner.is_in_quotes()) {
        throw InputError(
            "{}:{}: a quote in this row is never closed, so the file may be cut off; a quote inside a cell is written "
            "twice",
            file.path().string(), row.line);
    }
    if (!empty) index.spans.push_back({row.offset, file.size() - row.offset, row.line});
    return index;
}

// Cells are text, but for the few keys whose value is a number or a truth.
Json cell_value(const std::string& name, std::string text) {
    if (text.empty()) return nullptr;
    if (name != "label" && name != "kto_tag" && name != "weight" && name != "loss") return text;
    const Json value = text.size() > 20 ? Json() : Json::parse(lower_case(text), nullptr, false);
    return value.is_number() || value.is_boolean() ? value : Json(std::move(text));
}

}  // namespace

CsvFile::CsvFile(const TextFile& file, const RecordRules& rules, RecordIndex& index)
    : dialect_(dialect_of(file.outline(0, std::min(file.size(), csv_chunk)), file.path())) {
    index = index_csv_rows(file, dialect_);
    while (names_.empty() && !index.spans.empty()) {
        const RecordIndex::Span header = index.spans[0];
        index.spans.erase(index.spans.begin());
        try {
            const std::string text = file.read(header.offset, std::min(header.length, csv_chunk));
            if (text.size() == 5 && text.starts_with("sep=")) continue;
            names_ = split(text);
            check_json_limits(0, names_.size());
            for (auto name = names_.begin(); name != names_.end(); ++name) {
                *name = std::string(strip_back(strip_front(*name, is_space), is_space));
                const auto names_it = [&](const auto& entry) { return entry.second == *name; };
                if (std::ranges::none_of(rules.columns, names_it)) *name = lower_case(*name);
                if (!name->empty() && std::find(names_.begin(), name, *name) != name)
                    throw InputError("the first row must name the columns, but has {} twice", excerpt(*name));
            }
        } catch (const InputError& error) {
            throw InputError("{}:{}: {}", file.path().string(), header.line, error.what());
        }
        if (index.spans.empty())
            throw InputError("{}:{}: the table is empty but for this row, which names its columns",
                             file.path().string(), header.line);
    }
}

std::vector<std::string> CsvFile::split(std::string_view row) const {
    check_utf8(row);
    std::vector<std::string> cells(1);
    CsvScanner scanner(dialect_);
    for (size_t at = 0; at < row.size(); at++) {
        const CsvScanner::Byte kind = scanner.take(row[at]);
        if (kind == CsvScanner::Byte::after_closing_quote) {
            throw InputError(
                "cell {} goes on after its closing quote; put quotes round the whole cell, and write those inside it "
                "twice",
                cells.size());
        }
        if (kind == CsvScanner::Byte::ends_cell) check_json_limits(0, cells.emplace_back().size() + cells.size());
        if (kind == CsvScanner::Byte::text && !row.substr(at).starts_with("\r\n"))
            cells.back() += row[at] == '\r' ? '\n' : row[at];
    }
    return cells;
}

Json CsvFile::parse(std::string_view row) const {
    std::vector<std::string> cells = split(row);
    size_t named = names_.size();  // a sheet may end in empty columns
    while (named > 0 && names_[named - 1].empty()) named--;
    while (cells.size() > named && cells.back().empty()) cells.pop_back();
    if (cells.size() != named) {
        throw InputError(
            "the row has {}, but the first row names {}; put quotes round a cell that has a separator or a line break",
            count_of(std::ssize(cells), "cell"), count_of(static_cast<int64_t>(named), "column"));
    }
    Json record = Json::object();
    for (size_t i = 0; i < named; i++) {
        if (!names_[i].empty()) record[names_[i]] = cell_value(names_[i], std::move(cells[i]));
    }
    return record;
}

}  // namespace titanite
