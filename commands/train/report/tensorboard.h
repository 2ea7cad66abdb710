// TensorBoard's event file: a series of checksummed records, each an Event in Protocol Buffers.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "core/files.h"
#include "core/protobuf.h"

namespace titanite {

class EventFile {
public:
    // Starts a new file in `folder`. TensorBoard then forgets what earlier ones say from `first_step` on.
    EventFile(const fs::path& folder, int64_t first_step);

    void add(int64_t step, const std::vector<std::pair<std::string, double>>& scalars);

private:
    void append(int64_t step, int field, const std::string& content);

    File file_;
};

}  // namespace titanite
