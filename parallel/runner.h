// Walks this rank's part of a step's actions, and does round each block all that is not arithmetic: it gathers the
// weights, hands on activations and their gradients, keeps what the forward pass saved, and reduces the weights'
// gradients.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "parallel/block.h"
#include "parallel/schedule.h"

namespace titanite {

class Runner {
public:
    // A block's sources must come before it. `chunks` has each block's chunk of the pipeline, and never falls.
    // This allocates the parameters of the blocks that are on this rank.
    Runner(Parameters& parameters, const std::vector<std::unique_ptr<Block>>& blocks, const std::vector<int>& chunks);

    // Is asked for each micro-batch when its first action comes up.
    using Feed = std::function<std::shared_ptr<const MicroBatch>(int index)>;

    // When training, each rank's shard of the gradients holds the sum over all ranks and micro-batches afterwards.
    void run(int micro_batches, bool training, const Feed& feed);

private:
    struct Node {
        const Block* block;
        int chunk;
        std::array<int, 2> sources{-1, -1};
        int last_reader = -1;
    };

    // An action on one block, or a hop.
    struct Task {
        Action action;
        int block = -1;

        bool needs_weights() const { return action.work == Work::forward || action.work == Work::backward; }
    };

    // What one block has under way for one micro-batch.
    struct Progress {
        Tensor output;
        Tensor doutput;  // summed over the blocks that read the output
        std::any saved;
        Block::Inputs inputs;  // instead of that, if the forward is to be run again
        Pass::Jobs weight_gradients;
    };

    // A micro-batch, from its first task on this rank to its last.
    struct Flight {
        std::shared_ptr<const MicroBatch> batch;
        std::vector<Progress> blocks;
        std::vector<Pending> arriving;
    };

    bool is_here(int chunk) const { return mesh_.layout().pipeline.stage_of(chunk) == mesh_.pipeline().index(); }
    std::vector<Task> my_tasks(int micro_batches, bool training) const;

    void compute(Pass pass, const Task& task, Flight& flight, const Block* next);
    void forward(const Pass& pass, int index, Flight& flight);
    void backward(const Pass& pass, int index, Flight& flight);
    void hop(const Pass& pass, const Action& action, Flight& flight);
    void release(const Block& block, const Block* next);
    void finish_transfers();

    Parameters& parameters_;
    Mesh& mesh_;
    std::vector<Node> nodes_;
    std::vector<ParamBuffer*> reducing_;
    std::vector<Pending> sending_;
};

}  // namespace titanite
