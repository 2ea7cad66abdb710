// Room on the disk: refusing a run whose model could not be saved, and waiting for the user to make some.
#pragma once

#include "core/files.h"
#include "parallel/comm/world.h"

namespace titanite {

// Why files of these sizes could not be written under `out`, which need not exist yet. Empty if they could.
std::string lack_of_room(const fs::path& out, const std::vector<int64_t>& file_sizes);

// Every rank must call this. While `save` throws a SharedError for lack of room, it is called again, for as long as it
// would take to redo the `seconds_at_stake`, but from 5 seconds to half an hour. A signal ends the wait.
void save_when_there_is_room(const World& world, double seconds_at_stake, const std::function<void()>& save);

}  // namespace titanite
