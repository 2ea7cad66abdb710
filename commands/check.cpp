#include "commands/check.h"

#include "commands/commands.h"

namespace titanite {

void check_quickly(Group& /*everyone*/, const ModelSpec& /*spec*/) {}

void run_check(const Options& /*options*/, World& /*world*/) { throw RunError("check is not written yet"); }

}  // namespace titanite
