// A checkpoint holds whatever state an optimizer names.
#include "model/io/shards.h"
#include "model/io/weights.h"
#include "tests/support/scratch.h"

namespace titanite::test {

TEST_CASE("optimizer state: it is saved and found by name, and what is missing is named") {
    const Scratch scratch;
    const auto device = Device::cpu(64 << 20, 1);
    Mesh alone(*device);
    Model model({ModelConfig::load(fixture("qwen3/model"), true)}, alone);
    load_weights(model, {.seed = 1});
    const auto states_with = [&](const std::vector<std::string>& names) {
        std::vector<ShardState> states;
        for (ParamBuffer& buffer : model.parameters().buffers()) states.emplace_back(buffer, names);
        return states;
    };
    const std::vector<ShardState> saved = states_with({"momentum", "sum"});
    saved[0]["sum"].data<float>()[5] = 3;
    const Manifest manifest{.folder = scratch.path(),
                            .shards = {StateWriter(model, saved).write(scratch / "shards", {})}};

    const std::vector<ShardState> loaded = states_with({"sum"});
    load_shards(model, loaded, manifest);
    CHECK(device->download<float>(loaded[0]["sum"]) == device->download<float>(saved[0]["sum"]));
    check_mentions(input_error([&] { load_shards(model, states_with({first_moment}), manifest); }),
                   {"no first_moment", "another optimizer"});
}

}  // namespace titanite::test
