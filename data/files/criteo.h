// Criteo's click logs, as they are published. A line has a label, 13 integers and 26 hashes in hexadecimal, with tabs
// between them. An empty field is 0. They become features as in TorchRec's scripts:
//
//     an integer x     ln(x - least + 2), where least is the smallest integer in the first data set
//     a hash           its number, modulo its table's rows. Each column numbers its hashes from 2, as they first appear
//
// The rows of a trained table mean nothing without that numbering, so it is saved with the model, and goes on in any
// data that the model is trained on later. In data that is only scored, a hash that training never met is number 1.
#pragma once

#include <array>
#include <optional>
#include <span>
#include <unordered_map>

#include "data/features.h"
#include "data/files/record_index.h"

namespace titanite {

class CriteoNumbering {
public:
    static constexpr int64_t integer_columns = 13;
    static constexpr int64_t hash_columns = 26;
    static constexpr const char* file_name = "criteo.json";

    // From a model's folder. Without the file, nothing has been numbered yet.
    static CriteoNumbering read(const fs::path& folder);
    std::optional<std::string> text() const;  // of that file

    // First give it every file of a data set, and then say so. It passes over bad lines.
    void learn(const TextFile& file, const RecordIndex& lines);
    void finish_data_set() { is_least_fixed_ = least_.has_value(); }
    void close() { is_closed_ = least_.has_value(); }  // to new hashes, so that a score does not depend on the order

    // A bad line is an InputError that gives the cause, but not the place.
    Features features_of(std::string_view line, std::span<const int64_t> table_rows) const;

private:
    std::optional<int64_t> least_;
    bool is_least_fixed_ = false;
    bool is_closed_ = false;
    std::array<std::unordered_map<uint32_t, uint32_t>, hash_columns> places_;  // of each hash, from 0
};

}  // namespace titanite
