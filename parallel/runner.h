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

// A block, and where it runs.
struct PlacedBlock {
    std::unique_ptr<Block> block;
    Tower tower;
    int chunk;  // of the decoder's pipeline; 0 in the other towers
};

class Runner {
public:
    // A block's sources must come before it. This allocates the parameters of the blocks that are on this rank.
    Runner(Parameters& parameters, const std::vector<PlacedBlock>& blocks);

    // What all ranks know of a micro-batch beforehand, and must agree on.
    struct Outline {
        int halves = 1;          // see interleaving.h
        bool has_images = true;  // on any rank. Without any, the vision tower is passed over
    };
    // Is asked for each micro-batch when its first action comes up.
    using Feed = std::function<std::shared_ptr<const MicroBatch>(int index, int half)>;

    // When training, each rank's shard of the gradients holds the sum over all ranks and micro-batches afterwards.
    void run(std::span<const Outline> micro_batches, bool training, const Feed& feed);

private:
    struct Node {
        const Block* block;
        Tower tower;
        int chunk;
        std::array<int, 2> sources{-1, -1};
        int last_reader = -1;
        bool has_backward = false;  // it learns, or something before it does
    };

    // An action on one block. A P2P transfer is the send and receive of that block's output, or of its gradient.
    struct Task {
        Action action;
        int block;
        bool needs_weights;                   // a backward reads them only to make the gradient of an input
        Task* next = nullptr;                 // the next that needs its weights, which travel while this one computes
        std::vector<ParamBuffer*> completed;  // that get no more gradient in this step
        bool is_fetched = false;
        int halves_done = 0;
    };

    // What one block has under way for one half.
    struct Progress {
        Tensor output;
        Tensor doutput;    // summed over the blocks that read the output
        Pending arriving;  // either of those
        std::any saved;
        Pass::Kept kept;
        std::optional<Block::Inputs> inputs;  // instead of those, if the forward is to be run again
        Pass::Jobs weight_gradients;
    };

    // A micro-batch, or half of one, from its first task on this rank to its last.
    struct Flight {
        std::shared_ptr<const MicroBatch> batch;
        std::vector<Progress> blocks;
    };

    bool is_here(Tower tower, int chunk) const;
    bool crosses(const Node& node, const Action& p2p) const;
    std::vector<Task> my_tasks(std::span<const Outline> micro_batches, bool training) const;
    void link(std::vector<Task>& tasks) const;

    Label label_of(const Task& task) const;

    void compute(Pass pass, Task& task, Flight& flight, int halves);
    void forward(const Pass& pass, int index, Flight& flight);
    void backward(const Pass& pass, int index, Flight& flight);
    void send_recv(const Pass& pass, const Task& task, Progress& progress);
    void fetch(Task* task);
    void release(const Task& task);
    void finish_transfers();

    Parameters& parameters_;
    Mesh& mesh_;
    Interleaving interleaving_;
    std::vector<Node> nodes_;
    std::map<const ParamBuffer*, int> users_;  // the tasks that have fetched its weights, and are not done
    std::vector<ParamBuffer*> reducing_;
    std::vector<ParamBuffer*> storing_;                     // offloaded gradients go to the host a block later
    std::map<Tower, std::vector<ParamBuffer*>> completed_;  // and not yet summed over their replicas
    std::vector<Pending> sending_;
};

}  // namespace titanite
