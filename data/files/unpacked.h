// Shuffling reads records in any order, which a compressed file or a table does not allow. So each is unpacked once,
// into a file under TMPDIR that has no name, and so goes when the last process that uses it ends.
#pragma once

#include "data/files/file_kinds.h"

namespace titanite {

// The copy keeps the original's path, for errors. Ranks on one host that ask at the same time share it.
// A file that is damaged, or that grows beyond all reason, is an InputError.
File unpack(const File& packed, FileKind kind);

}  // namespace titanite
