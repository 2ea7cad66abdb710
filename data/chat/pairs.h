// Makes one sample of a pair's two sides, and refuses those from which no preference can be learned.
#pragma once

#include "data/chat/record.h"
#include "data/sample.h"

namespace titanite {

// An InputError if either side's answer is missing or empty. Returns what to warn of.
std::vector<std::string> check_answers(const Record& pair);

// The images that both sides open with are listed once. An InputError if the sides are equal.
Sample join_sides(Sample chosen, Sample rejected);

}  // namespace titanite
