// Pairs of preferences, as TRL, LLaMA-Factory and ms-swift write them. Each spelling becomes two ordinary records.
#pragma once

#include <array>

#include "core/json.h"

namespace titanite {

constexpr std::array pair_keys{"rejected", "rejected_response", "rejected_messages", "rejected_images", "chosen"};

// The first of those that the record fills; null if it is no pair.
const char* find_pair_key(const Json& object);

// The record with its chosen answer, and the record with its rejected one.
std::array<Json, 2> split_pair(Json object, std::vector<std::string>& warnings);

}  // namespace titanite
