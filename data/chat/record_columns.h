// What a table's columns need before they read as a record.
#pragma once

#include "data/chat/record.h"

namespace titanite {

// Lists that a cell holds as JSON become lists, and a whole number as the answer becomes its digits. For a model that
// sees, an image folder's `file_name` is the image. A `text` or an `output` that has only images beside it is their
// caption.
void normalise_columns(Json& object, const RecordRules& rules);

// For a model that sees, when the record has no media: a picture in another column would be lost without a word. That
// is an InputError where the column holds the file itself, and a warning where it has what looks like a file's name.
void check_for_unread_pictures(const Json& object, Record& record);

}  // namespace titanite
