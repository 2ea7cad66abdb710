#include "data/files/criteo.h"

#include <charconv>
#include <cmath>

#include "core/json.h"
#include "core/text.h"
#include "data/files/json_text.h"

namespace titanite {
namespace {

constexpr int64_t unknown_hash_number = 1;
constexpr int64_t first_hash_number = 2;
constexpr size_t hash_digits = 8;

struct CriteoLine {
    int label = 0;
    std::array<int64_t, CriteoNumbering::integer_columns> integers{};
    std::array<uint32_t, CriteoNumbering::hash_columns> hashes{};
};

template <class Number>
bool read_whole_number(std::string_view text, Number& value, int base) {
    const auto [stop, error] = std::from_chars(text.data(), text.data() + text.size(), value, base);
    return text.empty() || (error == std::errc() && stop == text.data() + text.size());
}

CriteoLine split_criteo_line(std::string_view rest) {
    constexpr int64_t expected = 1 + CriteoNumbering::integer_columns + CriteoNumbering::hash_columns;
    rest = rest.substr(0, rest.find_last_not_of(" \r") + 1);
    if (const int64_t fields = std::ranges::count(rest, '\t') + 1; fields != expected) {
        throw InputError(
            "it has {} between tabs, and a line of Criteo's has {}: a label, 13 integers and 26 hashes. A "
            "recommender's other data is JSON lines or Parquet",
            count_of(fields, "field"), expected);
    }
    int field = 0;
    const auto take = [&](auto& value, int base, const char* kind) {
        const std::string_view text = rest.substr(0, rest.find('\t'));
        rest.remove_prefix(std::min(text.size() + 1, rest.size()));
        field++;
        if (!read_whole_number(text, value, base) || (field == 1 && value != 0 && value != 1))
            throw InputError("field {} is {}, and must be {}", field, excerpt(text), kind);
    };
    CriteoLine line;
    take(line.label, 10, "a label of 0 or 1");
    for (int64_t& integer : line.integers) take(integer, 10, "a whole number");
    for (uint32_t& hash : line.hashes) take(hash, 16, "a hash of up to 8 hexadecimal digits");
    return line;
}

}  // namespace

CriteoNumbering CriteoNumbering::read(const fs::path& folder) {
    CriteoNumbering numbering;
    if (is_absent(folder / file_name)) return numbering;
    const JsonConfig saved(folder / file_name);
    numbering.least_ = saved.get<int64_t>("least_integer");
    numbering.finish_data_set();
    const auto damaged = [&] {
        return InputError("{} must be {} texts of distinct hashes, {} hexadecimal digits each", saved.place("hashes"),
                          hash_columns, hash_digits);
    };
    if (!saved.has("hashes")) throw damaged();
    const Json& columns = saved.json()["hashes"];
    if (!columns.is_array() || std::ssize(columns) != hash_columns) throw damaged();
    for (size_t column = 0; column < columns.size(); column++) {
        if (!columns[column].is_string()) throw damaged();
        const std::string_view digits = columns[column].get_ref<const std::string&>();
        auto& places = numbering.places_[column];
        for (size_t at = 0; at < digits.size(); at += hash_digits) {
            uint32_t hash = 0;
            if (at + hash_digits > digits.size() || !read_whole_number(digits.substr(at, hash_digits), hash, 16) ||
                !places.try_emplace(hash, places.size()).second)
                throw damaged();
        }
    }
    return numbering;
}

std::optional<std::string> CriteoNumbering::text() const {
    if (!least_) return std::nullopt;
    Json saved{{"least_integer", *least_}, {"hashes", Json::array()}};
    for (const auto& places : places_) {
        std::string digits(hash_digits * places.size(), '0');
        for (const auto& [hash, place] : places) fmt::format_to(&digits[hash_digits * place], "{:08x}", hash);
        saved["hashes"].push_back(std::move(digits));
    }
    return saved.dump(2) + "\n";
}

void CriteoNumbering::learn(const TextFile& file, const RecordIndex& lines) {
    if (is_closed_) return;
    constexpr int64_t part_units = 1 << 20;
    const int64_t size = file.size();
    int64_t part_offset = 0;
    std::string part;
    for (const RecordIndex::Span& span : lines.spans) {
        if (span.length > part_units) continue;
        if (span.offset + span.length > part_offset + std::ssize(part))
            part = file.outline(part_offset = span.offset, std::min(part_units, size - span.offset));
        try {
            const CriteoLine line =
                split_criteo_line(std::string_view(part).substr(span.offset - part_offset, span.length));
            if (!is_least_fixed_) least_ = std::min(least_.value_or(INT64_MAX), std::ranges::min(line.integers));
            for (size_t column = 0; column < places_.size(); column++)
                places_[column].try_emplace(line.hashes[column], places_[column].size());
        } catch (const InputError&) {  // NOLINT(bugprone-empty-catch): a bad line is reported in its turn
        }
    }
}

Features CriteoNumbering::features_of(std::string_view text, std::span<const int64_t> table_rows) const {
    const CriteoLine line = split_criteo_line(text);
    Features sample{{static_cast<float>(line.label)},
                    std::vector<float>(integer_columns),
                    std::vector<int32_t>(hash_columns, 1),
                    std::vector<int64_t>(hash_columns)};
    for (size_t column = 0; column < places_.size(); column++) {
        const auto found = places_[column].find(line.hashes[column]);
        const bool is_known = found != places_[column].end();
        if (!is_known && !is_closed_) throw InputError("the line is too long to be one of Criteo's");
        sample.ids[column] = (is_known ? first_hash_number + found->second : unknown_hash_number) % table_rows[column];
    }
    for (size_t column = 0; column < line.integers.size(); column++) {
        // Later data may have smaller integers than the first had.
        const double shifted = static_cast<double>(line.integers[column]) - static_cast<double>(least_.value_or(0)) + 2;
        sample.dense[column] = static_cast<float>(std::log(std::max(shifted, 1.0)));
    }
    return sample;
}

}  // namespace titanite
