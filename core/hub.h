// The local cache of the Hugging Face hub, which its own programs fill. Nothing is downloaded here.
#pragma once

#include "core/files.h"

namespace titanite {

enum class HubKind { model, dataset };

bool looks_like_hub_name(const std::string& name);  // OWNER/NAME

// The folder of the repository's main branch. If it is not there, an InputError says how to download it.
fs::path find_in_hub_cache(HubKind kind, const std::string& name);

}  // namespace titanite
