// WebDataset: a tar in which neighbouring files with the same name, up to its first dot, are one sample.
#pragma once

#include "core/json.h"
#include "data/files/record_index.h"

namespace titanite {

// A sample's line is its number.
RecordIndex index_tar(const File& file);

// The .json is the record. Its images and videos are the files that it names, or else all that the sample has.
// Any other file is text under its extension. An InputError gives no place.
Json parse_tar_sample(std::string_view members);

// After --columns. If the record is no chat, a .txt is the caption of its images, or else a document.
void use_caption(Json& record);

}  // namespace titanite
