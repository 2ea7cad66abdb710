#include "data/files/feature_records.h"

#include <charconv>
#include <cmath>

#include "core/text.h"

namespace titanite {
namespace {

std::string short_text(const Json& value) {
    return printable(value.dump(-1, ' ', false, Json::error_handler_t::replace).substr(0, 40));
}

const Json& feature_field(const Json& record, const char* key, bool is_list) {
    if (!record.is_object() || !record.contains(key) || record[key].is_null()) {
        throw InputError(R"(it has no "{}"; a recommender's record is like {{"label": 1, "dense": [0.5], "sparse": )"
                         R"([[7, 12], []]}})",
                         key);
    }
    if (is_list && !record[key].is_array())
        throw InputError("\"{}\" must be a list, not {}", key, short_text(record[key]));
    return record[key];
}

int64_t read_row_number(const Json& id, size_t bag) {
    if (!id.is_number_integer() || (id.is_number_unsigned() && id.get<uint64_t>() > INT64_MAX))
        throw InputError("\"sparse\"[{}] holds {}, which is not the number of a row", bag, short_text(id));
    return id.get<int64_t>();
}

// Each function takes what it is named for from the front of the line, or returns false.
class PlainLine {
public:
    explicit PlainLine(std::string_view line) : next_(line.data()), end_(next_ + line.size()) {}

    bool at_end() { return skip_blanks() == end_; }

    bool take(char mark) {
        if (at_end() || *next_ != mark) return false;
        next_++;
        return true;
    }

    bool key(std::string_view quoted) {
        if (!std::string_view(skip_blanks(), end_).starts_with(quoted)) return false;
        next_ += quoted.size();
        return take(':');
    }

    // It is read as a `Number`, as the parser of JSON would.
    template <class Number, class Kept>
    bool number(std::vector<Kept>& list) {
        Number value{};
        const auto [stop, error] = std::from_chars(skip_blanks(), end_, value);
        next_ = stop;
        list.push_back(static_cast<Kept>(value));
        return error == std::errc();
    }

    template <class Item>
    bool list(const Item& item, char open = '[', char close = ']') {
        if (!take(open)) return false;
        if (take(close)) return true;
        do {
            if (!item()) return false;
        } while (take(','));
        return take(close);
    }

private:
    const char* skip_blanks() {
        while (next_ != end_ && (*next_ == ' ' || *next_ == '\t' || *next_ == '\r')) next_++;
        return next_;
    }

    const char* next_;
    const char* end_;
};

}  // namespace

Features read_features(const Json& record) {
    const Json& label = feature_field(record, "label", false);
    if (!label.is_number() && !label.is_boolean())
        throw InputError("\"label\" must be 0 or 1, not {}", short_text(label));
    Features sample{{label.is_boolean() ? static_cast<float>(label.get<bool>()) : label.get<float>()}};
    for (const Json& value : feature_field(record, "dense", true)) {
        if (!value.is_number()) throw InputError("\"dense\" holds {}, which is not a number", short_text(value));
        sample.dense.push_back(value.get<float>());
    }
    for (const Json& bag : feature_field(record, "sparse", true)) {
        const size_t number = sample.lengths.size();
        if (!bag.is_array())
            throw InputError("\"sparse\"[{}] must be a list of rows, such as [7] or [], not {}", number,
                             short_text(bag));
        for (const Json& id : bag) sample.ids.push_back(read_row_number(id, number));
        sample.lengths.push_back(static_cast<int32_t>(bag.size()));
    }
    return sample;
}

std::optional<Features> read_plain_features(std::string_view line) {
    PlainLine text(line);
    Features sample;
    sample.dense.reserve(16);
    sample.lengths.reserve(32);
    sample.ids.reserve(line.size() / 6);
    const auto bag = [&] {
        const size_t before = sample.ids.size();
        const bool is_bag = text.list([&] { return text.number<int64_t>(sample.ids); });
        sample.lengths.push_back(static_cast<int32_t>(sample.ids.size() - before));
        return is_bag;
    };
    const auto entry = [&] {
        if (sample.labels.empty() && text.key(R"("label")")) return text.number<double>(sample.labels);
        if (sample.dense.empty() && text.key(R"("dense")"))
            return text.list([&] { return text.number<double>(sample.dense); });
        return sample.lengths.empty() && text.key(R"("sparse")") && text.list(bag);
    };
    const bool is_plain = text.list(entry, '{', '}') && text.at_end();
    if (!is_plain || sample.labels.empty() || sample.dense.empty() || sample.lengths.empty()) return std::nullopt;
    return sample;
}

void check_features(const Features& sample, const FeatureRules& rules) {
    if (sample.labels[0] != 0 && sample.labels[0] != 1)
        throw InputError("\"label\" must be 0 or 1, not {}", sample.labels[0]);
    if (std::ssize(sample.dense) != rules.dense_features) {
        throw InputError("\"dense\" has {}, and the model's dense_features is {}",
                         count_of(std::ssize(sample.dense), "number"), rules.dense_features);
    }
    for (size_t i = 0; i < sample.dense.size(); i++) {
        if (!std::isfinite(sample.dense[i])) throw InputError("\"dense\"[{}] is not a finite number in fp32", i);
    }
    if (sample.lengths.size() != rules.table_rows.size()) {
        throw InputError("\"sparse\" has {}, and the model has {}; write [] for an empty bag",
                         count_of(std::ssize(sample.lengths), "bag"), count_of(std::ssize(rules.table_rows), "table"));
    }
    const int64_t* id = sample.ids.data();
    for (size_t table = 0; table < sample.lengths.size(); table++) {
        const int64_t rows = rules.table_rows[table];
        for (const int64_t* end = id + sample.lengths[table]; id != end; id++) {
            if (*id >= 0 && *id < rows) continue;
            throw InputError("id {} is outside the table {}, whose {} go from 0 to {}", *id,
                             printable(rules.table_names[table]), count_of(rows, "row"), rows - 1);
        }
    }
}

}  // namespace titanite
