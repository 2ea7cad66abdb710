#include "data/tokenizer/tokenizer_json.h"

#include "data/files/json_text.h"

namespace titanite {
namespace {

constexpr uint64_t most_tokens = 1 << 24;

// The parser calls one of these methods for each thing that it meets.
class Reader final : public Json::json_sax_t {
public:
    explicit Reader(TokenizerJson& result) : result_(result) {}

    bool null() override { return keep(nullptr); }
    bool boolean(bool value) override { return keep(value); }
    bool number_integer(int64_t value) override { return keep(value); }
    bool number_float(double value, const std::string&) override { return keep(value); }
    bool binary(Json::binary_t&) override { return false; }

    bool number_unsigned(uint64_t value) override {
        if (place_ != Place::vocabulary || value >= most_tokens) return keep(value);
        result_.vocabulary.push_back({key_, static_cast<int32_t>(value)});
        return true;
    }

    bool string(std::string& value) override {
        if (place_ == Place::merge_pair) {
            pair_.push_back(value);
            return true;
        }
        const size_t space = value.find(' ');
        if (place_ != Place::merges || space == value.npos) return keep(value);
        result_.merges.push_back({value.erase(space, 1), space});
        return true;
    }

    bool key(std::string& name) override {
        key_ = name;
        return true;
    }

    bool start_object(size_t) override { return at_model("vocab") ? enter(Place::vocabulary) : open(Json::object()); }
    bool end_object() override { return close(); }

    bool start_array(size_t) override {
        if (place_ == Place::merges) return enter(Place::merge_pair);
        return at_model("merges") ? enter(Place::merges) : open(Json::array());
    }

    bool end_array() override {
        if (place_ != Place::merge_pair) return close();
        if (pair_.size() != 2) refuse();
        result_.merges.push_back({pair_[0] + pair_[1], pair_[0].size()});
        pair_.clear();
        return enter(Place::merges);
    }

    bool parse_error(size_t byte, const std::string&, const Json::exception& error) override {
        throw json_error(byte, error.what());
    }

private:
    enum class Place { rest, vocabulary, merges, merge_pair };

    bool at_model(std::string_view name) const {
        return place_ == Place::rest && open_.size() == 2 && section_ == "model" && key_ == name;
    }

    bool enter(Place place) {
        place_ = place;
        return true;
    }

    [[noreturn]] void refuse() const {
        if (place_ == Place::vocabulary) {
            throw InputError("the id of {} must be a whole number below {}", excerpt(key_), most_tokens);
        }
        throw InputError("merge {} is not a pair of tokens", result_.merges.size() + 1);
    }

    Json& add(Json value) {
        if (place_ != Place::rest) refuse();
        if (open_.empty()) return result_.rest = std::move(value);
        Json& parent = *open_.back();
        if (parent.is_array()) return parent.emplace_back(std::move(value));
        check_json_limits(open_.size(), parent.size());
        return parent[key_] = std::move(value);
    }

    bool keep(Json value) {
        add(std::move(value));
        return true;
    }

    bool open(Json container) {
        if (open_.size() == 1) section_ = key_;
        open_.push_back(&add(std::move(container)));
        check_json_limits(open_.size(), 0);
        return true;
    }

    bool close() {
        if (place_ == Place::rest) open_.pop_back();
        return enter(Place::rest);
    }

    TokenizerJson& result_;
    Place place_ = Place::rest;
    std::vector<Json*> open_;  // the containers in `rest` that are not yet closed
    std::string section_;      // the key at the top level
    std::string key_;
    std::vector<std::string> pair_;
};

}  // namespace

TokenizerJson parse_tokenizer_json(std::string_view text) {
    TokenizerJson result;
    Reader reader(result);
    Json::sax_parse(text, &reader);
    if (!result.rest.is_object()) throw InputError("expected a JSON object, in braces");
    return result;
}

}  // namespace titanite
