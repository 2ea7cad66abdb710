// JSON files of settings, read with errors that name the file and the key.
#pragma once

#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <vector>

#include "core/error.h"
#include "core/files.h"

namespace titanite {

// Keeps keys in the order of the file. Look-ups are linear, so very large objects want nlohmann::json instead.
using Json = nlohmann::ordered_json;

Json read_json(const fs::path& path);  // must hold an object
void write_json(const fs::path& path, const Json& document);

// One line of JSON. Bytes that are not UTF-8, as in some file names, become U+FFFD.
std::string json_line(const Json& value);

// A JSON object that knows where it came from. A null value counts as missing.
class JsonConfig {
public:
    explicit JsonConfig(const fs::path& file) : JsonConfig(read_json(file), file.string() + ": ") {}
    JsonConfig(Json object, std::string place) : object_(std::move(object)), place_(std::move(place)) {}

    const Json& json() const { return object_; }
    bool has(const std::string& key) const;
    std::string place(const std::string& key) const { return place_ + key; }  // "dir/config.json: text_config.key"
    JsonConfig child(const std::string& key) const;

    // T is bool, int64_t, double, std::string, or a vector of int64_t or double.
    template <class T>
    T get(const std::string& key) const;
    template <class T>
    T get(const std::string& key, T fallback) const {
        return has(key) ? get<T>(key) : std::move(fallback);
    }

    // A whole number from 1 to `most`, and a number above 0. Without a fallback, the key is needed.
    int64_t count(const std::string& key, int64_t most, std::optional<int64_t> fallback = {}) const;
    double positive(const std::string& key, std::optional<double> fallback = {}) const;

    // For an option that is not implemented in full: the key must be missing, or have one of these values.
    void allow_only(const std::string& key, const std::vector<Json>& values) const;

private:
    const Json& at(const std::string& key) const;

    Json object_;
    std::string place_;
};

}  // namespace titanite
