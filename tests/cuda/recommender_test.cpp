// A recommender on the emulator's GPUs.
#include "tests/cuda/emulated.h"

namespace titanite::test {

TEST_CASE("gpu recommender: it takes TorchRec's steps on one GPU, and on several under every sharding") {
    ReferenceCase("dlrm").check_first_steps(2, 1, on_gpu + words_of("--dtype bf16"), emulated());
    const Words mixed = on_gpu + words_of("--no-check --shard-table *_0=column *_1=row *_2=replicate");
    ReferenceCase("dlrm-cross").check_training(2, mixed, emulated());
    ReferenceCase("dlrm-narrow").check_training(4, mixed + words_of("--place sparse=0,1,3"), emulated());
}

}  // namespace titanite::test
