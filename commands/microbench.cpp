#include "commands/commands.h"

namespace titanite {

void run_microbench(const Options& /*options*/, World& /*world*/) { throw RunError("microbench is not written yet"); }

}  // namespace titanite
