// Taking values out of a record's JSON, with errors that say what was expected.
#pragma once

#include <algorithm>
#include <array>

#include "core/json.h"
#include "data/files/json_text.h"

namespace titanite::record_fields {

using Keys = std::initializer_list<const char*>;

// The spellings of a record's list of turns.
inline const Keys chat_keys{"messages", "conversations", "conversation"};

// Tables that are exported to JSON give every record all the keys, so null counts as missing.
inline const Json* field(const Json& object, const char* key) {
    const auto found = object.find(key);
    return found == object.end() || found->is_null() ? nullptr : &*found;
}

inline bool is_empty_string(const Json& value) {
    return value.is_string() && value.get_ref<const std::string&>().empty();
}

// Such tables may also fill a column with "" or [].
inline const Json* filled_field(const Json& object, const char* key) {
    const Json* value = field(object, key);
    return value == nullptr || value->empty() || is_empty_string(*value) ? nullptr : value;
}

// The value of a key that has several spellings.
inline const Json* any_field(const Json& object, Keys spellings) {
    const Json* value = nullptr;
    const char* filled = nullptr;
    for (const char* key : spellings) {
        if (value == nullptr) value = field(object, key);
        if (filled_field(object, key) == nullptr) continue;
        if (filled != nullptr && object[key] != *value)
            throw InputError(R"("{}" and "{}" mean the same, but differ; remove one)", filled, key);
        filled = key;
        value = &object[key];
    }
    return value;
}

inline const Json& required(const Json& object, Keys spellings, std::string_view owner) {
    if (const Json* value = any_field(object, spellings)) return *value;
    throw InputError("{} has no \"{}\"; add it", owner, *spellings.begin());
}

inline const std::string& text_of(const Json& value, std::string_view what) {
    if (!value.is_string()) throw InputError("{} must be a string, but is of type {}", what, value.type_name());
    return value.get_ref<const std::string&>();
}

inline const Json& list_of(const Json& value, std::string_view what) {
    if (!value.is_array()) throw InputError("{} must be a list, but is of type {}", what, value.type_name());
    return value;
}

inline const Json& object_of(const Json& value, std::string_view what) {
    if (!value.is_object()) throw InputError("{} must be an object, but is of type {}", what, value.type_name());
    return value;
}

// ms-swift, LLaMA-Factory and spreadsheets keep lists and objects as JSON inside strings.
inline Json unwrap(const Json& value, std::string_view what) {
    if (!value.is_string()) return value;
    try {
        return parse_json(value.get_ref<const std::string&>());
    } catch (const InputError& error) {
        throw InputError("{} must hold JSON, but is {}", what, error.what());
    }
}

// Other trainers act on these keys. To ignore one would be to train on something that the user did not mean.
inline void refuse_keys(const Json& object, Keys keys, std::string_view advice) {
    for (const char* key : keys) {
        if (filled_field(object, key) == nullptr) continue;
        throw InputError("\"{}\" is not read, and ignoring it would change the meaning; {}", key, advice);
    }
}

constexpr std::array weight_keys{"loss", "loss_scale", "loss_weight", "loss_mask", "weight", "train"};

// An answer's turn may be switched off by any of those. False if it is.
inline bool is_weighted(const Json& answer) {
    return std::ranges::none_of(weight_keys, [&](const char* key) {
        const Json* value = field(answer, key);
        return value != nullptr && (*value == 0 || *value == false);
    });
}

// A key passes if it asks for what happens anyway. A factor of 1 does so on any turn.
inline void refuse_weights(const Json& object, bool supervised = true) {
    for (const char* key : weight_keys) {
        const Json* value = field(object, key);
        if (value == nullptr) continue;
        const bool is_factor = std::string_view(key).ends_with("weight") || std::string_view(key).ends_with("scale");
        if ((*value == 1 || *value == true) && (supervised || is_factor)) continue;
        if ((*value == 0 || *value == false) && !supervised) continue;
        refuse_keys(object, {key},
                    "an assistant's turn can have 0 or 1, and nothing else has a weight, so remove the key (a column: "
                    "--columns KEY=)");
    }
}

}  // namespace titanite::record_fields
