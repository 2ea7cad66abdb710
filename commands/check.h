// The short form of `titanite check`, which `train` runs before it trusts a GPU.
#pragma once

#include "model/model.h"
#include "parallel/comm/group.h"
#include "parallel/comm/world.h"

namespace titanite {

// Every rank must call this. A RunError names the kernel that is wrong.
void check_quickly(const World& world, Mesh& mesh, const ModelSpec& spec);

}  // namespace titanite
