// The kind of error that --bad-samples skip does not cover.
#pragma once

#include "core/error.h"

namespace titanite {

// A sample brought it to light, but it lies with the model, the flags or the machine, so skipping would not help.
class SetupError : public InputError {
public:
    using InputError::InputError;
};

}  // namespace titanite
