// Walks a step's actions, and does round each block all that is not arithmetic: it gathers the weights, hands on
// activations and their gradients, keeps what the forward pass saved, and reduces the weights' gradients.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "parallel/block.h"

namespace titanite {

struct Action {
    bool backward;
    int block;
    int micro_batch;
};

// One micro-batch after another: forward through all blocks, then, when training, back.
std::vector<Action> schedule_in_turn(int blocks, int micro_batches, bool training);

class Runner {
public:
    // A block's sources must come before it.
    Runner(Parameters& parameters, const std::vector<std::unique_ptr<Block>>& blocks);

    // Is asked for each micro-batch when its first action comes up.
    using Feed = std::function<std::shared_ptr<const MicroBatch>(int index)>;

    // When training, each rank's shard of the gradients holds the sum over all ranks and micro-batches afterwards.
    void run(int micro_batches, bool training, const Feed& feed);

private:
    // What one block has under way.
    struct Node {
        const Block* block;
        std::array<int, 2> sources{-1, -1};
        int last_reader = -1;
        Tensor output;
        Tensor doutput;  // summed over the blocks that read the output
        std::any saved;
    };

    void forward(const Pass& pass, int index);
    void backward(const Pass& pass, int index);
    void release(const Block& block, const Block* next);
    void start_reduction(ParamBuffer& buffer);
    void finish_reductions();

    Parameters& parameters_;
    std::vector<Node> nodes_;
    std::vector<ParamBuffer*> reducing_;
};

}  // namespace titanite
