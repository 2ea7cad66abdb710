// Users' text and pictures, in a form that a page shows and never obeys.
#pragma once

#include <string>

#include "data/media/image.h"

namespace titanite {

std::string escape_html(std::string_view text);  // for an element's content, or an attribute in quotes

// A small copy of the picture as a data: URI, so that the page needs no other file.
std::string thumbnail_uri(const Image& image);

}  // namespace titanite
