// Shuffling reads records in any order, which a compressed file or a table does not allow. So each is unpacked once,
// into a file under TMPDIR that has no name, and so goes when the last process that uses it ends.
#pragma once

#include <memory>

#include "data/files/file_kinds.h"

namespace titanite {

// While it lives, the other ranks of the host find it and make none of their own.
class UnpackedCopy {
public:
    // A file that is damaged, or that grows beyond all reason, is an InputError.
    UnpackedCopy(const File& packed, FileKind kind);

    File open(const fs::path& name) const { return file_->duplicate(name); }

private:
    struct Link {
        fs::path path;
        ~Link();
    };

    std::optional<File> file_;
    std::unique_ptr<Link> link_;  // if this process made the copy
};

}  // namespace titanite
