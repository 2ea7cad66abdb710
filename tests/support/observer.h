// Hands a test every kernel and every call between ranks that a device is given.
#pragma once

#include <functional>

#include "parallel/trace/calls.h"

namespace titanite::test {

class Observer final : public Watcher {
public:
    Observer(Device& device, std::function<void(const OpInfo&)> see) : see_(std::move(see)), watching_(device, *this) {}

    void before_kernel(const OpInfo& info) override { see_(info); }
    void before_call(const Call& call) override { see_(call.info); }

private:
    std::function<void(const OpInfo&)> see_;
    Watching watching_;
};

}  // namespace titanite::test
