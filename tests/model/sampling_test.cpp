// Picking the next token.
#include "model/sampling.h"

#include "tests/support/scratch.h"

namespace titanite::test {

TEST_CASE("sampling: temperature, top-k and top-p") {
    const std::vector<float> logits{std::log(0.2F), std::log(0.5F), std::log(0.3F)};
    CHECK(Sampling{}.pick(logits, 0.99) == 1);
    CHECK(Sampling{1}.pick(logits, 0.49) == 1);
    CHECK(Sampling{1}.pick(logits, 0.51) == 2);
    CHECK(Sampling{1}.pick(logits, 0.81) == 0);
    CHECK(Sampling{1, 2}.pick(logits, 0.99) == 2);
    CHECK(Sampling{1, 0, 0.7}.pick(logits, 0.99) == 2);
    CHECK(Sampling{1, 0, 0.4}.pick(logits, 0.99) == 1);
}

}  // namespace titanite::test
