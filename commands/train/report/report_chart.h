// One chart of the report, in SVG, which needs no script.
#pragma once

#include "commands/train/report/history.h"

namespace titanite {

// Either curve may be empty. The values are multiplied by `scale`.
std::string draw_chart(const std::string& title, const Curve& training, const Curve& held_out, double scale = 1);

}  // namespace titanite
